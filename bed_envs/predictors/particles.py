"""The particle posterior of a mechanistic model: sequential Monte Carlo with tempering and Metropolis moves."""

import math
import warnings
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from bed_envs.core.model import Draws, Model, chunk_size, name_of, pick, systematic
from bed_envs.core.state import Batch, State
from bed_envs.predictors.chains import Chains
from bed_envs.predictors.hazards import Stakes
from bed_envs.predictors.moves import Moves
from bed_envs.predictors.recall import Recall
from bed_envs.predictors.reference import Reference
from bed_envs.predictors.tilt import Tilt, boosts, log_tilt, resampled
from bed_envs.support.errors import check_int
from bed_envs.support.seeding import stream, uniform

MAX_PARTICLES = 100_000
RESAMPLE_BELOW = 0.5  # the effective share of the particles under which they are resampled and moved
TEMPER_TO = 0.25  # a result is taken in stages, none of which leaves a smaller effective share than this
MAX_STAGES = 50
RUGGED = 0.45  # the share of the particles that leapt, under which the posterior may have peaks that the particles miss
SURPRISE, SLACK = 4.0, 0.5  # nats: the most `strain`, with one more for each coordinate; what each result takes off it
FEW_COORDINATES, MANY_COORDINATES = 3, 10
MOST_MOVED = 5000  # the local moves by default, times the coordinates, at most
CROWDS = (4, False), (16, False)  # the tries: how many times the particles, and whether all results come at once
CROWDS_FOR_FEW = (32, True), (32, False)
FEW_ANCESTORS = 3
AGREEMENT, DISAGREEMENT = 1.0, 5.0  # nats, between two estimates of one log evidence
_LEAST = -40.0  # a log weight that counts for nothing


class CollapseWarning(UserWarning):
    """The particles may no longer stand for the posterior, so beliefs and rewards may be overconfident."""


@dataclass(frozen=True)
class _Swarm(Batch):
    """The particles of G episodes that have equally many results."""

    coordinates: Tensor  # (G, P, S)
    log_weights: Tensor  # (G, S), normalised
    log_joint: Tensor  # (G, S), the log prior plus the log likelihood of the results taken in whole
    regions: Tensor  # (G, J, S), those of the tilt that each is in
    log_evidence: Tensor  # (G,)
    stride: Tensor  # (G,), the typical step as a share of the distance between two particles
    reach: Tensor  # (G,), as for `Chains`
    one_peak: Tensor  # (G,), as for `Chains`
    starved: Tensor  # (G,), they descend from very few ancestors, or none explains a result
    fit: Tensor  # (G,), the share of the particles that leapt after the last resampling
    strain: Tensor  # (G,), how far recent results have lowered the fit to the earlier ones, which is 0 on average

    def draws(self) -> Draws:
        log_posterior = self.log_joint - self.log_evidence[:, None]
        return Draws.of(self.coordinates.mT, _weights(self.log_weights), log_posterior.clamp_min(-1e30))


class Particles:
    """A `Predictor` whose belief is `n_particles` weighted draws of the parameters, on the state's device.

    The draws are a function of the history and `seed` alone, so a result that tells nothing pays nothing. Recent
    answers are kept: a state that follows one of them costs one update, and any other is worked up from the prior.
    `moves` is the number of local moves after a resampling, where draws from a fitted mixture are seldom accepted. By
    default it is twice the parameters, and at least 8.

    The weights are unequal on purpose: the prior's rare states, and regions in which the `stakes` are outsized, get
    more than their share of the particles.
    """

    label = "particle posterior"
    gives_draws = True

    def __init__(
        self,
        model: Model,
        n_particles: int = 1000,
        moves: int | None = None,
        seed: int = 0,
        stakes: Stakes | None = None,
    ) -> None:
        self.model, self.seed = model, check_int("seed", seed, 0)
        self.n_particles = check_int("n_particles", n_particles, 16, MAX_PARTICLES)
        dim = model.prior.dim
        self.moves = (
            max(min(2 * dim, max(MOST_MOVED // dim, 30)), 8) if moves is None else check_int("moves", moves, 1, 1000)
        )
        self.tilt = Tilt(model.prior, stakes)
        self._reference: Reference | None = None
        self._recall = Recall(self._from_prior, self._update_all)

    @torch.no_grad()
    def __call__(self, state: State, targets: Tensor | None = None) -> Draws:
        """The posterior of each episode's parameters. It needs no `targets`."""
        return self._recall(state).draws()

    def resized(self, n_particles: int, seed: int) -> "Particles":
        """The same posterior as another sample: of another size, and independent of this one if the `seed` differs."""
        other = Particles(self.model, n_particles, self.moves, seed)
        other.tilt, other._reference = self.tilt, self._reference
        return other

    @torch.no_grad()
    def at_once(self, x: Tensor, y: Tensor) -> Draws:
        """The posterior after all the results `y (B, C)` at `x (B, C, D)`. For a long history it is far quicker."""
        start = self._from_prior(x.device)[torch.zeros(len(x), dtype=torch.long, device=x.device)]
        swarm = self._temper(start, x, y, known=0)[0]
        self._check_explained(swarm, x, y, self.n_particles)
        return swarm.draws()

    def _from_prior(self, device: torch.device, times: int = 1, *salt: int) -> _Swarm:
        count = times * self.n_particles
        drawn = self.tilt.sample(count, stream(self.seed, "particles", *salt))
        points, log_weights = (each.to(device)[None] for each in drawn)
        log_prior = self.model.prior.log_density(points)
        zero = log_prior.new_zeros(1)
        tuning = {
            "stride": zero + 0.5,
            "reach": zero + 1,
            "one_peak": zero == 0,
            "fit": zero + 1,
            "strain": zero,
            "starved": zero > 0,
        }
        return _Swarm(points.mT, log_weights, log_prior, self.tilt.regions(points), log_evidence=zero, **tuning)

    def _update_all(self, swarm: _Swarm, x: Tensor, y: Tensor) -> _Swarm:
        size = chunk_size(self.n_particles, x.device)
        parts = [slice(start, start + size) for start in range(0, len(x), size)]
        return _Swarm.cat([self._update(swarm[rows], x[rows], y[rows]) for rows in parts])

    def _update(self, before: _Swarm, x: Tensor, y: Tensor) -> _Swarm:
        """Take in the last of the results `y (G, C)` at `x (G, C, D)`, and start afresh where a mode may be lost.

        That is so if results keep drawing the particles away from what the earlier ones favoured. With few coordinates,
        where more particles can cover the prior, it is also so if there were more peaks than a mixture could fit.
        A result is impossible only if the fresh start can't explain it either.
        """
        dim = self.model.prior.dim
        swarm, worst_fit, height = self._temper(before.map(torch.clone), x, y, known=y.shape[1] - 1)
        expected = _height(before) + before.strain - SLACK
        if y.shape[1] > 1:  # a first result may be at odds with the prior, but nothing was lost before it
            swarm.strain[:] = (expected - height).clamp_min(0)
        rugged = (worst_fit < RUGGED) & (dim <= FEW_COORDINATES)
        for row in (swarm.starved | rugged | (swarm.strain > SURPRISE + dim)).nonzero():
            swarm = swarm.put(row, self._afresh(swarm[row], x[row], y[row], float(expected[row])))
        return swarm

    def _afresh(self, best: _Swarm, x: Tensor, y: Tensor, expected: float) -> _Swarm:
        """One episode's results again from the prior, with more particles, until the earlier ones fit as `expected`.

        A crowd is believed unless the swarm before it explains the results far better.
        """
        dim, count = self.model.prior.dim, y.shape[1]
        for times, at_once in CROWDS_FOR_FEW if dim <= FEW_COORDINATES else CROWDS:
            times = max(min(times, MAX_PARTICLES // self.n_particles), 1)
            crowd = self._from_prior(x.device, times, count).map(torch.clone)
            for known, end in [(0, count)] if at_once else pairwise(range(count + 1)):
                crowd = self._temper(crowd, x[:, :end], y[:, :end], known)[0]
            lead = float(crowd.log_evidence - best.log_evidence)
            if lead > -DISAGREEMENT:
                best = self._thinned(crowd)
                last = self.model.log_likelihood(best.coordinates.mT, x[:, -1:], y[:, -1:])
                fits = expected - float(_height(best.but(log_joint=best.log_joint - last))) < SURPRISE + dim
                if not best.starved and (fits or (at_once and abs(lead) < AGREEMENT)):
                    return best
        self._check_explained(best, x, y, times * self.n_particles)
        if best.starved:
            self._warn("they descend from too few ancestors")
        elif abs(lead) > DISAGREEMENT:
            self._warn("a result lay far from all of them, and further tries from the prior gave other answers")
        return best.but(strain=torch.zeros_like(best.strain), starved=torch.zeros_like(best.starved))

    def _temper(self, swarm: _Swarm, x: Tensor, y: Tensor, known: int) -> tuple[_Swarm, Tensor, Tensor]:
        """Raise the likelihood of all but the `known` first results to a power that goes from 0 to 1.

        Returns the new swarm, for which the old one is used up; the least `fit (G,)` before or after any resampling;
        and the mean log density `(G,)` of the prior and the known results.
        """
        size = chunk_size(swarm.log_joint.shape[1] * (y.shape[1] - known) * 2, x.device)
        parts = zip(swarm.coordinates.mT.split(size), x[:, known:].split(size), y[:, known:].split(size), strict=True)
        news = torch.cat([self.model.log_likelihood(*part) for part in parts])
        if (lost := (swarm.log_weights + news).amax(1) == -math.inf).any():
            news[lost], swarm.log_evidence[lost], swarm.starved[lost] = 0.0, -math.inf, True
        power, rows = torch.zeros_like(swarm.fit), torch.arange(len(y), device=y.device)
        worst_fit = torch.ones_like(power)
        for stage in range(MAX_STAGES):
            left, log_weights, theirs = 1 - power[rows], swarm.log_weights[rows], news[rows]
            rise, share = _largest_rise(log_weights, theirs, swarm.regions[rows], left, stage == MAX_STAGES - 1)
            log_weights = log_weights.addcmul_(rise[:, None], theirs)
            gained = _log_sum(log_weights)
            swarm.log_weights[rows] = log_weights - gained[:, None]
            swarm.log_evidence[rows] += gained
            power[rows] = torch.where(rise < left, power[rows] + rise, 1.0)
            if len(rows := rows[(share < RESAMPLE_BELOW) | (rise < left)]):
                moves = self._moves(known, news.shape[1], (self.seed, y.shape[1], stage), x.device)
                fit_before = swarm.fit[rows]
                self._rejuvenate(swarm, news, rows, moves, power[rows, None], x[rows], y[rows])
                worst_fit[rows] = worst_fit[rows].minimum(fit_before).minimum(swarm.fit[rows])
            if not len(rows := rows[power[rows] < 1]):
                break
        return swarm.but(log_joint=swarm.log_joint + news), worst_fit, _height(swarm)

    def _moves(self, known: int, count: int, key: tuple[int, ...], device: torch.device) -> Moves:
        if self._reference is None and self.model.prior.dim >= MANY_COORDINATES:
            self._reference = Reference.of(self.model.prior)
        return Moves(self.model, self.tilt, self._reference, known, count, self.moves, key, device)

    def _rejuvenate(
        self, swarm: _Swarm, news: Tensor, rows: Tensor, moves: Moves, power: Tensor, x: Tensor, y: Tensor
    ) -> None:
        """Resample and move the episodes `rows`, in place. They leap, and those of which few could also walk."""
        count, offset = moves.count, float(uniform(stream(self.seed, "resampling", *moves.key[1:]), 1))
        kept, boosted, log_tilts, copies = _resampling(swarm.log_weights[rows], swarm.regions[rows], count, offset)
        points = pick(swarm.coordinates[rows].mT, kept)
        chains = Chains(
            coordinates=points.mT,
            log_joint=swarm.log_joint[rows].gather(1, kept),
            news=news[rows].gather(1, kept),
            log_prior=self.model.prior.log_density(points),
            log_tilt=log_tilts,
            boosts=boosted,
            log_proposal=torch.zeros_like(log_tilts),
            moved=torch.zeros_like(log_tilts),
            enough=1 - (0.4 / copies.clamp_min(3)).sqrt(),  # those that stay then add about 0.4 to the variance
            stride=swarm.stride[rows],
            reach=swarm.reach[rows],
            one_peak=swarm.one_peak[rows],
            power=power,
            x=x,
            y=y,
        )
        swarm.fit[rows] = moves(chains)
        distinct = chains.moved[:, 1:].maximum(kept.diff(dim=1).ne(0)).mean(1)
        swarm.starved[rows] |= (distinct < 0.1) | (copies > count / FEW_ANCESTORS)
        swarm.coordinates[rows], swarm.log_joint[rows], news[rows] = chains.coordinates, chains.log_joint, chains.news
        swarm.log_weights[rows], swarm.stride[rows] = (-chains.log_tilt).log_softmax(1), chains.stride
        swarm.regions[rows] = self.tilt.regions(chains.coordinates.mT)
        swarm.one_peak[rows], swarm.reach[rows] = chains.one_peak, chains.reach

    def _thinned(self, swarm: _Swarm) -> _Swarm:
        """A swarm of `n_particles`, from one that may have more."""
        if swarm.log_joint.shape[1] == self.n_particles:
            return swarm
        kept, _, log_tilts, _ = _resampling(swarm.log_weights, swarm.regions, self.n_particles, 0.5)
        return swarm.but(
            coordinates=pick(swarm.coordinates.mT, kept).mT,
            log_weights=(-log_tilts).log_softmax(1),
            regions=pick(swarm.regions.mT, kept).mT,
            log_joint=swarm.log_joint.gather(1, kept),
        )

    def _check_explained(self, swarm: _Swarm, x: Tensor, y: Tensor, count: int) -> None:
        if (lost := swarm.log_evidence == -math.inf).any():
            raise self.model.impossible(x[lost][0], y[lost][0], f"{count:,} draws of the parameters")

    def _warn(self, why: str) -> None:
        warnings.warn(
            f"The particles for {name_of(self.model.likelihood)} have collapsed: {why}. The belief may be wrong. "
            f"Raise n_particles (now {self.n_particles}), or check that the model can explain the results.",
            CollapseWarning,
            stacklevel=2,
        )


def _weights(log_weights: Tensor) -> Tensor:
    """Normalised `log_weights` as weights. None is denormal, which would be slow, and the impossible get 0."""
    return torch.threshold_(log_weights.clamp_min(_LEAST - 1).exp_(), math.exp(_LEAST), 0.0)


def _log_sum(log_weights: Tensor) -> Tensor:
    """`logsumexp` over S, without denormal numbers."""
    top = log_weights.amax(1)
    return (log_weights - top[:, None]).clamp_min_(_LEAST).exp_().sum(1).log() + top


def _height(swarm: _Swarm) -> Tensor:
    """The mean `log_joint`, `(G,)`."""
    return (_weights(swarm.log_weights) * swarm.log_joint.clamp_min(-1e30)).sum(1)


def _resampling(log_weights: Tensor, regions: Tensor, count: int, offset: float) -> tuple[Tensor, ...]:
    """The rows `(G, count)` that are kept, the boosts, the rows' log tilts, and the copies `(G,)` of a typical one."""
    weights = _weights(log_weights)
    boosted = boosts(weights, regions)
    log_tilts = log_tilt(boosted, regions)
    kept = resampled(weights, log_tilts, count, offset) if regions.shape[1] else systematic(weights, count, offset)
    return kept, boosted, log_tilts.gather(1, kept), 1 / _effective_share(log_weights.clone(), regions)


def _effective_share(log_weights: Tensor, regions: Tensor) -> Tensor:
    """The effective sample size over S, `(G,)`, for the tilted target. Unnormalised `log_weights` are used up."""
    weights = log_weights.sub_(log_weights.amax(1, keepdim=True)).clamp_min_(_LEAST).div_(math.log(2)).exp2_()
    if regions.shape[1]:
        weights *= log_tilt(boosts(weights / weights.sum(1, keepdim=True), regions), regions).exp()
    return weights.sum(1).square() / weights.square_().sum(1) / weights.shape[1]


def _largest_rise(
    log_weights: Tensor, news: Tensor, regions: Tensor, left: Tensor, force: bool
) -> tuple[Tensor, Tensor]:
    """The largest rise in power `(G,)`, up to `left`, that keeps the effective share at `TEMPER_TO`.

    Also the share that all that is `left` would give. With `force`, the rise is all that is left.
    """
    share = _effective_share(log_weights.addcmul(left[:, None], news), regions)
    rows = (share < TEMPER_TO).nonzero()[:, 0]
    if force or not len(rows):
        return left, share
    log_weights, news, regions = log_weights[rows], left[rows, None] * news[rows], regions[rows]
    log_part = torch.full_like(left[rows], -64.0)
    for step in (32, 16, 8, 4, 2, 1, 0.5, 0.25):  # bisection
        tried = log_weights.addcmul((log_part + step).exp()[:, None], news)
        log_part += step * (_effective_share(tried, regions) >= TEMPER_TO)
    return left.index_put((rows,), left[rows] * log_part.exp()), share
