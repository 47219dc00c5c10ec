"""A live study's answer in sentences, for the terminal and the report."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bed_agents.experiment.output.wording import amount, counted

if TYPE_CHECKING:
    from bed_agents.experiment.live.live import Live

_LISTED = 20  # items of a list, at most


def shown(value: Any) -> str:
    """A design, a result or a decision, with numbers to six digits."""
    if isinstance(value, Mapping):
        return ", ".join(f"{name} = {shown(part)}" for name, part in value.items())
    if isinstance(value, list | tuple):
        return ", ".join([*map(shown, value[:_LISTED]), *["..."] * (len(value) > _LISTED)]) or "none"
    return "none" if value is None else amount(value, 6) if isinstance(value, float) else str(value)


def by_column(design: Any, columns: Sequence[str]) -> dict[str, Any]:
    """What `Live.ask` gave, under these names."""
    parts = list(design.values()) if isinstance(design, Mapping) else design if isinstance(design, list) else [design]
    return dict(zip(columns, parts, strict=True))


def answer(live: "Live", columns: Sequence[str]) -> list[str]:
    """The next design, under the names `columns`; the decision; and whether going on is worth its price."""
    design, verdict, results = live.ask(), live.decide(), counted(len(live.frame()), "result")
    decision = f"Decision after {results}: {shown(verdict.decision)}." if verdict.decision is not None else ""
    lines = [
        "Stop: the study is over." if design is None else f"Next: {shown(by_column(design, columns))}",
        f"{decision or f'After {results}.'} Expected utility: {amount(verdict.expected_utility, 4)}.",
    ]
    if verdict.advice and (worth := live.worth()) > 0 and design is not None:
        lines.append(f"Going on is worth its price: it is expected to gain {amount(worth)} more than it costs.")
    elif verdict.advice and design is None:
        lines.append(f"The agent would spend no more than the {amount(verdict.spent, 6)} so far.")
    return lines
