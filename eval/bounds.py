"""Bounds on the information that a policy gains about a mechanistic model's parameters.

With l_0 the history's log likelihood under the truth, and l_1 .. l_L under contrastive draws from the prior:
sPCE = l_0 - ln mean exp(l_0 .. l_L) is a lower bound in expectation, and at most ln(L + 1); sNMC leaves l_0 out of the
mean, and is an upper bound. The adaptive bounds draw from a proposal q instead, and add ln(prior / q) to each term of
the mean (Foster et al. 2020). They hold for any q that doesn't see the truth, and have no cap.
"""

import math

import torch
from torch import Tensor

from bed_envs.core.model import Draws, Mechanistic, Model, chunk_size
from bed_envs.core.prior import by_coordinate
from bed_envs.core.state import State, Truth
from bed_envs.core.task import Brief
from bed_envs.support.errors import BedError, check_int
from bed_eval.proposal import Proposal

MAX_CONTRASTIVE = 10**9
ADAPTIVE_DRAWS = 2048
BOUNDS = ("spce", "snmc", "adaptive_lower", "adaptive_upper")
_PRIOR_DRAWS = 1 << 15  # made at once


def check_contrastive(task: Brief, contrastive: int) -> None:
    """Refuse a task that has no bounds, or a number of draws that makes no sense."""
    check_int("contrastive", contrastive, 1, MAX_CONTRASTIVE)
    if not isinstance(task, Mechanistic):
        raise BedError(f"Bounds on information need a mechanistic model, and {task.env_id} has none.")


@torch.no_grad()
def information_bounds(
    task: Brief, state: State, truth: Truth, contrastive: int, rng: torch.Generator
) -> dict[str, Tensor]:
    """Each of `BOUNDS` for each history, `(B,)` in nats. Memory doesn't grow with L, which is `contrastive`."""
    check_contrastive(task, contrastive)
    assert isinstance(task, Mechanistic)
    model, true = task.model, truth.values[:, None]
    own = _log_likelihood(model, true, state)[:, 0]
    others = torch.full_like(own, -math.inf)
    for start in range(0, contrastive, _PRIOR_DRAWS):  # episodes share the draws, which biases none of them
        points = model.prior.sample(min(_PRIOR_DRAWS, contrastive - start), rng)[None]
        others = others.logaddexp(_log_likelihood(model, points, state).logsumexp(1))
    spce, snmc = _bounds(own, own, others, contrastive)

    draws, adaptive = task.predictor(state, state.history_x[:, :0]), []
    assert isinstance(draws, Draws)
    for row in range(len(state)):
        proposal, one = Proposal(model.prior, draws[row : row + 1]), state[row : row + 1]
        points = torch.cat([true[row], proposal.sample(ADAPTIVE_DRAWS, rng)])
        log_prior = model.prior.log_density(points)
        sane = log_prior > model.prior.floor
        points, log_prior = by_coordinate(points[sane]), log_prior[sane]
        terms = log_prior - proposal.log_density(points) + _log_likelihood(model, points[None], one)[0]
        adaptive.append(torch.stack(_bounds(own[row], terms[0], terms[1:].logsumexp(0), ADAPTIVE_DRAWS)))
    return dict(zip(BOUNDS, [spce, snmc, *torch.stack(adaptive, 1)], strict=True))


def _bounds(own: Tensor, own_term: Tensor, others: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The lower and the upper bound, where `others` is the log of the sum of `count` contrastive terms."""
    return own - own_term.logaddexp(others) + math.log(count + 1), own - others + math.log(count)


def _log_likelihood(model: Model, points: Tensor, state: State) -> Tensor:
    """`(B, S)` in float64, for `points (B or 1, S, P)`, one episode and one chunk at a time."""
    rows, size = [], chunk_size(state.history_y.shape[1], points.device)
    for x, y, mask, theirs in zip(
        state.history_x, state.history_y, state.history_mask, points.expand(len(state), -1, -1), strict=True
    ):
        parts = [model.log_likelihood(part[None], x[mask][None], y[mask][None])[0] for part in theirs.split(size)]
        rows.append(torch.cat(parts))
    return torch.stack(rows).double()
