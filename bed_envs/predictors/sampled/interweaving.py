"""Moves of a hierarchical prior's hyperparameters that leave the values below them where they are.

The particles' coordinates are non-centred, which suits results that say little of each group. Results that say much
pin each group's value, and leave a curved ridge along which the other moves crawl. In the centred form that ridge is
straight. Moving in both forms mixes in both cases (interweaving: Yu and Meng 2011). Shapes: G episodes, S particles,
P coordinates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bed_envs.core.mechanistic.conditional import ConditionalPart
from bed_envs.core.mechanistic.parts import NamedValues
from bed_envs.core.mechanistic.prior import Prior
from bed_envs.predictors.sampled.chains import Chains
from bed_envs.support.normal_scores import MAX_SCORE
from bed_envs.support.seeding import integers, normal, uniform

STEPS = 8
_STEP_SPREAD = 0.7  # the deviation of the log of a step's length
_LONGEST_STEP = 3.0  # in deviations of the prior, so that a user's function never sees absurd parents
Metropolis = Callable[[Chains, Tensor, Tensor], tuple[Chains, Tensor]]


@dataclass(frozen=True)
class CentredWalk:
    """A differential-evolution walk of the `prior`'s parents, in which each of their children keeps its value."""

    prior: Prior

    @cached_property
    def levels(self) -> list[Tensor]:
        """For each parameter that can be held while its parents move, the coordinates `(P,)` of those parents."""
        places: dict[str, slice] = {}
        masks: dict[tuple[str, ...], Tensor] = {}
        values: NamedValues = {}
        for part, place in self.prior.parts():
            values |= part.values_given(part.shaped(self.prior.median[None, place]), values)
            places |= {name: place for name in values if name not in places}
            if isinstance(part, ConditionalPart) and part.can_centre:
                mask = masks[tuple(sorted(part.parents))] = torch.zeros_like(self.prior.sd)
                for parent in part.parents:
                    mask[places[parent]] = 1.0
        return list(masks.values())

    def __call__(self, chains: Chains, metropolis: Metropolis, rng: torch.Generator) -> Chains:
        """The chains after `STEPS` moves of each level. They don't count as `moved`, since their values stay."""
        others, moved, count = chains.coordinates, chains.moved, chains.coordinates.shape[2]
        for mask in self.levels * STEPS:
            first, second = (others[..., integers(rng, count, count).to(others.device)] for _ in range(2))
            length = (_STEP_SPREAD * normal(rng, count)).exp() / mask.sum().sqrt()
            longest = (_LONGEST_STEP * self.prior.sd[:, None]).to(others.device)
            step = ((first - second) * (mask[:, None] * length).to(others.device)).clamp(-longest, longest)
            proposal, log_jacobian = self._holding_children(chains.coordinates.mT, step.mT, mask)
            threshold = uniform(rng, count).log().to(others.device) - log_jacobian
            chains, _ = metropolis(chains, proposal.mT, threshold)
        return chains.but(moved=moved)

    def _holding_children(self, points: Tensor, step: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """`points + step (G, S, P)`, with the scores at which the parameters outside `mask` keep their values.

        Also the log of that map's Jacobian determinant `(G, S)`, which is minus infinity where no such scores exist.
        """
        old = points.flatten(0, 1)
        new = old + step.flatten(0, 1)
        before: NamedValues = {}
        after: NamedValues = {}
        log_jacobian = old.new_zeros(len(old))
        for part, place in self.prior.parts(old.device):
            scores = part.shaped(old[:, place])
            if isinstance(part, ConditionalPart) and part.can_centre and not mask[place].any():
                held, change = part.rescored(scores, before, after)
                is_sound = change.isfinite() & (held.reshape(len(old), -1).abs() < MAX_SCORE).all(1)
                new[:, place] = held.reshape(len(old), -1).where(is_sound[:, None], old[:, place])
                log_jacobian += change.where(is_sound, -math.inf)
            if place.stop < self.prior.dim:  # the last part is nobody's parent
                before |= part.values_given(scores, before)
                after |= part.values_given(part.shaped(new[:, place]), after)
        return new.view(points.shape), log_jacobian.view(points.shape[:2])
