"""The table of shipped models."""

from pathlib import Path
from typing import Any

from bed_agents.tndp.pretrained import shipped
from results.page import table

NO_AIDS = {"tries": 1, "explore": 0.0, "exact_labels": False}  # for a task whose head predicts payoffs


def redraw(data: Path) -> None:
    """List each card, but for the myopic twins."""
    rows = [
        [f"`{folder.name}`", f"{card['trained']['seconds'] / 60:.1f}", _leans_on(card), card.get("held_out", "")]
        for folder, card in sorted(shipped().items())
        if not folder.name.endswith("-myopic")
    ]
    table("cards", ["Model", "Minutes", "Aided by", "Held-out score"], rows)


def _leans_on(card: dict[str, Any]) -> str:
    """What the model read, or learned from, beside raw results."""
    settings = card["settings"]
    if settings["head"] == "none":
        return "posterior; no head"
    return aids(settings)


def aids(settings: dict[str, Any]) -> str:
    """The settings that give a TNDP more than raw results and drawn truths."""
    used = [name for name in ("gp_features", "hints", "exact_labels", "teacher") if settings.get(name)]
    if settings.get("tries", 1) > 1:
        used.append("tries")
    return ", ".join(f"`{name}`" for name in used) or "none"
