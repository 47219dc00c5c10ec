"""TNDP's settings and presets."""

from dataclasses import dataclass, fields, replace
from typing import Any

from bed_envs.errors import BadOption, BedError, check_choice, check_flag, check_int, check_number, unknown
from bed_envs.predictors.gp import GP
from bed_envs.predictors.panel import Panel
from bed_envs.task import Task


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that shapes a TNDP and its training. Each field is a keyword of `TNDP(...)`."""

    # The network.
    width: int = 32
    layers: int = 2
    heads: int = 4
    feedforward: int = 64
    embedder_depth: int = 2
    norm_first: bool = True
    designs: bool = True  # the network sees the design columns; without them it fits any number of columns
    relative: bool = True  # also x - x* and the log of its length, and a flag on target tokens
    gp_features: bool = False  # also the task's GP posterior, which both heads then correct

    # The objective.
    algo: str = "reinforce"
    gamma: float = 0.99
    gae_lambda: float = 0.0
    baseline: bool = True  # subtract a learned value, and normalise the advantages
    policy_coef: float = 0.3
    vf_coef: float = 0.5
    ent_coef: float = 0.0
    hindsight_coef: float = 0.0  # rankings: cross-entropy towards the rows that would have improved the top k
    exact_labels: bool = False  # average the likelihood over an exact posterior, in place of one drawn label
    warmup: float = 0.15  # the share of training that fits the predictor (and any hindsight loss) on random designs
    myopic: float = 0.5  # until this share of training, the policy learns from immediate rewards

    # The optimiser.
    batch_size: int = 32  # problems for each update
    pool: int | None = 48  # candidates in a training problem; None for the task's own
    horizon: int | None = 20  # the most steps in a training problem; None for the task's own
    learning_rate: float = 5e-3
    ramp: float = 0.02  # the share of training over which the rate rises; a cosine then brings it down
    weight_decay: float = 0.01
    max_grad_norm: float | None = 1.0
    clip_range: float = 0.2  # this and the next two are for PPO
    n_epochs: int = 2
    n_minibatches: int = 2

    # The machine.
    bf16: bool = False  # the transformer's matrix products; the heads, the GP and the reward keep full precision
    compile: bool = False  # torch.compile at fixed shapes, with CUDA graphs for rollouts on a GPU

    def __post_init__(self) -> None:
        check_choice("algo", self.algo, ["reinforce", "ppo"])
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                check_flag(field.name, value)
            elif field.type is int or (field.type == int | None and value is not None):
                check_int(field.name, value, 1, 100_000)
            elif field.type is float or (field.type == float | None and value is not None):
                share = field.name in ("gamma", "gae_lambda", "warmup", "myopic", "ramp")
                check_number(field.name, value, 0, 1 if share else 1e30)
        if self.width % self.heads:
            raise BedError(f"width={self.width} must be a multiple of heads={self.heads}.")
        if not (self.designs or self.gp_features):
            raise BedError("designs=False leaves the network blind. Add gp_features=True.")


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


def recipe(task: Task) -> dict[str, Any]:
    """What trains best on each kind of task, where that differs from the defaults."""
    layout = task.layout
    if isinstance(task.predictor, Panel):  # few, discrete results: a plan is found by exploring, with whole returns
        return {"gae_lambda": 1.0, "myopic": 0.0, "warmup": 0.65, "ent_coef": 1.5, "exact_labels": True}
    if not isinstance(task.predictor, GP) or not (layout.k or (layout.context_is_design and layout.context_dim > 1)):
        return {}
    with_gp = {"gp_features": True, "warmup": 0.0, "pool": 96, "learning_rate": 2e-3}
    if layout.k and layout.unknown_scale:
        return with_gp | {"hindsight_coef": 1.0, "policy_coef": 0.1, "batch_size": 16, "pool": 160, "warmup": 0.5}
    return with_gp


def make_settings(task: Task, preset: str = "default", **overrides: Any) -> Settings:
    """A preset for a task, with any fields overridden."""
    check_choice("preset", preset, PRESETS)
    names = [field.name for field in fields(Settings)]
    for name in overrides:
        if name not in names:
            raise BadOption(unknown("TNDP setting", name, names))
    settings = replace(Settings(), **({} if preset == "paper" else recipe(task)) | PRESETS[preset] | overrides)
    layout = task.layout
    if settings.gp_features and not (isinstance(task.predictor, GP) and (layout.k or layout.context_is_design)):
        raise BedError(f"gp_features needs a ranking or a decision at x* with a GP; {task.env_id} has neither.")
    if settings.exact_labels and not isinstance(task.predictor, Panel):
        raise BedError(f"exact_labels needs an exact posterior, and {task.env_id} has none.")
    if settings.hindsight_coef and not layout.k:
        raise BedError(f"hindsight_coef is for rankings, and {task.env_id} is not one.")
    if min(settings.horizon or layout.horizon, layout.horizon) > (settings.pool or layout.horizon):
        raise BedError(f"The training horizon is above pool={settings.pool}. Raise pool, or lower the horizon setting.")
    return settings
