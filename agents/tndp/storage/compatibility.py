"""Whether stored weights suit a task, by what their card says of the one that they were made for."""

from collections.abc import Mapping
from typing import Any

from bed_agents.tndp.settings import Settings
from bed_agents.tndp.storage.outlook import is_outlook
from bed_envs.core.fingerprint import changed, fingerprint
from bed_envs.core.layout import Layout, Price
from bed_envs.core.task import Brief, Task


def fingerprint_entry(task: Task, settings: Settings) -> dict[str, Any]:
    """A card's entry for what the task does, unless the weights are meant to carry over to other data."""
    carries_over = task.groups or (task.n_cases is not None and settings.head == "outcomes") or not settings.designs
    return {} if carries_over else {"fingerprint": fingerprint(_for_training(task))}


def mismatch(card: Mapping[str, Any], task: Brief, any_horizon: bool = False) -> str | None:
    """Why the weights that `card` describes don't suit `task`, or None if they do."""
    layout, trained, settings = task.layout, Layout(**card["layout"]), card["settings"]
    if trained.costed and not layout.costed:
        return f"they were made for a task with costs, and this {task.env_id} has none"
    if trained.costed and not _serves(trained.price, layout.price):
        return f"they were made for price={trained.price}, and this task has {layout.price}"
    if trained.delay and trained.delay != layout.delay:
        return f"they were made for delay={trained.delay}, and this task has {layout.delay}"
    if is_outlook(settings):  # they read no column, so the number of columns is free
        if card["env_id"] != task.env_id or (trained.n_arms, trained.ranks) != (layout.n_arms, layout.ranks):
            return f"they were made for {card['env_id']}" + f" with {trained.n_arms} arms" * bool(trained.n_arms)
        return _identity_mismatch(card, task)
    if settings["gp_features"] and not settings["designs"] and trained.ranks:
        return None if layout.ranks else f"they rank rows, and {task.env_id} is not a ranking"
    if reason := model_mismatch(card, task):
        return reason
    if settings["gp_features"] or settings["hints"]:  # they correct a rule, which holds at any horizon
        return None
    if settings["head"] == "treatments" and not trained.costed:  # with no price, the steps left matter little
        return None
    if trained.budget != layout.budget and settings["head"] != "outcomes":
        return f"they were made for budget={trained.budget}, and this task has {layout.budget}"
    horizon = card.get("horizon", trained.horizon)
    # The paper's tokens hold only the steps left, so a shorter study is the end of a longer one.
    fits = layout.horizon <= horizon if settings["tokens"] == "paper" else layout.horizon == horizon
    return None if fits or any_horizon else f"they were made for horizon={horizon}, and this task has {layout.horizon}"


def model_mismatch(card: Mapping[str, Any], task: Brief) -> str | None:
    """How the task's problems differ from those that the weights learned, whatever its terms; or None."""
    if card["env_id"] != task.env_id:
        return f"they were made for {card['env_id']}, not {task.env_id}"
    trained = Layout(**card["layout"])
    unread = () if card["settings"]["designs"] else ("design_dim", "context_dim")
    for name in ("design_dim", "n_arms", "context_dim", "covariate_dim", "result_shape", "restricted", "has_harm"):
        was, now = getattr(trained, name), getattr(task.layout, name)
        if was != now and name not in unread:
            return f"they were made for {name}={was}, and this task has {now}"
    if reason := _identity_mismatch(card, task):
        return reason
    is_checked = "fingerprint" in card and isinstance(task, Task)
    if is_checked and (part := changed(card["fingerprint"], _for_training(task), resize=True)):
        return f"the task has changed since they were made, in its {part}"
    return None


def _for_training(task: Any) -> Task:
    """Weights belong to a task's training cases, whichever split they are played on."""
    return task.remake(split="train") if task.options.get("split") and task.n_cases else task


def _identity_mismatch(card: Mapping[str, Any], task: Brief) -> str | None:
    for name, value in card["identity"].items():
        if task.identity.get(name) != value:
            return f"they were made for another {name}" + f" ({value})" * isinstance(value, str | bool | float)
    return None


def _serves(trained: Price, asked: Price) -> bool:
    """Whether weights for one price, or for a range of them, serve another."""
    if not isinstance(trained, tuple) or asked is None:
        return trained == asked
    return all(trained[0] <= price <= trained[1] for price in (asked if isinstance(asked, tuple) else [asked]))
