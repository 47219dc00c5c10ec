"""Joint draws of a live study's posterior, for what its marginals can't tell: a difference, or which arm is best."""

import torch
from torch import Tensor

from bed_agents.experiment.live.course import LiveCourse
from bed_envs.core.futures import Foresees, Shortlist
from bed_envs.core.protocols import pays
from bed_envs.core.stakes import Choosing
from bed_envs.core.state import Belief
from bed_envs.core.vocabulary import JointDraws, Vocabulary
from bed_envs.predictors.conjugate.beta import BetaRates
from bed_envs.predictors.gaussian.model import Surrogate
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import normal, stream

_MAX_CORRELATED = 1024  # targets whose covariance is factorised; the others are regressed on them
_OPTIMISM = 3.0  # deviations above its mean, by which those are chosen
_RANK_TOLERANCE = 1e-10  # an eigenvalue of a correlation matrix that is rounding


def joint_draws(vocabulary: Vocabulary, course: LiveCourse) -> JointDraws:
    """Draws of the unknowns: the task's own, or else those of the belief's targets."""
    if vocabulary.joint:
        return vocabulary.joint(course.state, course.belief)
    if vocabulary.unknowns:
        names, values, weights = vocabulary.unknowns(course.state, course.belief)
        if len(names) > 1:
            raise BedError(f"{course.task.env_id} gives only marginal posteriors. Give its Vocabulary a joint=.")
        return JointDraws(values[0], weights[0])
    if not course.belief.mean.shape[1]:
        raise BedError(f"{course.task.env_id} decides by its results alone, so it has no unknowns to derive from.")
    return target_draws(course)


def target_draws(course: LiveCourse) -> JointDraws:
    """Draws `(S, M)` of the utility's targets: every hidden state if they are listed, and else a fixed sample."""
    predictor, utility, state = course.task.predictor, course.task.utility, course.state
    if pays(utility) and isinstance(predictor, BetaRates):
        return predictor.rate_draws(state)
    if pays(utility) and isinstance(predictor, Foresees) and not isinstance(predictor, Surrogate):
        first_row = state.history_row.new_zeros(1, 1)
        futures = predictor.foresee(utility, state, Shortlist.of_rows(state, first_row))
        if isinstance(futures, Choosing):
            return JointDraws(futures.stakes[0], futures.weights[0, 0])
    return gaussian_draws(course, course.belief, torch.arange(course.belief.mean.shape[1]))


def gaussian_draws(course: LiveCourse, belief: Belief, chosen: Tensor) -> JointDraws:
    """Antithetic draws `(S, M)` of the `chosen (M,)` targets, with the `belief`'s means and variances.

    Their correlations are those of the study's GP. With no GP they are independent, as a `Belief` says.
    """
    mean, sd = belief.mean[0, chosen].double(), belief.var[0, chosen].double().sqrt()
    count, rng = JointDraws.affordable(len(chosen)) // 2, stream(0, "joint draws")
    loadings = mean.new_zeros(len(chosen), 0)
    gps = [each for each in (course.given_predictor, course.task.predictor) if isinstance(each, Surrogate)]
    if gps and sd.any():
        pivots = (mean + _OPTIMISM * sd).topk(min(len(chosen), count, _MAX_CORRELATED)).indices
        loadings = _loadings(gps[0], course, chosen, pivots)
    shared = normal(rng, count, loadings.shape[1]).double() @ loadings.T
    unexplained = (1 - loadings.square().sum(1)).clamp_min(0)
    scores = shared + unexplained.sqrt() * normal(rng, count, len(chosen))
    scores = scores / scores.square().mean(0).sqrt()
    return JointDraws.equally_weighted(mean + sd * torch.cat([scores, -scores]))


def _loadings(gp: Surrogate, course: LiveCourse, chosen: Tensor, pivots: Tensor) -> Tensor:
    """L `(M, R)`, such that L L' is the targets' correlation as far as the `pivots` explain it (Nyström)."""
    posterior = gp.fit(course.state)
    targets = course.task.utility.targets(course.state)[:, chosen].double()
    sd = posterior.marginals(targets).var[0].sqrt()
    correlation = posterior.covariance(targets[:, pivots], targets)[0].T / (sd[:, None] * sd[pivots])
    eigenvalues, directions = torch.linalg.eigh(correlation[pivots])
    is_kept = eigenvalues > _RANK_TOLERANCE * eigenvalues[-1]
    return correlation @ (directions[:, is_kept] / eigenvalues[is_kept].sqrt())
