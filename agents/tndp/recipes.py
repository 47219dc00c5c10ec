"""From a task and a preset to TNDP's settings."""

from dataclasses import fields
from typing import Any

from bed_agents.acquisition.outlook import outlook_kind
from bed_agents.tndp.options import Settings
from bed_envs.core.model import Mechanistic
from bed_envs.core.protocols import ComparesArms, Enumerates
from bed_envs.core.task import Brief
from bed_envs.predictors.table.model import storable_gp
from bed_envs.support.errors import BadOption, BedError, check_choice, unknown

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "gpu": {"batch_size": 1024, "width": 64, "feedforward": 128, "layers": 4, "bf16": True, "compile": True},
    # Appendix B of the TNDP paper.
    "paper": {
        "layers": 6,
        "heads": 8,
        "feedforward": 128,
        "embedder_depth": 4,
        "norm_first": False,
        "relative": False,
        "gae_lambda": 1.0,
        "baseline": False,
        "policy_coef": 1.0,
        "vf_coef": 0.0,
        "warmup": 0.0,
        "myopic": 0.0,
        "batch_size": 16,
        "pool": None,
        "horizon": None,
        "learning_rate": 5e-4,
        "ramp": 0.0,
        "weight_decay": 0.0,
        "max_grad_norm": None,
    },
}

# Few, discrete results: a plan is found by exploring, with whole returns.
_EXPLORING = {"gae_lambda": 1.0, "myopic": 0.0, "warmup": 0.65, "ent_coef": 1.5, "exact_labels": True}
_IMITATING = {"warmup": 0.0, "myopic": 0.9, "pool": None, "horizon": None, "policy_coef": 1.0, "n_epochs": 3}
_FROM_THE_GP = {"gp_features": True, "warmup": 0.0, "pool": 96, "learning_rate": 2e-3}
# Greed is close to optimal here, and immediate rewards have the least noise.
_NEAR_THE_TARGET = {"pool": 40, "batch_size": 20, "myopic": 0.85}
_WITH_HINDSIGHT = {"hindsight_coef": 1.0, "policy_coef": 0.1, "batch_size": 16, "pool": 160, "warmup": 0.5}
# With costs, each state is cheap and the rewards are small: large batches, reused in parts.
_PLANNING = {"algo": "ppo", "n_epochs": 1, "n_minibatches": 8, "batch_size": 256, "learning_rate": 4e-3, "layers": 1}
_PLANNING |= {"warmup": 0.0, "myopic": 0.0, "horizon": None, "ent_coef": 0.05, "policy_coef": 1.0, "gae_lambda": 0.3}
_BY_OUTLOOK: dict[str, dict[str, Any]] = {
    "trial": {"expected_rewards": True},
    "treatments": {"expected_rewards": True, "gp_features": True, "pool": 128, "batch_size": 128, "n_epochs": 2},
    "ranking": {"gp_features": True, "pool": 128, "batch_size": 128, "n_epochs": 2, "gae_lambda": 0.7},
    "assays": {"pool": 200, "batch_size": 128, "n_epochs": 2, "n_minibatches": 4, "gae_lambda": 0.7}
    | {"ent_coef": 0.01, "learning_rate": 2e-3},
}


def recipe(task: Brief) -> dict[str, Any]:
    """What trains best on each kind of task, where that differs from the defaults."""
    layout = task.layout
    if isinstance(task, Mechanistic):  # about 48 states in a minibatch
        return _IMITATING | {"n_minibatches": max(2 * layout.horizon // 3, 1)}
    if layout.costed and (kind := outlook_kind(task)):
        return _PLANNING | _BY_OUTLOOK[kind] | {"outlook": kind}
    if isinstance(task.predictor, Enumerates):
        return dict(_EXPLORING)
    target_in_many_dimensions = layout.context_is_design and layout.context_dim > 1
    if storable_gp(task.predictor) and (layout.ranks or target_in_many_dimensions):
        ranks_measured_data = layout.ranks and layout.unknown_scale
        return _FROM_THE_GP | (_WITH_HINDSIGHT if ranks_measured_data else {})
    if isinstance(task.utility, ComparesArms) and layout.context_is_design and not layout.costed:
        return dict(_NEAR_THE_TARGET)
    return {}


def make_settings(task: Brief, preset: str = "default", **overrides: Any) -> Settings:
    """A preset for a task, with any fields overridden."""
    check_choice("preset", preset, PRESETS)
    names = [field.name for field in fields(Settings)]
    for name in overrides:
        if name not in names:
            raise BadOption(unknown("TNDP setting", name, names))
    for_the_task = {} if preset == "paper" else recipe(task)
    settings = Settings(**for_the_task | PRESETS[preset] | overrides)
    layout = task.layout
    if settings.gp_features and not (storable_gp(task.predictor) and (layout.ranks or layout.context_is_design)):
        raise BedError(f"gp_features needs a ranking or a decision at x* with a GP; {task.env_id} has neither.")
    if settings.exact_labels and not isinstance(task.predictor, Enumerates):
        raise BedError(f"exact_labels needs an exact posterior, and {task.env_id} has none.")
    if settings.hindsight_coef and not layout.ranks:
        raise BedError(f"hindsight_coef is for rankings, and {task.env_id} is not one.")
    if settings.outlook and not (layout.costed and settings.outlook == outlook_kind(task)):
        raise BedError(
            f"outlook={settings.outlook} needs a task of that kind with costs, and {task.env_id} is not one."
        )
    steps = min(settings.horizon or layout.horizon, layout.horizon)
    if not layout.costed and not layout.repeats and steps > (settings.pool or layout.horizon):
        raise BedError(f"The training horizon is above pool={settings.pool}. Raise pool, or lower the horizon setting.")
    return settings
