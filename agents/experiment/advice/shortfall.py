"""How far the named rows may fall short of the best ones, which gives the chance that the decision is right.

Each of many worlds draws the table from the model, with three allowances for what real tables do to it:

- The model's deviations of untried designs are multiplied by the world's doubt.
- No untried design beats the best expected score by more than the world's headroom.
- In a few worlds the model is blind, and the best row is any row, whatever it predicts there.

The constants were fitted on the tuning tables; docs/campaigns.md has the method.
"""

import torch
from torch import Tensor

from bed_agents.experiment.advice.contenders import Contenders, best_value
from bed_agents.experiment.beliefs.doubt import deviations, doubt, even_levels
from bed_envs.support.seeding import normal, sobol, stream

_TABLE_HEADROOM = 24.0  # the multiple in the median headroom
_BLIND_SHARE = 0.075  # of tables whose best row the model can't foresee
_WORLDS = 1024


def shortfalls(contenders: Contenders, untried: Tensor, unexplored: float, links: Tensor) -> Tensor:
    """How far the first k contenders fall short of the best k, in each world.

    Args:
        contenders: R designs, of which the decision names the first k.
        untried: which of them have no result, `(R,)`.
        unexplored: the share of the whole pool that has no result.
        links: the correlation `(L,)` of each limited outcome's errors with the score's.
    """
    mean, k = contenders.mean[:, None], contenders.utility.k
    levels = sobol(_WORLDS, 2).T.to(mean)[..., None]
    drawn = mean + _errors(contenders.cov, links) * doubt(levels[1]).where(untried, 1.0)
    scores, limited, top = drawn[0], drawn[1:], _best_expected(contenders)
    ceiling = top + contenders.headroom(_TABLE_HEADROOM, levels[0])
    scores = scores.minimum(ceiling).where(untried, scores)

    unnamed = k + untried[k:].nonzero()[:, 0]
    if len(unnamed) and (blind := round(_BLIND_SHARE * unexplored * _WORLDS)):
        turn = torch.arange(blind)
        lead = -even_levels(blind).log() * _blind_lead(contenders)  # exponential
        scores[turn * _WORLDS // blind, unnamed[turn % len(unnamed)]] = top + lead

    low, high = contenders.ends[:, :, None]
    worth = contenders.worth(scores) * ((low <= limited) & (limited <= high)).all(0)
    return best_value(contenders.utility, worth) - worth[:, :k].sum(1)


def _blind_lead(contenders: Contenders) -> Tensor:
    """The mean lead of a best row that the model can't foresee: the standard deviation of the results as they are.

    The model's own scale won't do. It shrinks to nothing as runs gather on a plateau, which may be the wrong one.
    """
    posterior = contenders.posterior
    tempered = posterior.shift + posterior.scale * posterior.fitted.history_y
    return posterior.warp.inverse(tempered)[posterior.fitted.history_mask].std()


def _best_expected(contenders: Contenders) -> Tensor:
    """The best expected score of the designs that are expected to meet the limits, or of all if there is none."""
    scores, limited, (low, high) = contenders.mean[0], contenders.mean[1:], contenders.ends
    within = ((low <= limited) & (limited <= high)).all(0)
    return scores[within].max() if within.any() else scores.max()


def _errors(cov: Tensor, links: Tensor) -> Tensor:
    """Fixed normal draws `(1 + L, worlds, R)` with these covariances and `links`, in mirrored pairs."""
    z = normal(stream(0, "worlds"), len(cov), _WORLDS // 2, cov.shape[1]).to(cov)
    shared = links[:, None, None]
    z[1:] = shared * z[0] + (1 - shared.square()).sqrt() * z[1:]
    moves = deviations(cov, z)
    return torch.stack([moves, -moves], 2).flatten(1, 2)
