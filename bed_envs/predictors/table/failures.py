"""Where runs fail: the table model again, fitted to +1 for each result and -1 for each failed run."""

from dataclasses import replace

import torch
from torch import Tensor

from bed_envs.core.state import State
from bed_envs.predictors.table.model import TableGP

_LIKELY = 0.6  # a row stays open if its chance to work is at least this share of the best open row's


def chance_to_work(model: TableGP, state: State, failed: Tensor, designs: Tensor | None = None) -> Tensor:
    """The probability `(B, P)` that a run gives a result, for `designs (B, P, D)` or else the pool.

    The state's history holds the runs that worked, and `failed (B, F, D)` the designs of those that did not.
    """
    designs = state.candidates if designs is None else designs
    if failed.shape[1] == 0:
        return torch.ones_like(designs[..., 0], dtype=torch.float64)
    worked = replace(state, history_y=state.history_mask.to(state.history_y))
    labelled = worked.with_results(failed, -torch.ones_like(failed[..., 0]))
    posterior = model.fit(labelled)
    belief = posterior.marginals(designs.double())
    undecided = posterior.warp(labelled.history_y.new_tensor([[-1.0, 1.0]])).mean(1, keepdim=True)
    return torch.special.ndtr((belief.mean - undecided) / (belief.var + belief.noise).sqrt())


def avoiding_failures(model: TableGP, state: State, failed: Tensor) -> State:
    """The state without the rows that are likely to fail, for any agent to choose from. Some row always stays open."""
    chance = chance_to_work(model, state, failed) * state.action_mask
    return replace(state, action_mask=state.action_mask & (chance >= _LIKELY * chance.amax(1, keepdim=True)))
