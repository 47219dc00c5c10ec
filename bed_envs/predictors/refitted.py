"""Looking ahead with any predictor: add an imagined result to the state, and ask the predictor again."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from bed_envs.core.futures import Futures, Menu, at
from bed_envs.core.protocols import Imagines, Predictor, Results
from bed_envs.core.state import State, take
from bed_envs.core.utility import Utility

_STATES, _CELLS = 2048, 1 << 23  # in one call of the predictor: imagined states, and the numbers in their pools


@dataclass(frozen=True)
class Refitted(Futures):
    """The real `state (B,)`, and each path's imagined `picks (B, W, T)` with their `outcomes (B, W, T, ...)`."""

    utility: Utility
    predictor: Predictor
    state: State
    repeats: bool
    picks: Tensor
    outcomes: Tensor

    per_path = ("picks", "outcomes")

    @classmethod
    def of(cls, utility: Utility, predictor: Predictor, state: State, menu: Menu, repeats: bool) -> Self:
        """The state as it is. With `repeats`, a row stays available once it has been run."""
        return cls(menu, utility, predictor, state, repeats, menu.rows[:, None, :0], state.history_y[:, None, :0])

    @property
    def work(self) -> float:
        """A call of the predictor is taken to be as dear as 1,500 numbers, and the pool is copied for it."""
        results = 2 if isinstance(self.predictor, Imagines) else 15
        return results * (1500 + self.state.candidates[0].numel())

    def value(self) -> Tensor:
        """The utility's own."""
        return self._assessed[0]

    def results(self, picks: Tensor) -> Results:
        """The predictor's own list, or else an even grid over its Gaussian belief."""
        return Results(*(at(part, picks) for part in self._listed))

    def moments(self) -> tuple[Tensor, Tensor]:
        """The predictor's own."""
        belief = self.predictor(self.state, self.menu.designs)
        return belief.mean, (belief.var + belief.noise).sqrt()

    def told(self, picks: Tensor, outcomes: Tensor) -> Self:
        """Note the result."""
        outcomes = torch.cat([self.outcomes, outcomes[:, :, None].to(self.outcomes)], 2)
        return replace(self, picks=torch.cat([self.picks, picks[..., None]], 2), outcomes=outcomes)

    def gains(self) -> Tensor:
        """From the predictor's answer after every result of every design."""
        return self._one_step[0]

    def promise(self) -> Tensor:
        """The expected squared move of the belief's means, or the gain if the decision needs no belief."""
        return self._one_step[1] if self.utility.needs_belief else super().promise()

    @cached_property
    def _one_step(self) -> tuple[Tensor, Tensor]:
        (value, mean), (outcomes, chances) = self._assessed, self._listed
        size, paths, designs, results = chances.shape
        gains, moves = [], []
        for places in torch.arange(designs, device=value.device).split(max(4 * _STATES // chances[:, :, 0].numel(), 1)):
            shape = paths, len(places), results
            parents = torch.arange(paths, device=value.device)[:, None, None].expand(size, *shape).flatten(1)
            picks = places[:, None].expand(size, *shape).flatten(1)
            after = self.paths(parents).told(picks, outcomes[:, :, places].flatten(1, 3))
            new_value, new_mean = (part.unflatten(1, shape) for part in after._assessed)
            gains.append((chances[:, :, places] * (new_value - value[..., None, None])).sum(3))
            moves.append((chances[:, :, places] * (new_mean - mean[:, :, None, None]).square().sum(4)).sum(3))
        return torch.cat(gains, 2), torch.cat(moves, 2).double()

    @cached_property
    def _assessed(self) -> tuple[Tensor, Tensor]:
        """The expected utility `(B, W)`, and the belief's means `(B, W, M)` at up to about 64 of its targets."""
        values, means = [], []
        for part in self._parts():
            state = self._state(part)
            belief = self.utility.believe(state, self.predictor)
            values.append(self.utility.decide(state, belief)[1].double())
            means.append(belief.mean[:, :: max(belief.mean.shape[1] // 64, 1)].clone())
        return torch.cat(values).view(self.picks.shape[:2]), torch.cat(means).unflatten(0, self.picks.shape[:2])

    @cached_property
    def _listed(self) -> Results:
        """What every design may give, `(B, W, P, Z)`."""
        paths = self.picks.shape[1]
        parts = [self._imagine(self._state(part), self.menu.designs[part // paths]) for part in self._parts()]
        return Results(*(torch.cat(field).unflatten(0, (-1, paths)) for field in zip(*parts, strict=True)))

    def _imagine(self, state: State, designs: Tensor) -> Results:
        if isinstance(self.predictor, Imagines):
            return self.predictor.imagine(state, designs)
        belief, z = self.predictor(state, designs), torch.linspace(-3.5, 3.5, 15, device=designs.device)
        outcomes = belief.mean[..., None] + (belief.var + belief.noise).sqrt()[..., None] * z
        return Results(outcomes, (-0.5 * z.square()).softmax(0).expand_as(outcomes))

    def _parts(self) -> tuple[Tensor, ...]:
        step = min(max(_CELLS // max(self.state.candidates[0].numel(), 1), 1), _STATES)
        return torch.arange(self.picks.shape[:2].numel(), device=self.picks.device).split(step)

    def _state(self, part: Tensor) -> State:
        """The imagined states of the paths `part`, which count through all the problems."""
        problem = part // self.picks.shape[1]
        state, picks = self.state[problem], self.picks.flatten(0, 1)[part]
        rows = self.menu.rows[problem].gather(1, picks)
        told = state.with_results(take(self.menu.designs[problem], picks), self.outcomes.flatten(0, 1)[part], rows=rows)
        if self.repeats or not state.candidates.shape[1]:
            return told
        return told.but(action_mask=state.action_mask.scatter(1, rows, False))
