"""The models' views in the user's units: of the runs to come, of any row, of the factors, and of themselves."""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bed_agents.experiment.answers import Estimate, Suggestion
from bed_agents.experiment.beliefs.knowledge import Knowledge
from bed_agents.experiment.choosing.assays import AssayStudy
from bed_agents.experiment.choosing.merit import Merit
from bed_agents.experiment.choosing.planning import Pick
from bed_agents.experiment.decision.deciding import reader_of
from bed_agents.experiment.records.ledger import Ledger
from bed_envs.predictors.table import gross_outliers
from bed_envs.support.errors import BedError

_Z_90 = 1.645


def suggestions(knowledge: Knowledge, picks: list[Pick], rows: list[int], ledger: Ledger) -> list[Suggestion]:
    """The `picks`, which are these `rows` of `ledger` now, with what the real results predict of them."""
    setup, fit = knowledge.setup, knowledge.score
    found = [
        Suggestion(
            row,
            ledger.conditions(row),
            None,
            None,
            None,
            cost=pick.cost if setup.costed else None,
            assay=pick.assay,
            label=ledger.label(row),
        )
        for pick, row in zip(picks, rows, strict=True)
    ]
    if not picks or not knowledge.informed:
        return found
    if setup.cheap:
        return _assayed(knowledge, found)
    designs = torch.stack([_design(knowledge, pick) for pick in picks])
    merit, outcomes = Merit.of(knowledge), knowledge.predictions(designs) if len(knowledge.fits) > 1 else {}
    chances = np.exp(merit.log_chances(designs)).tolist() if knowledge.limits else [None] * len(picks)
    if setup.target is None:
        gains = merit.expected_gains(designs).tolist()
    else:
        gains = [reader_of(knowledge).suggestion(fit.state, row).expected_gain for row in rows]
    for place, estimate in enumerate(fit.estimates(fit.forecast(designs))):
        own = {name: estimates[place] for name, estimates in outcomes.items()}
        more = {"expected_gain": gains[place], "outcomes": own, "probability_feasible": chances[place]}
        found[place] = replace(found[place], **asdict(estimate), **more)
    return found


def predictions(knowledge: Knowledge, designs: Tensor) -> pd.DataFrame:
    """See `Experiment.predict`."""
    _check_informed(knowledge)
    fit = knowledge.score
    frame = pd.DataFrame(map(vars, fit.estimates(fit.forecast(designs))))
    for name, estimates in knowledge.predictions(designs).items() if len(knowledge.fits) > 1 else []:
        frame = frame.join(pd.DataFrame(map(vars, estimates)).add_prefix(f"{name} "))
    if knowledge.limits:
        frame["probability_feasible"] = np.exp(Merit.of(knowledge).log_chances(designs))
    return frame


def importance(knowledge: Knowledge) -> pd.Series:
    """See `Experiment.importance`."""
    _check_informed(knowledge)
    names = [knowledge.ledger.table.find(column.name) for column in knowledge.setup.encoding.inputs]
    shares = knowledge.score.posterior.weights()[0, : len(names)].numpy()
    return pd.Series(shares, names, name="share").sort_values(ascending=False, kind="stable")


def cross_validation(knowledge: Knowledge) -> pd.DataFrame:
    """See `Experiment.cross_validate`."""
    _check_informed(knowledge)
    fit = knowledge.score
    frame = pd.DataFrame(map(vars, fit.estimates(fit.posterior.left_out(fit.bounds))), index=fit.rows)
    return frame.assign(measured=fit.y[fit.rows]).rename_axis("row")


def remarks(knowledge: Knowledge) -> list[str]:
    """What the user should know about the results as they stand."""
    notes, ledger = [], knowledge.ledger
    for name, fit in knowledge.fits.items():
        outliers = fit.rows[gross_outliers(fit.state)[0].numpy()] if fit.varies else []
        notes += [
            f"The {name} of row {row}, {fit.y[row]:g}, is an outlier, far from all other results. "
            "If it is a slip, correct it; if the run failed, mark it as failed."
            for row in outliers[:5]
        ]
        if name != knowledge.goal.outcome and not len(fit.rows) and len(knowledge.score.rows):
            notes.append(f"No row has a result for {name} yet, so nothing is known about it.")
    if not knowledge.pool.allowed.any() and len(ledger):
        notes.append(f"No row meets the limits: {'; '.join(map(str, knowledge.goal.screens))}. Loosen them.")
    elif (
        any(len(fit.rows) for fit in knowledge.limits)
        and (best := knowledge.chances[~knowledge.failed].max(initial=0)) < 0.5
    ):
        limits = "; ".join(map(str, knowledge.goal.limits))
        notes.append(f"No row is likely to meet the limits ({limits}): the best chance is {best:.0%}.")
    if not knowledge.informed:
        return notes
    fit = knowledge.score
    if fit.noisy and knowledge.setup.target is None:
        notes.append("The results are noisy, so the decision rests on the model's estimates and not on single results.")
    y, predicted = fit.y[fit.rows], fit.in_own_units(fit.on_pool.mean[0].numpy())
    if y.min() >= 0 and 80 <= y.max() <= 100 < predicted.max():
        notes.append(f"Some predictions are above 100. If {fit.name} is a percentage, put % in its column's name.")
    return notes


def _check_informed(knowledge: Knowledge) -> None:
    if not knowledge.informed:
        raise BedError(f"There is no model until two results of {knowledge.goal.outcome!r} differ. Run more rows.")


def _design(knowledge: Knowledge, pick: Pick) -> Tensor:
    space = knowledge.setup.space
    if space and pick.point is not None:
        return torch.tensor(space.encode(pick.point[None])[0])
    return knowledge.pool.study.x[pick.row]


def _assayed(knowledge: Knowledge, found: list[Suggestion]) -> list[Suggestion]:
    """Each run's prediction under its own assay. A cheap result changes no decision by itself, so none has a gain."""
    study = AssayStudy(knowledge, None)
    beliefs = dict(zip(study.names, zip(study.fits, study.belief()[:2], strict=True), strict=True))
    for place, each in enumerate(found):
        (fit, belief), design = beliefs[str(each.assay)], knowledge.pool.design_of[each.row]
        mean, sd = fit.units.estimate(belief.mean[0, design], belief.var[0, design])
        if mean is not None and sd is not None:
            found[place] = replace(each, **asdict(Estimate(mean, sd, mean - _Z_90 * sd, mean + _Z_90 * sd)))
    return found
