"""The table of shipped models."""

from pathlib import Path

from bed_agents.tndp.pretrained import shipped
from results.page import table


def redraw(data: Path) -> None:
    """List each card."""
    cards = sorted(shipped().items())
    rows = [
        [f"`{folder.name}`", f"{card['trained']['seconds'] / 60:.1f}", card["data"], card.get("held_out", "")]
        for folder, card in cards
    ]
    table("cards", ["Model", "Minutes", "Trained on", "Held-out score"], rows)
    table("commands", ["Model", "Command"], [[f"`{folder.name}`", f"`{card['command']}`"] for folder, card in cards])
