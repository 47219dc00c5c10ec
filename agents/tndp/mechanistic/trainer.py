"""One update of a TNDP on a mechanistic model: imitation of the greedy rule at first, and then actor-critic or PPO."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist
from stable_baselines3.common.utils import update_learning_rate
from torch import Tensor

from bed_agents.tndp.mechanistic.network import ModelNetwork
from bed_agents.tndp.mechanistic.rollout import Collector, Labels, Rollout, log_prob_of
from bed_agents.tndp.training.losses import clipped_objective
from bed_envs.core.state import State
from bed_envs.predictors.particles import CollapseWarning
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import uniform
from bed_envs.tasks.model_task import ModelTask

BELIEF_COEF = 0.3


class ModelTrainer:
    """Until the share `myopic` of training the policy imitates; after it, it climbs the DUG of its own belief.

    Imitation and PPO pass `n_epochs` times over a batch, and actor-critic once, each in `n_minibatches` steps.
    """

    def __init__(self, task: ModelTask, network: ModelNetwork, optimizer: torch.optim.Optimizer) -> None:
        self.network, self.optimizer, self.settings = network, optimizer, network.featuriser.settings
        self.collector = Collector(task, network)

    def compile_now(self) -> None:
        """Nothing is compiled or run in bf16, since shapes change from pass to pass; say so if it was asked for."""
        if self.settings.compile or self.settings.bf16:
            warnings.warn("compile and bf16 have no effect on a mechanistic task.", stacklevel=2)

    def update(
        self, rng: torch.Generator, progress: float, on_step: Callable[[], bool], rate: float
    ) -> dict[str, Tensor] | None:
        """Train on one new batch at `progress` from 0 to 1. Returns figures for the log, or None if stopped."""
        settings = self.settings
        imitates = progress < settings.myopic
        with warnings.catch_warnings(action="ignore", category=CollapseWarning):  # the teacher is rough on purpose
            rollout = self.collector.episodes(rng, 1 - progress / settings.myopic if imitates else None, on_step)
        if rollout is None:
            return None
        labels = rollout.labels
        if settings.baseline and not imitates:
            centred = labels.weights - labels.weights.mean()
            labels = replace(labels, weights=centred / (centred.square().mean().sqrt() + 1e-8))
        update_learning_rate(self.optimizer, rate)
        for _ in range(settings.n_epochs if imitates or settings.algo == "ppo" else 1):
            for rows in self._minibatches(rollout, rng):
                figures = self._descend(rollout.states[rows], labels[rows], imitates)
        figures["learning_rate"] = torch.tensor(rate, dtype=torch.float64, device="cpu")
        logged = {f"train/{name}": value for name, value in figures.items()}
        return logged | {f"rollout/{name}": value for name, value in rollout.figures.items()}

    def _minibatches(self, rollout: Rollout, rng: torch.Generator) -> list[Tensor]:
        """Rows with histories of roughly one length, so that little of a pass is padding; in a random order."""
        counts = rollout.states.history_mask.sum(1)
        blurred = counts + uniform(rng, len(counts), high=0.4 * rollout.states.history_mask.shape[1])
        order = blurred.argsort().repeat(math.ceil(self.settings.n_minibatches / len(counts)))  # none is left empty
        parts = order.tensor_split(self.settings.n_minibatches)
        return [parts[index] for index in uniform(rng, len(parts)).argsort().tolist()]

    def _descend(self, states: State, labels: Labels, imitates: bool) -> dict[str, Tensor]:
        network, settings = self.network, self.settings
        states = states.packed(int(states.history_mask.sum(1).amax()))
        outputs = network(states)
        log_prob = log_prob_of(network, outputs, states, labels)
        if settings.algo == "ppo" and not imitates:
            log_ratio = (log_prob - labels.log_prob[:, None]).clamp_max(5)
            objective = clipped_objective(log_ratio, labels.weights, settings.clip_range)
        else:
            objective = log_prob * labels.weights
        figures = {
            "nll": -network.log_posterior(outputs.belief, labels.parameters).mean(),
            "policy_loss": -objective.sum(1).mean(),
            "value_loss": (outputs.value - labels.value_target).square().mean(),
        }
        figures["loss"] = (
            BELIEF_COEF * figures["nll"]
            + settings.policy_coef * figures["policy_loss"]
            + settings.vf_coef * figures["value_loss"]
        )
        self.optimizer.zero_grad()
        figures["loss"].backward()
        if dist.is_initialized():
            for parameter in network.parameters():
                dist.all_reduce(parameter.grad.div_(dist.get_world_size()))  # type: ignore[union-attr]
        figures["grad_norm"] = torch.nn.utils.clip_grad_norm_(
            network.parameters(), settings.max_grad_norm or math.inf, foreach=True
        )
        if not (figures["grad_norm"] + figures["loss"]).isfinite():
            raise BedError("The loss is not finite, so this step was not taken. Lower learning_rate.")
        self.optimizer.step()
        return {name: value.detach() for name, value in figures.items()}
