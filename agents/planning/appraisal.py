"""What going on is worth: pick the best of some plans, and then value it on draws that had no part in that."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

import torch
from torch import Tensor

from bed_agents.planning.foresight import Offers
from bed_agents.planning.plans import Plan, Played, Score
from bed_envs.core.layout import Layout
from bed_envs.core.state import Batch

CLEAR = 3.0  # standard errors, beyond which an estimate is not noise
_VERY_CLEAR = 5.0  # the same, while a part of the error can't yet be seen
_TRIALS = (1, 2)  # the rounds on which plans are compared
_LEAST_ROUNDS = 4  # that value the best plan, unless only the sign of its worth is wanted
_CLOSE = 0.5  # of one run's charge: the standard error at which a wrong call costs too little for more rounds
_PRECISION = 0.02  # of the gain: the standard error at which no more rounds are needed


class Wanted(Enum):
    """How much must be known of a plan's worth."""

    NOTHING = auto()  # the agent can't stop, so it needs only a design
    SIGN = auto()
    VALUE = auto()


@dataclass(frozen=True)
class Appraisal(Batch):
    """The next design, and what going on with it is expected to earn over deciding now, less the price and the harm."""

    design: Tensor  # rows (B,) or points (B, D)
    worth: Tensor  # (B,), and minus infinity where no design can be run
    error: Tensor  # (B,), the Monte Carlo standard error of the worth, which is 0 if it is exact

    @classmethod
    def of(cls, layout: Layout, first: Offers, worth: Tensor, error: Tensor | None = None) -> Self:
        """For a plan whose `first` design is given."""
        design = first.designs if layout.continuous else first.rows
        error = torch.zeros_like(worth) if error is None else error
        return cls(design[:, 0], worth.where(first.open[:, 0], -torch.inf), error)

    def where(self, keeps: Tensor, other: Self) -> Self:
        """This one for the problems that it `keeps (B,)`, and the `other` for the rest."""
        rows = (~keeps).nonzero()[:, 0]
        return self.put(rows, other[rows])


def appraised(layout: Layout, short: Plan, longer: Iterable[Played], wanted: Wanted) -> Appraisal:
    """The better of a `short` plan, which can be valued with little noise, and the best of some `longer` ones.

    Those are made one by one, and for the sign alone only until one clearly pays. Each problem's answer is the same
    in any batch.
    """
    found = valued(layout, short, wanted)
    settled = (found.worth > CLEAR * found.error) & (wanted is Wanted.SIGN)
    if settled.all():
        return found
    trials: list[tuple[Played, Score]] = []
    for plan in longer:
        trial = _trial(plan)
        trials.append((plan, trial))
        if wanted is Wanted.SIGN:
            pays = ~settled & _clearly_pays(plan, trial)
            found, settled = Appraisal.of(layout, plan.first, trial.net, trial.error).where(pays, found), settled | pays
            if settled.all():
                return found
    return _with_the_best_of(trials, layout, found, ~settled, wanted) if trials else found


def _with_the_best_of(
    trials: list[tuple[Played, Score]], layout: Layout, found: Appraisal, due: Tensor, wanted: Wanted
) -> Appraisal:
    """Where it is `due (B,)`, value the plan that won the `trials`, and take it if it beats what was `found`."""
    best = torch.stack([_merit(trial) for _, trial in trials]).nan_to_num(-torch.inf).argmax(0)
    for place, (plan, trial) in enumerate(trials):
        may_pay = (trial.net > -CLEAR * trial.error) | (wanted is Wanted.VALUE)
        if (won := due & (best == place) & may_pay).any():
            longer = valued(layout, plan, wanted, ~won, _clearly_pays(plan, trial))
            may_be_better = won & (longer.worth + CLEAR * longer.error > found.worth)  # so its doubt carries over
            found = found.but(error=found.error.maximum(longer.error.where(may_be_better, 0.0)))
            found = longer.where(won & (longer.worth > found.worth), found)
    return found


def _trial(plan: Played) -> Score:
    """A score by which to compare plans. Where the plan's posterior is the true one, its own worlds will do."""
    return plan.hoped if plan.judges is None else Score.pooled([plan.score(number) for number in _TRIALS])


def _clearly_pays(plan: Played, trial: Score) -> Tensor:
    return trial.net > _clear(plan, len(_TRIALS)) * trial.error


def _merit(trial: Score) -> Tensor:
    """Among plans that seem to pay, a noisy one must lead by two standard errors. The others rank last."""
    return (trial.net - 2 * trial.error).maximum(1e-3 * trial.net).where(trial.net > 0, trial.net)


def valued(
    layout: Layout, plan: Plan, wanted: Wanted, skipped: Tensor | bool = False, is_real: Tensor | bool = False
) -> Appraisal:
    """Score the plan on fresh rounds, until as much is known as is `wanted`, or all its rounds are used.

    Unless it is known that the gain `is_real`, one that can't be told from noise counts as none. Otherwise a worthless
    study would go on half of the time.
    """
    scores = [plan.score(_TRIALS[-1] + 1)]
    score = scores[0]
    known = _is_known(plan, score, wanted, 1) | skipped
    while len(scores) < plan.rounds and not known.all():
        scores.append(plan.score(_TRIALS[-1] + 1 + len(scores)))
        rows = (~known).nonzero()[:, 0]
        score = score.put(rows, Score.pooled(scores)[rows])
        known = known | _is_known(plan, score, wanted, len(scores))
    is_real = (score.gain > CLEAR * score.error) | is_real
    worth = score.net.where(is_real, score.net - score.gain)
    return Appraisal.of(layout, plan.first, worth, score.error)


def _clear(plan: Plan, rounds: int) -> float:
    """A judge's draws have an error that all its worlds share, which shows only in the spread of several rounds."""
    is_hidden = isinstance(plan, Played) and plan.judges is not None and rounds < _LEAST_ROUNDS
    return _VERY_CLEAR if is_hidden else CLEAR


def _is_known(plan: Plan, score: Score, wanted: Wanted, rounds: int) -> Tensor:
    """A close call ends on the same round whatever is wanted, so that the advice agrees with the worth."""
    has_sign = score.net.abs() >= _clear(plan, rounds) * score.error
    is_close = ~has_sign & (score.error <= _CLOSE * plan.first.charges[:, 0])
    if wanted is Wanted.VALUE:
        has_sign = has_sign & (score.error <= _PRECISION * score.gain.abs()) & (rounds >= _LEAST_ROUNDS)
    return has_sign | is_close
