"""The table of shipped models, and the held-out scores of those that no other section scores."""

from pathlib import Path
from typing import Any

import gymnasium as gym

from bed_agents.tndp.pretrained import FOLDER, shipped
from results import page
from results.myopia import FOUR_ARMS
from results.stored import to_its_error

NO_AIDS = {"aids": False}
SCORED = {  # the task, its options, the number of episodes and the metric
    "ces": ("CES-v0", {}, 2000, "utility"),
    "dosing": ("Dosing-v0", {}, 2000, "utility"),
    "decision-al-priced": ("DecisionAL-v0", {"price": 0.005}, 700, "net_utility"),
    "decision-al-priced-myopic": ("DecisionAL-v0", {"price": 0.005}, 700, "net_utility"),
    "screening": ("Screening-v0", {}, 1200, "regret"),
    "screening-myopic": ("Screening-v0", {}, 1200, "regret"),
    "trial-4-myopic": ("Trial-v0", FOUR_ARMS, 16_000, "net_utility"),
}


def score(model: str) -> None:
    """Play one of the `SCORED` models, and put its score on its card."""
    env_id, options, episodes, metric = SCORED[model]
    agents = {"tndp": f"tndp:path={FOLDER / model}"}
    result = page.run(f"card-{model}", gym.make(env_id, **options), agents, episodes, batch=250)
    final = result.estimate(result.values("tndp", metric)[:, -1])
    page.score_card(model, f"{metric.replace('_', ' ')} {to_its_error(final)}, {episodes:,} episodes of {env_id}")


def redraw(data: Path) -> None:
    """List each card, but for the myopic twins."""
    for model in SCORED:
        score(model)
    rows = [
        [f"`{folder.name}`", f"{card['trained']['seconds'] / 60:.1f}", aids(card)]
        for folder, card in sorted(shipped().items())
        if not folder.name.endswith("-myopic")
    ]
    page.table("cards", ["Model", "Minutes", "Aided by"], rows)


def aids(card: dict[str, Any]) -> str:
    """The aids that a model used, as a table's cell."""
    return ", ".join(f"`{name}`" for name in card["aids"]) or "none"
