"""The decision as it stands, in the user's rows and units."""

from dataclasses import replace

import numpy as np

from bed_agents.experiment.answers import Choice
from bed_agents.experiment.beliefs.knowledge import Knowledge
from bed_envs.utilities.best_arm import BestArm


def choices(knowledge: Knowledge) -> list[Choice]:
    """The top rows or all the treatments, best first; none before the first result."""
    if not len(knowledge.score.rows):
        return []
    if isinstance(knowledge.pool.utility, BestArm):
        return _treatments(knowledge, knowledge.pool.utility)
    fit, pool, ledger, designs = knowledge.score, knowledge.pool, knowledge.ledger, knowledge.decided
    if not len(designs):
        return []
    scores = fit.settled(designs) if knowledge.informed else None
    outcomes, found = {name: each.settled(designs) for name, each in knowledge.parts.items()}, []
    chances = knowledge.stated_chances(designs)
    for place, design in enumerate(designs):
        rows = np.flatnonzero((pool.design_of == design) & pool.rows.allowed)
        row, offset = int(min(rows, key=lambda each: np.isnan(fit.y[each]))), float(pool.runs.offsets[design])
        measured = float(fit.means[design]) + offset if fit.counts[design] else None
        choice = Choice(
            mean=scores[place].mean + offset if scores else measured,
            sd=scores[place].sd if scores else None,
            row=ledger.handle(row),
            values=ledger.conditions(row),
            results=int(fit.counts[design]),
            measured=measured,
            outcomes={name: estimates[place] for name, estimates in outcomes.items()},
            probability_feasible=float(chances[place]) if knowledge.limits else None,
            label=ledger.label(row),
        )
        found.append(_with_lacking_terms(knowledge, design, choice))
    return found


def _with_lacking_terms(knowledge: Knowledge, design: int, choice: Choice) -> Choice:
    """A measured design's choice, with the deviations of the weighed outcomes that were not measured."""
    lacking = [name for name in knowledge.goal.weights if not knowledge.fits[name].counts[design]]
    if not (lacking and choice.results) or choice.sd is None:
        return choice
    parts = [knowledge.goal.weights[name] * choice.outcomes[name].sd for name in lacking if name in choice.outcomes]
    return replace(choice, sd=float(np.linalg.norm([choice.sd, *parts])), measured=None)


def _treatments(knowledge: Knowledge, utility: BestArm) -> list[Choice]:
    fit, treatment = knowledge.score, knowledge.setup.encoding.treatment
    assert treatment is not None
    belief = knowledge.treatments
    chances, counts = belief.chances(), fit.state.history_x[0, :, -utility.n_arms :].sum(0)
    return [
        Choice(
            *fit.units.estimate(belief.mean[arm], belief.var[arm]),
            results=int(counts[arm]),
            treatment=treatment.levels[arm],
            probability_best=float(chances[arm]),
        )
        for arm in chances.argsort(descending=True, stable=True)
    ]
