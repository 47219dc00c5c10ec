"""What the heads learn from. The hidden truth appears here, and never in `Inputs`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bed_agents.tndp.model.network import Network
from bed_agents.tndp.options import Settings
from bed_agents.tndp.tokens.base import Inputs, has_targets
from bed_agents.tndp.training.teacher import Teacher
from bed_envs.core.model import Mechanistic
from bed_envs.core.state import Batch, State, Truth
from bed_envs.core.task import Task
from bed_envs.support.seeding import stream, uniform
from bed_envs.utilities.parameters import Labelled

_MEASURED, _MEASURED_POOL = 512, 64  # problems from which a new network takes its units, and their rows


@dataclass(frozen=True)
class Labels(Batch):
    """What the losses need for one state of each problem, in which K designs were tried."""

    values: Tensor  # (B, Q) or (B, M), what the prediction is about
    scatter: Tensor  # likewise; the variance of the truth around `values`, where those are expectations
    weight: Tensor  # likewise; their shares of the loss, and 0 once the episode has ended
    parameters: Tensor  # (B, S, P), draws of a model's posterior: the truth, and any of the teacher's
    hindsight: Tensor  # (B, P), each row's share of the improvement on the top k that the pool holds
    live: Tensor  # (B,), 0 where the state is the one before it over again
    tried: Tensor  # (B, K) or (B, K, D)
    share: Tensor  # (B, K), which sum to 1, or to 0 where nothing is to be learned about acting
    log_prob: Tensor  # (B, K), when they were tried
    advantage: Tensor  # (B, K)
    value_target: Tensor  # (B,), less what was at stake, which moves as the prediction learns


def to_predict(
    task: Task, settings: Settings, state: State, truth: Truth, inputs: Inputs, teacher: Teacher | None
) -> Labels:
    """A state's labels, as yet without its actions."""
    layout, none = task.layout, truth.values[:, :0]
    utility: Any = task.utility
    values = weight = hindsight = none
    if settings.head == "outcomes":
        values, available = truth.outcomes.gather(1, inputs.rows), inputs.available
        weight = available / available.sum(1, keepdim=True).clamp_min(1)
        if settings.hindsight_coef:
            gain = (values - state.kth_best(layout.k)).relu() * available
            hindsight = gain / gain.sum(1, keepdim=True).clamp_min(1e-20)
        if has_targets(task):  # half of the likelihood is on the targets
            values = torch.cat([truth.values, values], 1)
            weight = torch.cat([torch.ones_like(truth.values) / truth.values.shape[1], weight], 1) / 2
        if layout.unknown_scale:  # a few nearly equal results make the scale tiny, and one outlier would swamp a batch
            shift, scale = state.outcome_scale()
            values = values.clamp(shift - 6 * scale, shift + 6 * scale)
    elif settings.head in ("payoffs", "estimates"):
        values = _true_labels(utility, truth)
        weight = torch.ones_like(values) / values.shape[1]
    scatter = torch.zeros_like(values)
    if settings.exact_labels:
        rows = state.candidates[:, : state.candidates.shape[1] * (settings.head == "outcomes")]
        exact = task.predictor(state, torch.cat([utility.targets(state), rows], 1))
        values, scatter = exact.mean.float(), exact.var.float()
    parameters = truth.values[:, None] if teacher is None else teacher.parameters(state, truth)
    live = (state.steps_left > 0) | state.history_mask[:, -1:].any(1)
    return Labels(values, scatter, weight * live[:, None], parameters, hindsight, live, *[none] * 5)


def _true_labels(utility: Any, truth: Truth) -> Tensor:
    """In float32, unless a model's utility has found that they need float64."""
    return utility.true_labels(truth).to(utility.dtype if isinstance(utility, Labelled) else torch.float32)


def random_designs(task: Task, state: State, rng: torch.Generator) -> Tensor:
    """A point `(B, D)` of the box for each state, as the `random` agent draws them."""
    if isinstance(task, Mechanistic):
        return task.random_designs(len(state), rng)
    return uniform(rng, len(state), task.layout.design_dim, low=-1)


@torch.no_grad()
def measure(network: Network, task: Task) -> None:
    """Give a new network its units, from a fixed sample of problems that each run one random design."""
    if network.settings.tokens == "paper" and network.labels is None and network.prior is None:
        return
    rng = stream(0, "scales")
    state, truth = task.sample_training(min(_MEASURED, task.layout.largest_batch), rng, _MEASURED_POOL)
    if task.layout.continuous:
        action = random_designs(task, state, rng)
    else:  # a rule may allow few rows at first, and the units must cover them all
        action = (uniform(rng, *state.action_mask.shape) + state.action_mask).argmax(1)
    state = task.observe(state, truth, action)
    network.reader.find_origin(state)
    network.reader.measure(state)
    utility: Any = task.utility
    if network.labels is not None:
        network.labels.measure(_true_labels(utility, truth))
    if network.prior is not None and isinstance(task, Mechanistic):
        network.prior.centre.copy_(task.model.prior.mean)
        network.prior.spread.copy_(task.model.prior.sd)
        network.relabellings.copy_(task.model.prior.relabellings)
