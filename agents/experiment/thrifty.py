"""Models that keep their last fit: with thousands of results, each fit takes seconds."""

from functools import cached_property

from torch import Tensor

from bed_envs.core.state import State
from bed_envs.predictors.gp.model import GP, spread
from bed_envs.predictors.gp.posterior import Posterior
from bed_envs.predictors.table import TableGP, TablePosterior
from bed_envs.support.memory import LastCall


def _history(state: State) -> tuple[Tensor, ...]:
    return state.history_x, state.history_y, state.history_mask


class ThriftyTableGP(TableGP):
    """The model of an `Experiment`, whose fit a pick, its prediction and the decision all ask for."""

    def fit(self, state: State) -> TablePosterior:
        """The posterior given the state's history."""
        return self._last_fit(state)

    @cached_property
    def _last_fit(self) -> LastCall[TablePosterior]:
        return LastCall(super().fit, key=lambda state: (*_history(state), state.candidates))


class ThriftyGP(GP):
    """The same for the default GP."""

    def fit(self, state: State) -> Posterior:
        """The posterior given the state's history."""
        return self._last_fit(state)

    @cached_property
    def _last_fit(self) -> LastCall[Posterior]:
        return LastCall(super().fit, key=lambda state: (*_history(state), spread(state, self.n_arms)))
