"""A fixed plan for a mechanistic model, which never looks at a result."""

import torch
from torch import Tensor

from bed_agents.core.agent import PoolAgent
from bed_agents.core.needs import IMAGINES, LIKE_SUBJECTS, MODEL, POOL
from bed_envs.core.mechanistic.model import Model, chunk_size
from bed_envs.core.mechanistic.task import Mechanistic
from bed_envs.core.state import State
from bed_envs.support.distributions import sample_at
from bed_envs.support.seeding import stream, uniform

_TRUTHS, _CONTRASTIVE = 128, 256  # draws of the prior in sPCE's outer mean, and in its inner sum
_MAX_TRIED = 256  # designs that are tried at each step


def greedy_plan(model: Model, designs: Tensor, steps: int, repeats: bool) -> Tensor:
    """Build a fixed plan by adding, at each step, the one of `designs (N, D)` that most raises sPCE (TNDP's Eq. 2).

    Returns:
        Scores `(steps, N)`, whose largest in each row is the plan's design. A design that was not tried has 0.
    """
    rng = stream(0, "plan")
    truths = model.prior.sample(_TRUTHS, rng)[:, None]
    contrastive = model.prior.sample(_CONTRASTIVE, rng)[None]
    true_log_likelihood = designs.new_zeros(_TRUTHS, 1, 1)
    contrastive_log_likelihood = designs.new_zeros(_TRUTHS, 1, _CONTRASTIVE)
    is_available = torch.ones_like(designs[:, 0], dtype=torch.bool)

    def log_likelihoods_with(rows: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Of the plan so far with each of `rows` added: `(truths, rows, 1)` and `(truths, rows, contrastive)`."""
        x = designs[None, rows]
        outcomes = model.outcomes(truths, x.expand(_TRUTHS, -1, -1))
        y = sample_at(outcomes, noise)
        return (
            true_log_likelihood + model.log_prob(outcomes, y),
            contrastive_log_likelihood + model.log_prob(model.outcomes(contrastive, x), y),
        )

    plan = designs.new_zeros(steps, len(designs))
    for scores in plan:
        n_tried = min(_MAX_TRIED, int(is_available.sum()))
        tried = (uniform(rng, len(designs)) + is_available).topk(n_tried).indices
        noise = uniform(rng, _TRUTHS, 1, 1, *model.result_shape)
        for rows in tried.split(chunk_size(_TRUTHS * _CONTRASTIVE, rng.device)):
            of_truth, of_contrastive = log_likelihoods_with(rows, noise)
            odds = (of_contrastive - of_truth).clamp(-40, 40).exp().sum(2)
            scores[rows] = (-odds.log1p().mean(0)).exp()  # exp(sPCE), up to a constant factor
        best = scores.argmax(0, keepdim=True)
        true_log_likelihood, contrastive_log_likelihood = log_likelihoods_with(best, noise)
        is_available[best] = repeats
    return plan


class StaticRows(PoolAgent):
    """`static` on a pool: a plan for information, built one row at a time."""

    needs = (MODEL, POOL, IMAGINES, LIKE_SUBJECTS)

    def __init__(self, task: Mechanistic) -> None:
        self.plan = greedy_plan(task.model, task.candidates, task.layout.horizon, task.layout.repeats)

    def score(self, state: State) -> Tensor:
        """How well each row served at this step of the plan, `(B, N)`."""
        step = state.history_mask.sum(1).clamp_max(len(self.plan) - 1)
        return self.plan.to(state.context.device)[step]
