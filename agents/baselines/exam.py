"""The rules by which adaptive tests pass or fail an examinee."""

import math
from functools import partial
from typing import Any

from torch import Tensor

from bed_agents.baselines.tuned import UntilBar, tune
from bed_agents.core.agent import best_row
from bed_agents.core.needs import PRICE, Need
from bed_envs.core.state import State
from bed_envs.predictors.ability import Ability, fisher_information, log_likelihood
from bed_envs.support.errors import check_choice, check_number

_EXAM = Need("an item bank, as Exam-v0 has", lambda task: isinstance(task.predictor, Ability))
_PLACES, _MARGINS = ["cut", "estimate"], [0.25, 0.5, 1.0, 2.0]


class Confident(UntilBar):
    """`threshold`: ask the item with the most Fisher information, until pass or fail has the chance `confidence`.

    The information is taken `at` the "cut" or at the ability's "estimate". What is not given is tuned.
    """

    needs = (_EXAM, PRICE)

    def __init__(self, task: Any, confidence: float | None = None, at: str | None = None) -> None:
        check_choice("at", at, [None, *_PLACES])
        if confidence is None:
            tried = {each: tune(task, partial(_doubt, task.predictor, each)) for each in ([at] if at else _PLACES)}
            at = max(tried, key=tried.__getitem__)
            confidence = min(1 - tried[at].bar, 1)
        self.at, self.confidence = at or "cut", check_number("confidence", confidence, 0, 1)
        self.advice, self.bar = partial(_doubt, task.predictor, self.at), 1 - self.confidence


class SPRT(UntilBar):
    """`sprt`: Wald's sequential test of the abilities cut - `margin` and cut + `margin`, at two equal `error` rates.

    It asks the item with the most Fisher information at the cut. What is not given is tuned.
    """

    needs = (_EXAM, PRICE)

    def __init__(self, task: Any, error: float | None = None, margin: float | None = None) -> None:
        margins = _MARGINS if margin is None else [check_number("margin", margin, 1e-3, 4)]
        if error is None:
            tried = {each: tune(task, partial(_undecided, task.predictor, each)) for each in margins}
            margin = max(tried, key=tried.__getitem__)
            self.bar = tried[margin].bar
        else:
            self.bar = math.log(check_number("error", error, 1e-12, 0.5) / (1 - error))
        self.margin, self.error = margin or 0.5, 1 / (1 + math.exp(-self.bar))
        self.advice = partial(_undecided, task.predictor, self.margin)


def _doubt(model: Ability, at: str, state: State) -> tuple[Tensor, Tensor]:
    """The most informative items `(B,)`, and the chance `(B,)` that the decision as it stands is wrong."""
    weights, grid = model.weights(state), model.grid(state.history_y.device)
    ability = weights @ grid[:1].T if at == "estimate" else grid.new_full((1, 1), model.cut)
    return best_row(fisher_information(state.candidates, ability)[..., 0], state), (weights @ grid[2:].T).amin(1)


def _undecided(model: Ability, margin: float, state: State) -> tuple[Tensor, Tensor]:
    """The most informative items at the cut `(B,)`, and minus the size of the log likelihood ratio `(B,)`."""
    abilities = model.cut + state.history_y.new_tensor([[-margin, 0, margin]])
    below, _, above = log_likelihood(state, abilities).T
    return best_row(fisher_information(state.candidates, abilities[:, 1:2])[..., 0], state), -(above - below).abs()
