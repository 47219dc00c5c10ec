"""What a run is expected to add to the decision's utility: `table-ei`, with limits."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bed_agents.acquisition.improvement import incumbent, log_expected_improvement, log_table_improvement
from bed_agents.experiment.beliefs.knowledge import Knowledge
from bed_envs.core.state import State
from bed_envs.predictors.table import TablePosterior


@dataclass(frozen=True)
class Merit:
    """Expected improvement on the k-th best run within the limits, times the chance of meeting them."""

    knowledge: Knowledge
    score: TablePosterior
    limits: list[TablePosterior]
    within: State  # the results that meet the limits

    @classmethod
    def of(cls, knowledge: Knowledge) -> Self:
        """The rule given the real results alone."""
        fit = knowledge.score
        likely = torch.tensor(knowledge.chances[knowledge.pool.design_of[fit.rows]] >= 0.5)
        within = replace(fit.state, history_mask=likely[None])
        return cls(knowledge, fit.posterior, [each.posterior for each in knowledge.limits], within)

    @cached_property
    def to_beat(self) -> Tensor:
        """`(1, 1)`, tempered. While fewer than k runs meet the limits, any run that does will be an improvement."""
        top = self.knowledge.setup.top
        if self.limits and self.within.history_mask.sum() < top:
            return self.score.warp(torch.tensor([[self.knowledge.floor]]))
        return incumbent(self.score, self.within, top)

    def scores(self, designs: Tensor) -> np.ndarray:
        """What the rule ranks `designs (P, D)` by: logarithms, `(P,)`."""
        return log_table_improvement(self.score, designs[None], self.to_beat)[0].numpy() + self.log_chances(designs)

    def expected_gains(self, designs: Tensor) -> np.ndarray:
        """The expected improvement `(P,)` itself, without the rule's margin, in the user's units."""
        belief = self.score.marginals(designs[None].double())
        logs = log_expected_improvement(belief.mean - self.to_beat, (belief.var + belief.noise).sqrt())[0].numpy()
        return abs(self.knowledge.score.units.scale) * np.exp(logs + self.log_chances(designs))

    def log_chances(self, designs: Tensor) -> np.ndarray:
        """The log probability `(P,)` that a new run meets all the limits."""
        pairs = zip(self.knowledge.limits, self.limits, strict=True)
        logs = [fit.log_chance(posterior.marginals(designs[None].double())) for fit, posterior in pairs]
        return np.sum([np.zeros(len(designs)), *logs], 0)

    def believing(self, designs: Tensor) -> Self:
        """The rule if `designs (P, D)` returned their predictions, which steers the next pick elsewhere."""
        predicted = self.score.warp.inverse(self.score.marginals(designs[None].double()).mean).float()
        likely = torch.tensor(self.log_chances(designs) >= np.log(0.5))
        within = self.within.with_results(designs[None], predicted, likely[None])
        limits = [each.believing(designs[None]) for each in self.limits]
        return replace(self, score=self.score.believing(designs[None]), limits=limits, within=within)
