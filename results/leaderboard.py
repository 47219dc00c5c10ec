"""The leaderboard, from the entries in results/board. It plays nothing."""

import re
from pathlib import Path
from typing import Any

from bed_eval.tables import number
from results import board, page

_PAGES = page.ROOT / "docs" / "envs"


def redraw(data: Path) -> None:
    """One row for each entry, those on which looking ahead pays first."""
    entries = {path.stem: board.read(path.stem) for path in sorted(board.FOLDER.glob("*.json"))}
    ordered = sorted(entries.items(), key=lambda item: not pays(item[1]))
    header = ["Task", "Score", *board.ROLES.values(), "Optimum or record"]
    page.table("leaderboard", header, [_line(task, entry) for task, entry in ordered])
    guests = [
        [task, _cell(row, False), f"{row['episodes']:,}"]
        for task, entry in ordered
        for role, row in entry["rows"].items()
        if role not in board.ROLES
    ]
    page.table("guests", ["Task", "Agent and score", "Problems"], guests or [["none yet", "", ""]])


def pays(entry: dict[str, Any]) -> bool:
    """Whether a far-sighted agent's paired 95% interval over the myopic rule is clear of zero."""
    return "gain" in entry and entry["gain"][2] > 0


def _line(task: str, entry: dict[str, Any]) -> list[str]:
    rows, lower = entry["rows"], entry.get("lower_is_better", False)
    best = (min if lower else max)(row["mean"] for role, row in rows.items() if role in board.ROLES)
    family = re.sub(r"-v\d+$", "", entry["env_id"])
    link = f"[{task}](envs/{min(_PAGES.glob(f'{family}-v*.md')).name})" + " ★" * pays(entry)
    cells = [_cell(rows[role], rows[role]["mean"] == best, role) if role in rows else "-" for role in board.ROLES]
    return [link, entry["score"] + " ↓" * lower, *cells, entry.get("best", "")]


def _cell(row: dict[str, Any], is_best: bool, role: str = "") -> str:
    mean = f"**{number(row['mean'])}**" if is_best else number(row["mean"])
    name = "" if role in ("random", "ppo") or row["agent"] == role else f" `{row['agent']}`"
    return f"{mean} ± {number(row['se'])}{name}"
