"""A fixed plan for a mechanistic model, which never looks at a result."""

import torch
from torch import Tensor

from bed_agents.core.agent import PoolAgent
from bed_agents.core.needs import IMAGINES, MODEL, POOL
from bed_envs.core.model import Mechanistic, Model, chunk_size
from bed_envs.core.state import State
from bed_envs.support.distributions import sample_at
from bed_envs.support.seeding import stream, uniform

_TRUTHS, _CONTRASTIVE, _ROWS = 128, 256, 256


def greedy_plan(model: Model, designs: Tensor, steps: int, repeats: bool) -> Tensor:
    """Build a fixed plan by adding the best of `designs (N, D)` for sPCE at each step, of up to 256 that are tried.

    Returns scores `(steps, N)`, whose largest in each row is the plan's design.
    """
    rng = stream(0, "plan")
    true, others = model.prior.sample(_TRUTHS, rng)[:, None], model.prior.sample(_CONTRASTIVE, rng)[None]
    own, rivals = designs.new_zeros(_TRUTHS, 1, 1), designs.new_zeros(_TRUTHS, 1, _CONTRASTIVE)
    plan, free = designs.new_zeros(steps, len(designs)), torch.ones_like(designs[:, 0], dtype=torch.bool)

    def after(rows: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The log likelihoods `(truths, rows, 1)` and `(truths, rows, L)` of the plan with each of `rows` added."""
        x = designs[None, rows]
        outcomes = model.outcomes(true, x.expand(_TRUTHS, -1, -1))
        y = sample_at(outcomes, noise)
        return own + model.log_prob(outcomes, y), rivals + model.log_prob(model.outcomes(others, x), y)

    for scores in plan:
        tried = (uniform(rng, len(free)) + free).topk(min(_ROWS, int(free.sum()))).indices
        noise = uniform(rng, _TRUTHS, 1, 1, *model.result_shape)
        for rows in tried.split(chunk_size(_TRUTHS * _CONTRASTIVE, rng.device)):
            true_part, rival_part = after(rows, noise)
            odds = (rival_part - true_part).clamp(-40, 40).exp().sum(2)
            scores[rows] = (-odds.log1p().mean(0)).exp()
        best = scores.argmax(0, keepdim=True)
        (own, rivals), free[best] = after(best, noise), repeats
    return plan


class StaticRows(PoolAgent):
    """`static` on a pool: a plan for information, built one row at a time."""

    needs = (MODEL, POOL, IMAGINES)

    def __init__(self, task: Mechanistic) -> None:
        self.plan = greedy_plan(task.model, task.candidates, task.layout.horizon, task.layout.repeats)

    def score(self, state: State) -> Tensor:
        """How well each row served at this step of the plan, `(B, N)`."""
        return self.plan.to(state.context.device)[state.history_mask.sum(1).clamp_max(len(self.plan) - 1)]
