"""The HTML report on a campaign."""

from typing import Any

import numpy as np

from bed_agents.experiment.answers import Decision, Suggestion
from bed_agents.experiment.campaign import Campaign
from bed_agents.experiment.explaining import cross_validation, importance
from bed_agents.experiment.output import charts, wording
from bed_agents.experiment.output.templates import fill

_BEST_RUNS, _FACTORS = 10, 20  # listed at most


def render(campaign: Campaign, runs: list[Suggestion], decision: Decision) -> str:
    """One HTML page, which loads nothing from elsewhere."""
    goal, prospect = campaign.setup.goal, decision.prospect
    return fill(
        "output/report.html.jinja",
        wording=wording,
        score=goal.label,
        others=[name for name in goal.columns if name != goal.label],
        has_limits=bool(goal.limits),
        target={name: cell for name, cell in (campaign.target or {}).items() if cell},
        aim=wording.aim(campaign),
        notes=campaign.notes,
        decision=decision,
        outlook=wording.outlook(campaign, decision),
        gains=charts.gains(prospect) if prospect and prospect.gains else None,
        runs=runs,
        progress=_progress(campaign) if len(campaign.knowledge.score.rows) else None,
        model=_model(campaign) if campaign.knowledge.informed else None,
    )


def _progress(campaign: Campaign) -> dict[str, Any]:
    """The results in the order in which they were told, after the table's own; and the best of them."""
    knowledge, ledger = campaign.knowledge, campaign.ledger
    told = {row: turn for turn, (row, name) in enumerate(ledger.stamps) if name == campaign.outcome}
    rows = np.array(sorted(knowledge.score.rows.tolist(), key=lambda row: told.get(row, -1)))
    scores, within = knowledge.score.y[rows], knowledge.chances[knowledge.pool.design_of[rows]] >= 0.5
    order = np.lexsort((scores if campaign.minimize else -scores, ~within))[:_BEST_RUNS]
    best = [
        {
            "conditions": ledger.conditions(row),
            "results": {name: y[row] for name, y in ledger.results.items() if not np.isnan(y[row])},
            "score": score,
            "within": meets,
        }
        for row, score, meets in zip(rows[order], scores[order], within[order], strict=True)
    ]
    return {
        "chart": charts.progress(scores, within, campaign.minimize),
        "best": best,
        "failed": len(campaign.failed),
    }


def _model(campaign: Campaign) -> dict[str, Any]:
    checks, shares = cross_validation(campaign.knowledge), importance(campaign.knowledge)
    error = float(np.sqrt(np.square(checks["mean"] - checks["measured"]).mean()))
    return {
        "chart": charts.cross_validation(checks),
        "count": len(checks),
        "covered": int(checks["measured"].between(checks["low"], checks["high"]).sum()),
        "error": error,
        "spread": float(checks["measured"].std()),
        "shares": shares.head(_FACTORS).to_dict(),
        "unlisted": max(len(shares) - _FACTORS, 0),
    }
