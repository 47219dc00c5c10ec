"""The Metropolis moves of sequential Monte Carlo, which separate the copies that resampling has made of a particle.

There are three kinds: independence proposals from a fitted mixture, a differential-evolution random walk, and
preconditioned Crank-Nicolson (pCN) steps. A hierarchical prior adds a walk in its centred form. Episodes share the
random numbers, so that none depends on the rest of its batch.
Shapes: G episodes, P coordinates, S particles.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from bed_envs.core.mechanistic.model import Model, chunk_size
from bed_envs.core.mechanistic.prior import NEGLIGIBLE_LOG_DENSITY
from bed_envs.predictors.sampled.chains import IMPOSSIBLE, Chains
from bed_envs.predictors.sampled.crank_nicolson import CrankNicolson
from bed_envs.predictors.sampled.interweaving import CentredWalk
from bed_envs.predictors.sampled.mixture import ProposalMixture, degrees_of_freedom
from bed_envs.predictors.sampled.reference import LazyReference
from bed_envs.predictors.sampled.tilting import ImportanceTilt, log_tilt
from bed_envs.support.seeding import integers, normal, sobol, stream, uniform

PCN_MIN_DIM = 10  # from this many coordinates on, pCN steps are tried first
MAX_MIXTURE_DIM = 50  # in more, no mixture can be fitted to the particles
MAX_PCN_STEPS = 30
MAX_PROPOSALS = 4  # independence proposals, for each particle
MIN_MOVED = 0.2  # if a smaller share of the particles has moved, that kind of move is given up
MOVED_SLACK = 0.05  # if independence proposals fall short of `wanted_moved` by more, the particles walk as well
N_COMPONENTS, EM_ITERATIONS = 6, 3
MAX_WALKS = 20
BURN_IN_RISE = 8.0  # a rise in the mean log target, in about its standard errors, that calls for another walk
TARGET_ACCEPTANCE = 0.3  # the walk's step size is adapted towards this rate


@dataclass(frozen=True)
class Moves:
    """The moves of one stage of tempering, for `count` particles. The first `n_known` results are not tempered."""

    model: Model
    tilt: ImportanceTilt
    reference: LazyReference
    n_known: int
    count: int
    steps: int
    key: tuple[int, ...]  # a seed, and what tells this stage from others
    device: torch.device

    def __call__(self, chains: Chains) -> Tensor:
        """Move the `chains` in place, and return the share `(G,)` of the particles that went far."""
        moved = self._move_all(chains)
        if self.model.prior.is_hierarchical:
            walk = CentredWalk(self.model.prior)
            for part in self._chunks(chains, torch.arange(len(chains), device=self.device)):
                rng = stream(self.key[0], "centred steps", *self.key[1:])
                chains.set(part, walk(chains.of(part), self._metropolis, rng))
        return moved

    def _move_all(self, chains: Chains) -> Tensor:
        """The moves of all coordinates, in place, and the share `(G,)` of the particles that went far.

        With many coordinates, or far out in the prior's tail, they take Crank-Nicolson steps. The other moves follow
        only where those get nowhere, as among several peaks, or leave a rare region's particles behind.
        """
        prior = self.model.prior
        uses_pcn = (chains.log_prior.mean(1) < prior.log_density_floor) | (prior.dim >= PCN_MIN_DIM)
        if not uses_pcn.any():
            return self._propose_and_walk(chains)
        for row in uses_pcn.nonzero():
            chains.set(row, self._pcn(chains.of(row)))
        moved = chains.moved.mean(1)
        is_rare = chains.log_tilt > 0
        are_left = (chains.moved * is_rare).sum(1) < is_rare.sum(1) / 2
        for part in self._chunks(chains, (are_left & (moved >= MIN_MOVED)).nonzero()[:, 0]):
            chains.set(part, self._walk(chains.of(part)))
        if len(rows := (moved < MIN_MOVED).nonzero()[:, 0]):
            subset = chains.of(rows)
            moved[rows] = self._propose_and_walk(subset)
            chains.set(rows, subset)
        return moved

    def _pcn(self, chains: Chains) -> Chains:
        """One episode's chains after pCN steps, which are fitted and taken again while the chains are burning in."""
        rng, steps = stream(self.key[0], "crank-nicolson", *self.key[1:]), min(self.steps, MAX_PCN_STEPS)
        for _ in range(MAX_WALKS):
            before = chains.mean_log_target()
            chains = CrankNicolson(self.model, self.tilt, self.reference.value, chains, self.n_known, steps, rng)()
            if not self._is_burning_in(chains, before):
                break
        return chains

    def _is_burning_in(self, chains: Chains, before: Tensor) -> Tensor:
        """Whether the mean log target `(G,)` has risen clearly since `before`, so the chains aren't yet stationary."""
        return chains.mean_log_target() - before > BURN_IN_RISE * math.sqrt(self.model.prior.dim / self.count)

    def _propose_and_walk(self, chains: Chains) -> Tensor:
        """Move the `chains` in place, and return the share `(G,)` that accepted an independence proposal.

        Such a proposal is a draw from a mixture fitted to the particles, so one or two do what many steps would.
        Where few are accepted the particles also walk, which suits any shape. They walk on while they are burning in.
        """
        before = chains.mean_log_target()
        self._independence_steps(chains, chains.is_unimodal.nonzero()[:, 0], 1, range(1))
        chains.is_unimodal.logical_and_(chains.moved.mean(1) >= chains.wanted_moved)
        self._independence_steps(chains, (~chains.is_unimodal).nonzero()[:, 0], N_COMPONENTS, range(1, MAX_PROPOSALS))
        moved = chains.moved.mean(1)
        has_rare_region = (chains.log_tilt > 0).any(1)  # which the proposals may all miss
        should_walk = (moved < chains.wanted_moved - MOVED_SLACK) | has_rare_region
        for number in range(MAX_WALKS):
            should_walk |= self._is_burning_in(chains, before)
            if not len(rows := should_walk.nonzero()[:, 0]):
                break
            before, should_walk = chains.mean_log_target(), torch.zeros_like(should_walk)
            reseeded = replace(self, key=(*self.key, number)) if number else self
            for part in self._chunks(chains, rows):
                chains.set(part, reseeded._walk(chains.of(part)))
        return moved

    def _independence_steps(self, chains: Chains, rows: Tensor, components: int, numbers: range) -> None:
        """Fit a mixture to the episodes `rows`, and try the proposals of these `numbers` until enough have moved."""
        if not len(rows) or self.model.prior.dim > MAX_MIXTURE_DIM:
            return
        mixtures = self._fit_mixture(chains.coordinates[rows], components)
        active = torch.arange(len(rows), device=self.device)
        for number in numbers:
            for part in self._chunks(chains, active):
                subset, mixture = chains.of(rows[part]), mixtures if len(part) == len(rows) else mixtures[part]
                if number == numbers[0]:
                    subset = subset.but(log_proposal=mixture.log_student(subset.coordinates))
                chains.set(rows[part], self._independence_step(subset, mixture, number))
            moved = chains.moved.mean(1)
            active = active[((moved > MIN_MOVED) & (moved < chains.wanted_moved))[rows[active]]]

    def _chunks(self, chains: Chains, rows: Tensor) -> tuple[Tensor, ...]:
        """`rows`, in even chunks whose work fits the processor's cache."""
        size = chunk_size(self.count * max(chains.y[0].numel(), self.model.prior.dim + 2), self.device)
        return rows.tensor_split(max(round(len(rows) / size), 1)) if len(rows) else ()

    def _fit_mixture(self, coordinates: Tensor, max_components: int) -> ProposalMixture:
        """A mixture of up to `max_components`. More coordinates need more points for each, and so get fewer."""
        prior = self.model.prior
        wanted = self.count if max_components == 1 else max(self.count // 4, 250, 4 * prior.dim**2)
        points = coordinates[..., :: max(self.count // wanted, 1)].contiguous()
        components = min(max(points.shape[2] // (8 + 2 * prior.dim**2), 1), max_components)
        parts = points.split(chunk_size(points[0].numel() * components, self.device))
        iterations = EM_ITERATIONS if components > 1 else 1
        min_sd = 1e-9 * prior.sd
        mixtures = [ProposalMixture.fitted(part, components, iterations, min_sd) for part in parts]
        return mixtures[0].map(Tensor.contiguous) if len(mixtures) == 1 else ProposalMixture.cat(mixtures)

    def _independence_step(self, chains: Chains, mixture: ProposalMixture, number: int) -> Chains:
        """One independence Metropolis-Hastings step, with the random numbers of proposal `number`."""
        levels, noise, threshold = (each[number] for each in self._independence_randomness)
        proposal = mixture.points_at(levels, noise)
        log_proposal = mixture.log_student(proposal)
        after, accepted = self._metropolis(chains, proposal, threshold + log_proposal - chains.log_proposal)
        return after.but(log_proposal=chains.log_proposal.lerp(log_proposal, accepted))

    def _walk(self, chains: Chains) -> Chains:
        """A random walk along the differences between other particles (differential evolution)."""
        others = chains.coordinates
        for pair, length, jump, threshold in zip(*self._walk_randomness, strict=True):
            first, second = (others.gather(2, partner.expand_as(others)) for partner in pair)
            step = torch.addcmul(jump, (first - second) * length, chains.walk_scale[:, None, None])
            chains, accepted = self._metropolis(chains, chains.coordinates + step, threshold)
            adaptation = (2 * (accepted.mean(1) - TARGET_ACCEPTANCE)).exp()
            chains = chains.but(walk_scale=(chains.walk_scale * adaptation).clamp(1e-4, 1.5))
        return chains

    def _metropolis(self, chains: Chains, proposal: Tensor, threshold: Tensor) -> tuple[Chains, Tensor]:
        """The chains after one move, and a 1 where the rise in log density passed the `threshold (G, S)`.

        They are chosen by `lerp`, which is exact at 0 and 1, and on a CPU several times faster than `where`.
        """
        model = self.model
        log_prior = model.prior.log_density(proposal.mT).nan_to_num(IMPOSSIBLE, IMPOSSIBLE, IMPOSSIBLE)
        is_sane = (
            (log_prior - chains.log_prior).abs_().lt_(NEGLIGIBLE_LOG_DENSITY)
        )  # the likelihood never sees absurd parameters
        proposal = chains.coordinates.lerp(proposal, is_sane[:, None])
        by_result = model.log_prob(model.outcomes(proposal.mT, chains.x), chains.y[:, :, None])
        log_joint = by_result[:, : self.n_known].sum(1).add_(log_prior).clamp_min_(IMPOSSIBLE)
        new_log_lik = by_result[:, self.n_known :].sum(1).clamp_min_(IMPOSSIBLE)
        rise = (log_joint - chains.log_joint).addcmul_(chains.power, new_log_lik - chains.new_log_lik)
        if is_tilted := len(self.tilt) > 0:
            log_tilts = log_tilt(chains.boosts, self.tilt.regions(proposal.mT))
            rise += log_tilts - chains.log_tilt
        accepted = rise.gt_(threshold).mul_(is_sane)
        after = chains.but(
            coordinates=chains.coordinates.lerp(proposal, accepted[:, None]),
            log_joint=chains.log_joint.lerp(log_joint, accepted),
            new_log_lik=chains.new_log_lik.lerp(new_log_lik, accepted),
            log_prior=chains.log_prior.lerp(log_prior, accepted),
            log_tilt=chains.log_tilt.lerp(log_tilts, accepted) if is_tilted else chains.log_tilt,
            moved=chains.moved.maximum(accepted),
        )
        return after, accepted

    @cached_property
    def _independence_randomness(self) -> list[Tensor]:
        """The proposals' component levels, Student noise and log thresholds, from shifted and shuffled Sobol points."""
        rng, dim = stream(self.key[0], "leaps", *self.key[1:]), self.model.prior.dim
        shuffles = [torch.randperm(self.count, generator=rng, device=rng.device) for _ in range(MAX_PROPOSALS)]
        order = torch.stack(shuffles)
        shifted = _sobol_points(self.count, dim + 1)[:, order].transpose(0, 1) + uniform(rng, MAX_PROPOSALS, dim + 1, 1)
        levels = shifted.frac().clamp(1e-7, 1 - 1e-7)
        spread = normal(rng, MAX_PROPOSALS, degrees_of_freedom(dim), self.count).square().mean(1, keepdim=True).rsqrt()
        noise = spread * math.sqrt(2) * (2 * levels[:, 1:] - 1).erfinv()
        thresholds = uniform(rng, MAX_PROPOSALS, self.count).log()
        return [part.contiguous().to(self.device) for part in (levels[:, 0], noise, thresholds)]

    @cached_property
    def _walk_randomness(self) -> list[Tensor]:
        """The walk's partners, step lengths, jumps and log thresholds. A step changes one block of coordinates or all.

        A tenth of the steps are a random walk at any scale up to the prior's, which can leave a subspace that the
        particles have fallen into.
        """
        rng = stream(self.key[0], "steps", *self.key[1:])
        prior, shape = self.model.prior, (self.steps, 1, self.count)
        blocks = torch.cat([prior.blocks, torch.ones_like(prior.blocks)])
        changed = blocks[integers(rng, len(blocks), self.steps, self.count)].mT.contiguous()
        is_jump = uniform(rng, *shape) < 0.1
        length = changed * ~is_jump * (0.7 * normal(rng, *shape)).exp()
        jump_scale = is_jump * 10 ** uniform(rng, *shape, low=-3, high=0)
        jump = changed * jump_scale * prior.sd[:, None] * normal(rng, self.steps, prior.dim, self.count)
        pairs = integers(rng, self.count, self.steps, 2, self.count)
        return [part.to(self.device) for part in (pairs, length, jump, uniform(rng, *shape)[:, 0].log())]


@lru_cache(8)
def _sobol_points(count: int, dim: int) -> Tensor:
    return sobol(count, dim).T.float().contiguous()
