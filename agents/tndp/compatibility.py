"""Whether weights suit a task, and whether an env can be trained on through its simulator."""

import warnings
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from bed_agents.acquisition.outlook import outlook_kind
from bed_envs.adapters.wrappers import skipped_wrappers
from bed_envs.core.layout import Layout
from bed_envs.core.task import Brief
from bed_envs.predictors.table.model import TableGP, restored_gp
from bed_envs.support.errors import BedError


def reads_tables(card: Mapping[str, Any]) -> bool:
    """Whether the weights take their GP features from a `TableGP`."""
    return isinstance(restored_gp(card["gp"]), TableGP)


def mismatch(card: Mapping[str, Any], task: Brief) -> str | None:
    """Why the weights that `card` describes don't suit `task`, or None if they do."""
    layout, trained = task.layout, Layout(**card["layout"])
    if trained.costed and not layout.costed:
        return f"they were made for a task with costs, and this {task.env_id} has none"
    if trained.costed and trained.price != layout.price:
        return f"they were made for price={trained.price}, and this task has {layout.price}"
    if kind := card["settings"].get("outlook"):  # they read no column, so the number of columns is free
        alike = card["env_id"] == task.env_id and kind == outlook_kind(task) and trained.n_arms == layout.n_arms
        return (
            None
            if alike
            else f"they were made for {card['env_id']}" + f" with {trained.n_arms} arms" * bool(trained.n_arms)
        )
    if not card["settings"]["designs"] and trained.ranks:
        return None if layout.ranks else f"they rank rows, and {task.env_id} is not a ranking"
    if card["env_id"] != task.env_id:
        return f"they were made for {card['env_id']}, not {task.env_id}"
    for name in ("design_dim", "n_arms", "context_dim"):
        if getattr(trained, name) != getattr(layout, name):
            return f"they were made for {name}={getattr(trained, name)}, and this task has {getattr(layout, name)}"
    for name, value in card["identity"].items():
        if task.identity.get(name) != value:
            return f"they were made for another {name}" + (
                f" ({value})" if isinstance(value, str | bool | float) else ""
            )
    return None


def check_trainable(env: VecEnv) -> None:
    """Refuse wrappers that training would skip, since it collects from the simulator and not through the env."""
    if skipped := skipped_wrappers(env):
        raise BedError(
            f"TNDP collects from the simulator, and would skip these wrappers: {', '.join(skipped)}. "
            "Pass env.unwrapped, or train TNDPPolicy with a stock algorithm."
        )
    if env.get_attr("episodes")[0].predictor is not None:
        warnings.warn("TNDP is rewarded by its own prediction head; the env's predictor is not used.", stacklevel=3)
