"""Reading a state with one outcome under any predictor. An `Experiment` chooses treatments by it."""

from dataclasses import dataclass

import numpy as np
import torch

from bed_agents.acquisition.lookahead import Lookahead, shortlist
from bed_agents.experiment.answers import Choice, Decision, Suggestion, Units
from bed_agents.experiment.study import Study
from bed_envs.core.protocols import Predictor, Ranks
from bed_envs.core.state import Belief, State
from bed_envs.core.utility import EXCLUDED
from bed_envs.data.encoding import Encoding
from bed_envs.data.tables import Table
from bed_envs.utilities.best_arm import probability_best


@dataclass(frozen=True)
class Reader:
    """Turns a study's states back into statements about the table."""

    study: Study
    encoding: Encoding
    table: Table
    outcome: str
    y: np.ndarray
    units: Units

    @torch.no_grad()
    def suggestion(self, state: State, row: int) -> Suggestion:
        """What the GP expects of running `row`."""
        posterior, design = self.study.predictor.fit(state), torch.tensor([[self.study.design_of[row]]])
        belief = posterior.marginals(state.candidates[:, design[0]])
        others = shortlist(self.study.utility, posterior, state)  # a result moves these rows' predictions too
        rows = torch.cat([design, others[others != design][None]], 1)
        gain = max(float(Lookahead(self.study.utility, posterior, state, rows).gains()[0, 0]), 0.0)
        gain *= float(abs(self.units.scale)) if self.study.layout.ranks else 1
        estimate = self.units.estimate(belief.mean, belief.var + belief.noise)
        return Suggestion(row, self._inputs(row), gain if self.units.scale else None, *estimate)

    @torch.no_grad()
    def decision(self, state: State, predictor: Predictor) -> Decision:
        """The top rows or the treatments, under `predictor`."""
        utility = self.study.utility
        belief = utility.believe(state, predictor)
        if isinstance(utility, Ranks):
            return Decision(self._top_rows(state, utility.settle(state, belief)))
        return Decision(self._treatments(state, belief))

    def _treatments(self, state: State, belief: Belief) -> list[Choice]:
        assert self.encoding.treatment is not None
        names, chance = self.encoding.treatment.levels, probability_best(belief.mean, belief.var)[0]
        counts = state.history_x[0, :, -len(names) :].sum(0)
        return [
            Choice(
                *self.units.estimate(belief.mean[0, arm], belief.var[0, arm]),
                results=int(counts[arm]),
                treatment=names[arm],
                probability_best=float(chance[arm]),
            )
            for arm in chance.argsort(descending=True, stable=True)
        ]

    def _top_rows(self, state: State, belief: Belief) -> list[Choice]:
        study, measured, choices = self.study, ~np.isnan(self.y), []
        counts = np.bincount(study.design_of[measured], minlength=study.layout.n_candidates)
        order = np.lexsort((-counts, -belief.mean[0].numpy()))[: study.layout.k]  # a tie goes to the measured design
        for design, noise in zip(order, study.predictor(state, state.candidates[:, order]).noise[0], strict=True):
            count = int(counts[design])
            if belief.mean[0, design] > EXCLUDED / 2:  # a failed design is never recommended
                rows = np.flatnonzero((study.design_of == design) & (measured if count else True))
                var = noise / count if count else (belief.var + belief.noise)[0, design]
                mean, sd = self.units.estimate(belief.mean[0, design], var)
                mean = float(self.y[rows].mean()) if count else mean
                choices.append(Choice(mean, sd, int(rows[0]), self._inputs(rows[0]), count))
        return choices

    def _inputs(self, row: int) -> dict[str, str]:
        return {name: value for name, value in self.table.record(row).items() if name != self.outcome}
