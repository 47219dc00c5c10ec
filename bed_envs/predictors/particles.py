"""The particle posterior of a mechanistic model: sequential Monte Carlo with tempering and Metropolis moves."""

import math
import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bed_envs.core.model import Draws, Model, chunk_size, name_of, pick, systematic
from bed_envs.core.prior import FAR, by_coordinate
from bed_envs.core.state import Batch, State
from bed_envs.predictors.recall import Recall
from bed_envs.support.errors import check_int
from bed_envs.support.seeding import integers, normal, stream, uniform

MAX_PARTICLES = 100_000
RESAMPLE_BELOW = 0.5  # the effective share of the particles under which they are resampled and moved
TEMPER_TO = 0.25  # a result is taken in stages, none of which leaves a smaller effective share than this
MAX_STAGES = 50
SUSPICIOUS = 12  # stages; a result that needs more may show that the particles had lost the truth
DISAGREEMENT = 5.0  # nats, between two estimates of one log evidence
ACCEPTANCE = 0.3  # the rate at which the size of the moves aims


class CollapseWarning(UserWarning):
    """The particles may no longer stand for the posterior, so beliefs and rewards may be overconfident."""


@dataclass(frozen=True)
class _Swarm(Batch):
    """The particles of G episodes that have equally many results."""

    coordinates: Tensor  # (G, P, S)
    log_weights: Tensor  # (G, S), normalised
    log_joint: Tensor  # (G, S), the log prior plus the log likelihood of the results taken in whole
    log_evidence: Tensor  # (G,)
    stride: Tensor  # (G,), the typical move as a share of the distance between two particles


class Particles:
    """A `Predictor` whose belief is `n_particles` weighted draws of the parameters, on the state's device.

    The draws are a function of the history and `seed` alone, so a result that tells nothing pays nothing. Recent
    answers are kept: a state that follows one of them costs one update, and any other is worked up from the prior.
    `moves` is the number of Metropolis moves after each resampling; by default twice the parameters, and at least 8.
    """

    label = "particle posterior"
    gives_draws = True

    def __init__(self, model: Model, n_particles: int = 1000, moves: int | None = None, seed: int = 0) -> None:
        self.model, self.seed = model, check_int("seed", seed, 0)
        self.n_particles = check_int("n_particles", n_particles, 16, MAX_PARTICLES)
        self.moves = max(2 * model.prior.dim, 8) if moves is None else check_int("moves", moves, 1, 1000)
        self._recall = Recall(self._from_prior, self._update_all)

    @torch.no_grad()
    def __call__(self, state: State, targets: Tensor | None = None) -> Draws:
        """The posterior of each episode's parameters. It needs no `targets`."""
        swarm = self._recall(state)
        log_posterior = swarm.log_joint - swarm.log_evidence[:, None]
        return Draws.of(swarm.coordinates.mT, swarm.log_weights.exp(), log_posterior.clamp_min(-1e30))

    def _from_prior(self, device: torch.device) -> _Swarm:
        points = self.model.prior.sample(self.n_particles, stream(self.seed, "particles")).to(device)[None]
        log_prior = self.model.prior.log_density(points)
        even = torch.full_like(log_prior, -math.log(self.n_particles))
        return _Swarm(points.mT, even, log_prior, log_prior.new_zeros(1), log_prior.new_full((1,), 0.5))

    def _update_all(self, swarm: _Swarm, x: Tensor, y: Tensor) -> _Swarm:
        results = torch.cat([x, y.reshape(*x.shape[:2], -1)], 2)
        size = chunk_size(self.n_particles * x.shape[1], x.device)
        parts = [slice(start, start + size) for start in range(0, len(x), size)]
        return _Swarm.cat([self._update(swarm[rows].map(torch.clone), results[rows]) for rows in parts])

    def _apart(self, results: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.model.result_shape
        x, y = results.split([results.shape[2] - math.prod(shape), math.prod(shape)], 2)
        return x, y.reshape(*x.shape[:2], *shape)

    def _update(self, swarm: _Swarm, results: Tensor) -> _Swarm:
        """Take in the last of `results (G, C, D + 1)`.

        Where that was a struggle, all the results are also taken in at once, from the prior, and the swarm that
        explains them better is kept.
        """
        swarm, stages = self._temper(swarm, results, known=results.shape[1] - 1)
        doubtful = (stages > SUSPICIOUS).nonzero()[:, 0]
        if not len(doubtful):
            return swarm
        fresh = self._from_prior(results.device)[torch.zeros_like(doubtful)]
        fresh, fresh_stages = self._temper(fresh, results[doubtful], known=0)
        lead = fresh.log_evidence - swarm.log_evidence[doubtful]
        if (lead.abs() > DISAGREEMENT).any() or (fresh_stages == MAX_STAGES).any():
            self._warn("a result lay far from all of them, and a second try from the prior did not confirm the first")
        return swarm.put(doubtful[lead > 0], fresh[lead > 0])

    def _temper(self, swarm: _Swarm, results: Tensor, known: int) -> tuple[_Swarm, Tensor]:
        """Raise the likelihood of all but the `known` first results to a power that goes from 0 to 1.

        Returns the new swarm, for which the old one is used up, and the stages `(G,)` that each episode took.
        """
        x, y = self._apart(results)
        news = self.model.log_likelihood(swarm.coordinates.mT, x[:, known:], y[:, known:])
        self._check_explained(swarm.log_weights + news, x, y)
        power, rows = torch.zeros_like(x[:, 0, 0]), torch.arange(len(y), device=y.device)
        stages = torch.zeros_like(rows)
        for stage in range(MAX_STAGES):
            stages[rows], left = stage + 1, 1 - power[rows]
            rise = left if stage == MAX_STAGES - 1 else _largest_rise(swarm.log_weights[rows], news[rows], left)
            log_weights = swarm.log_weights[rows] + rise[:, None] * news[rows]
            gained = log_weights.logsumexp(1)
            swarm.log_weights[rows] = log_weights - gained[:, None]
            swarm.log_evidence[rows] += gained
            power[rows] = torch.where(rise < left, power[rows] + rise, 1.0)
            if len(rows := rows[(_effective_share(log_weights) < RESAMPLE_BELOW) | (power[rows] < 1)]):
                rng = stream(self.seed, "moves", y.shape[1], stage)
                moved, news[rows] = self._rejuvenate(swarm[rows], news[rows], power[rows], results[rows], known, rng)
                swarm = swarm.put(rows, moved)
            if not len(rows := rows[power[rows] < 1]):
                break
        return replace(swarm, log_joint=swarm.log_joint + news), stages

    def _rejuvenate(
        self, swarm: _Swarm, news: Tensor, power: Tensor, results: Tensor, known: int, rng: torch.Generator
    ) -> tuple[_Swarm, Tensor]:
        """Resample, and then move each particle along the differences between others (differential evolution)."""
        model, count, (x, y) = self.model, self.n_particles, self._apart(results)
        rows = systematic(swarm.log_weights.exp(), count, float(uniform(rng, 1)))
        points = others = pick(swarm.coordinates.mT, rows)
        log_joint, news, stride = swarm.log_joint.gather(1, rows), news.gather(1, rows), swarm.stride
        log_prior, moved = model.prior.log_density(points), torch.zeros_like(news, dtype=torch.bool)
        for pair, length, jump, threshold in zip(*self._luck(rng, points.device), strict=True):
            first, second = (pick(others, partner.expand(len(points), -1)) for partner in pair)
            proposal = points + stride[:, None, None] * length * (first - second) + jump
            proposed_prior = model.prior.log_density(proposal)
            sane = (proposed_prior - log_prior).abs() < FAR  # the likelihood never sees absurd parameters
            proposal = _where(sane, proposal, points)
            each = model.log_prob(model.outcomes(proposal, x), y[:, :, None])
            proposed_joint, proposed_news = proposed_prior + each[:, :known].sum(1), each[:, known:].sum(1)
            accept = sane & (proposed_joint - log_joint + power[:, None] * (proposed_news - news) > threshold)
            points, log_prior = _where(accept, proposal, points), torch.where(accept, proposed_prior, log_prior)
            log_joint, news = torch.where(accept, proposed_joint, log_joint), torch.where(accept, proposed_news, news)
            stride = (stride * (2 * (accept.float().mean(1) - ACCEPTANCE)).exp()).clamp(1e-4, 1.5)
            moved |= accept
        distinct = (moved[:, 1:] | (rows.diff(dim=1) > 0)).float().mean(1).amin()
        if distinct < 0.1 or _effective_share(swarm.log_weights).amin() * count < 3:
            self._warn("they descend from too few ancestors")
        even = torch.full_like(log_joint, -math.log(count))
        return _Swarm(points.mT, even, log_joint, swarm.log_evidence, stride), news

    def _luck(self, rng: torch.Generator, device: torch.device) -> list[Tensor]:
        """The random numbers of all the moves. Episodes share them, so that none depends on the rest of its batch.

        A move changes one block of coordinates or all of them. A tenth of the moves are a random walk at any scale up
        to the prior's, which can leave a subspace that the particles have fallen into.
        """
        prior, shape = self.model.prior, (self.moves, self.n_particles)
        blocks = torch.cat([prior.blocks, torch.ones_like(prior.blocks)])
        changed = by_coordinate(blocks[integers(rng, len(blocks), *shape)])
        walks = uniform(rng, *shape, 1) < 0.1
        length = changed * ~walks * (0.7 * normal(rng, *shape, 1)).exp()
        reach = walks * 10 ** uniform(rng, *shape, 1, low=-3, high=0)
        jump = changed * reach * prior.sd * normal(rng, self.moves, prior.dim, self.n_particles).mT
        pairs = integers(rng, self.n_particles, self.moves, 2, self.n_particles)
        return [part.to(device) for part in (pairs, length, jump, uniform(rng, *shape).log())]

    def _check_explained(self, log_weights: Tensor, x: Tensor, y: Tensor) -> None:
        if (lost := log_weights.amax(1) == -math.inf).any():
            raise self.model.impossible(x[lost][0], y[lost][0], f"the {self.n_particles:,} particles")

    def _warn(self, why: str) -> None:
        warnings.warn(
            f"The particles for {name_of(self.model.likelihood)} have collapsed: {why}. The belief may be wrong. "
            f"Raise n_particles (now {self.n_particles}), or check that the model can explain the results.",
            CollapseWarning,
            stacklevel=2,
        )


def _where(condition: Tensor, these: Tensor, others: Tensor) -> Tensor:
    """Points `(G, S, P)` by a `condition (G, S)`, with each coordinate contiguous."""
    return torch.where(condition[:, None], these.mT, others.mT).mT


def _effective_share(log_weights: Tensor) -> Tensor:
    """The effective sample size over S, `(...)`, of unnormalised `log_weights (..., S)`."""
    weights = (log_weights - log_weights.amax(-1, keepdim=True)).clamp_min(-40).exp()
    return weights.sum(-1).square() / weights.square().sum(-1) / weights.shape[-1]


def _largest_rise(log_weights: Tensor, news: Tensor, left: Tensor) -> Tensor:
    """The largest rise in power `(G,)`, up to `left`, that keeps the effective share at `TEMPER_TO`."""
    whole = _effective_share(log_weights + left[:, None] * news) >= TEMPER_TO
    if whole.all():
        return left
    log_share = torch.full_like(left, -64.0)
    for step in (32, 16, 8, 4, 2, 1, 0.5, 0.25):  # bisection
        rise = left * (log_share + step).exp()
        log_share = log_share + step * (_effective_share(log_weights + rise[:, None] * news) >= TEMPER_TO)
    return torch.where(whole, left, left * log_share.exp())
