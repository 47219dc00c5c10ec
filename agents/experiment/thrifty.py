"""The GP of an `Experiment`, which keeps its work: with thousands of results, each fit and prediction takes seconds."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bed_envs.core.state import Belief, State
from bed_envs.predictors.gp.model import GP, spread
from bed_envs.predictors.gp.posterior import Posterior
from bed_envs.support.memory import LastCall


@dataclass(frozen=True)
class _Fit(Posterior):
    """A posterior that predicts its pool once."""

    pool: Tensor

    @cached_property
    def _on_pool(self) -> Belief:
        return super().marginals(self.pool)

    def marginals(self, designs: Tensor) -> Belief:
        if torch.equal(designs.double(), self.pool):
            return self._on_pool.map(lambda part: part.to(designs.dtype))
        return super().marginals(designs)


class ThriftyGP(GP):
    """The default GP with its last fit, which a pick, its expected gain and the decision all ask for."""

    def fit(self, state: State) -> Posterior:
        """The posterior given the state's history."""
        return self._last_fit(state)

    @cached_property
    def _last_fit(self) -> LastCall[Posterior]:
        return LastCall(self._fit, key=self._source)

    def _fit(self, state: State) -> Posterior:
        return _Fit(**vars(super().fit(state)), pool=state.candidates.double())

    def _source(self, state: State) -> tuple[Tensor, ...]:
        return state.history_x, state.history_y, state.history_mask, spread(state, self.n_arms)
