"""The decision as it stands, and its prospect."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bed_agents.experiment.answers import Choice, Estimate, Prospect
from bed_agents.experiment.beliefs.fit import Fit
from bed_agents.experiment.beliefs.knowledge import Knowledge
from bed_agents.experiment.choosing.assays import AssayStudy
from bed_agents.experiment.choosing.planning import near_the_best
from bed_agents.experiment.decision.stopping import Gaussian, Ranking, Treatments
from bed_agents.experiment.reader import Reader
from bed_envs.core.state import Belief
from bed_envs.support.seeding import stream

CONTENDERS, _MEASURED_CONTENDERS = 320, 64  # the designs in an imagined world
_TOLERANCE = 0.05  # of the range of the results, unless one is given


def reader_of(knowledge: Knowledge) -> Reader:
    """The reader of a choice among treatments."""
    fit, setup = knowledge.score, knowledge.setup
    return Reader(knowledge.pool.study, setup.encoding, knowledge.ledger.table, setup.goal.outcome, fit.y, fit.units)


def best_designs(knowledge: Knowledge) -> np.ndarray:
    """The table's designs with the highest expected utility. With two assays, only a dear result lets one be named."""
    counts, pool = knowledge.score.counts, knowledge.pool
    unmeasured = pool.marks(np.arange(len(pool.design_of))) & ~knowledge.failed & (not knowledge.setup.cheap)
    designs = np.flatnonzero(((counts > 0) | unmeasured) & ~pool.barred)
    return designs[np.lexsort((-counts[designs], -knowledge.utilities[designs]))][: knowledge.setup.top]


def choices(knowledge: Knowledge) -> list[Choice]:
    """The top rows or all the treatments, best first."""
    fit, pool, ledger = knowledge.score, knowledge.pool, knowledge.ledger
    if knowledge.setup.target is not None:
        return reader_of(knowledge).decision(fit.state, pool.study.predictor).choices
    designs, found = best_designs(knowledge), []
    if not len(designs):
        return []
    scores = fit.settled(designs) if knowledge.informed else None
    several = len(knowledge.fits) > 1
    outcomes = {name: each.settled(designs) for name, each in knowledge.fits.items() if several and each.varies}
    for place, design in enumerate(designs):
        rows = np.flatnonzero(pool.design_of == design)
        row, count = int(min(rows, key=lambda each: np.isnan(fit.y[each]))), int(fit.counts[design])
        own = {name: estimates[place] for name, estimates in outcomes.items()}
        measured = float(fit.means[design]) if count else None
        mean, sd = (scores[place].mean, scores[place].sd) if scores else (measured, None)
        if count and sd is not None and (lacking := _lacking_terms(knowledge, design, own)):
            sd, measured = float(np.hypot(sd, np.linalg.norm(lacking))), None
        chance = float(knowledge.chances[design]) if knowledge.limits else None
        extras = {"measured": measured, "outcomes": own, "probability_feasible": chance, "label": ledger.label(row)}
        found.append(Choice(mean, sd, row, ledger.conditions(row), count, **extras))
    return found


def prospect(
    knowledge: Knowledge, decided: list[Choice], budget: float | None, price: float | None, tolerance: float | None
) -> Prospect:
    """How sure the decision is, and what the `budget` would bring. It is the same for the same results."""
    fit, rng = knowledge.score, stream(0, "prospect")
    problem = _ranking(knowledge) if knowledge.setup.target is None else _treatments(knowledge, decided)
    played, scale = problem.play(budget, rng), float(abs(fit.units.scale))
    if tolerance is None:
        trusted = fit.y[fit.rows][fit.posterior.fitted.history_mask[0].numpy()]
        tolerance = float(f"{_TOLERANCE * np.ptp(trusted):.2g}")
    right = float((played.shortfalls * scale <= tolerance + 1e-5 * scale).double().mean())
    return Prospect(right, tolerance, [gain * scale for gain in played.gains], played.costs, price)


def _lacking_terms(knowledge: Knowledge, design: int, outcomes: dict[str, Estimate]) -> list[float]:
    """The deviations that the terms which were not measured add to a design's score."""
    terms = knowledge.goal.terms.items() if knowledge.goal.weights else []
    lacking = [(name, weight) for name, weight in terms if not knowledge.fits[name].counts[design]]
    return [weight * outcomes[name].sd if name in outcomes else 0.0 for name, weight in lacking]


def _ranking(knowledge: Knowledge) -> Ranking:
    """The decision, the best of the measured designs, and the open ones that have most chance to beat them."""
    fit, pool, setup, decided = knowledge.score, knowledge.pool, knowledge.setup, best_designs(knowledge)
    belief = _with_cheap_results(knowledge) if setup.cheap else fit.on_pool
    others = np.setdiff1d(np.flatnonzero((fit.counts > 0) & ~pool.barred), decided)
    measured = others[np.argsort(-knowledge.utilities[others], kind="stable")[:_MEASURED_CONTENDERS]]
    untried = np.setdiff1d(np.flatnonzero((fit.counts == 0) & ~knowledge.failed & ~pool.barred), decided)
    hope = (belief.mean + 3 * (belief.var + belief.noise).sqrt())[0].numpy() - float(belief.mean.min())
    hope = hope * np.sqrt(knowledge.chances * knowledge.chance_to_work(pool.x))
    extra, room = pool.x[:0], CONTENDERS - len(measured)
    costs = pool.costs[:0]
    if setup.space:
        points = near_the_best(knowledge, np.random.default_rng(0), {})[: room // 4]
        extra, costs = torch.tensor(setup.space.encode(points)), setup.point_costs(points)
    untried = untried[np.argsort(-hope[untried], kind="stable")[: room - len(extra)]]
    designs = np.concatenate([decided, measured, untried])

    score = _gaussian(fit, designs, extra)
    if setup.cheap:
        factor = (belief.var[0, designs] / score.cov.diagonal().clamp_min(1e-30)).sqrt()
        score = Gaussian(belief.mean[0, designs], score.cov * torch.outer(factor, factor), 0.0)
    can_run = np.concatenate([fit.counts[designs] == 0, np.ones(len(extra), bool)])
    return Ranking(
        score=score,
        warp=fit.posterior.warp,
        bounds=fit.bounds,
        limits=[(_gaussian(each, designs, extra, always_exact=True), each.ends) for each in knowledge.limits],
        floor=knowledge.floor,
        top=len(decided),
        open=torch.tensor(can_run),
        costs=torch.tensor(np.concatenate([pool.costs[designs], costs])).float(),
    )


def _with_cheap_results(knowledge: Knowledge) -> Belief:
    dear = AssayStudy(knowledge, None).belief().dear
    return replace(dear, mean=knowledge.score.posterior.warp(dear.mean))


def _gaussian(fit: Fit, designs: np.ndarray, extra: Tensor, always_exact: bool = False) -> Gaussian:
    """The joint belief about `designs` of the pool, and then `extra (E, D)`.

    Unless the results are noisy, what the model calls noise is part of each design's own value, which one run shows.
    """
    x = torch.cat([fit.study.pool[0, designs], extra])[None].double()
    belief, cov = fit.posterior.marginals(x), fit.posterior.covariance(x, x)[0]
    if fit.noisy and not always_exact:
        return Gaussian(belief.mean[0], cov, float(belief.noise.mean()))
    mean, known = belief.mean[0].clone(), torch.tensor(np.flatnonzero(fit.counts[designs]))
    mean[known] = fit.tempered(fit.means[designs][known.numpy()])
    cov = cov + belief.noise[0].diag()
    cov[known], cov[:, known] = 0, 0
    return Gaussian(mean, cov, 0.0)


def _treatments(knowledge: Knowledge, decided: list[Choice]) -> Treatments:
    """The treatments at the target, and the open rows that tell most about them."""
    fit, pool, treatment = knowledge.score, knowledge.pool, knowledge.setup.encoding.treatment
    assert treatment is not None and decided[0].treatment is not None
    rows = np.flatnonzero(np.isnan(fit.y) & ~knowledge.failed[pool.design_of])
    targets = pool.study.utility.targets(fit.state).double()
    link = fit.posterior.covariance(targets, pool.x[None].double())[0].square().sum(0) / fit.on_pool.var[0]
    rows = rows[np.argsort(-link.numpy()[pool.design_of[rows]], kind="stable")[:CONTENDERS]]
    x = torch.cat([targets, pool.study.x[rows][None].double()], 1)
    belief = fit.posterior.marginals(x)
    joint = Gaussian(belief.mean[0], fit.posterior.covariance(x, x)[0], float(belief.noise.mean()))
    chosen = treatment.levels.index(decided[0].treatment)
    return Treatments(joint, len(treatment.levels), chosen, torch.tensor(pool.row_costs[rows]).float())
