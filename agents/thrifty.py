"""The GP of an `Experiment`, which keeps its work: with thousands of results, each fit and prediction takes seconds."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from bed_envs.predictors.gp import GP, spread
from bed_envs.predictors.posterior import Posterior
from bed_envs.state import Belief, State


@dataclass(frozen=True)
class _Fit(Posterior):
    """A posterior that predicts its pool once."""

    pool: Tensor
    source: tuple[Tensor, ...]  # all else that the fit depends on

    @cached_property
    def _on_pool(self) -> Belief:
        return super().marginals(self.pool)

    def marginals(self, designs: Tensor) -> Belief:
        if torch.equal(designs.double(), self.pool):
            return self._on_pool.map(lambda part: part.to(designs.dtype))
        return super().marginals(designs)


@dataclass(frozen=True, kw_only=True)
class ThriftyGP(GP):
    """The default GP with its last fit, which a pick, its expected gain and the decision all ask for."""

    _last: list[_Fit] = field(default_factory=list, init=False, compare=False, repr=False)

    def fit(self, state: State) -> Posterior:
        """The posterior given the state's history."""
        source = state.history_x, state.history_y, state.history_mask, spread(state, self.n_arms)
        if not (self._last and all(map(torch.equal, source, self._last[0].source))):
            self._last[:] = [_Fit(**vars(self.plain().fit(state)), pool=state.candidates.double(), source=source)]
        return self._last[0]

    def plain(self) -> GP:
        """The same GP without its memory."""
        return GP(**{name: value for name, value in vars(self).items() if name != "_last"})
