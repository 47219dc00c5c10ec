"""Fixed points of the box [-1, 1]^D, on which a task's rule `allowed` is tried.

The env and the agents all try these same points, so they agree on whether the rule still allows anything.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_envs.core.batch import take
from bed_envs.core.state import State
from bed_envs.support.seeding import sobol

_N_LANDMARKS, _N_SOBOL = 3, 1024
N_EVEN_POINTS = _N_LANDMARKS + _N_SOBOL  # the first so many of `points_to_try` are spread over the whole box
_N_FEW_POINTS = 16


def few_points(state: State) -> Tensor:
    """The first few of `points_to_try`, `(B, P, D)`: the box's two extreme corners, its centre and Sobol points."""
    points = _even_points(state.design_dim)[:_N_FEW_POINTS]
    return points.to(state.history_x.device).expand(len(state), -1, -1)


def points_to_try(state: State) -> Tensor:
    """Points `(B, P, D)` that a rule may allow, since it often allows only a face of the box or a short move.

    First come even points, then ever shorter moves from the last design, and then the designs that were run.
    """
    n_slots, dim = state.pending_mask.shape[1], state.design_dim
    if n_slots:
        state = state.with_pending_results(state.blank_results(n_slots))
    n_problems, n_slots = state.history_mask.shape
    even = _even_points(dim).to(state.history_x.device)
    run = pad(state.history_x[..., :dim], (0, 0, 1, 0), value=-1.0)  # the first moves start from the lowest corner
    filled_slots = torch.arange(1, n_slots + 1, device=even.device) * state.history_mask
    last = take(run, pad(filled_slots, (1, 0)).amax(1, keepdim=True))
    scales = torch.logspace(-5, 0, len(even), dtype=even.dtype, device=even.device)
    moves = (even * scales[:, None]).flip(0)
    return torch.cat([even.expand(n_problems, -1, -1), (last + moves).clamp(-1, 1), run], 1)


@lru_cache(8)
@torch.inference_mode(False)
def _even_points(dim: int) -> Tensor:
    """The box's lowest corner, its centre and its highest corner, and then Sobol points, some of them on its faces."""
    landmarks = torch.tensor([[-1.0], [0.0], [1.0]], dtype=torch.float64, device="cpu").expand(-1, dim)
    return torch.cat([landmarks, (2.4 * sobol(_N_SOBOL, dim) - 1.2).clamp(-1, 1)]).float()
