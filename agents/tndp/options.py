"""TNDP's settings, grouped by job."""

from dataclasses import dataclass, fields

from bed_agents.acquisition.outlook import KINDS
from bed_envs.support.errors import BedError, check_choice, check_flag, check_int, check_number


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The network and its inputs."""

    width: int = 32
    layers: int = 2
    heads: int = 4
    feedforward: int = 64
    embedder_depth: int = 2
    norm_first: bool = True
    designs: bool = True  # the network sees the design columns; without them it fits any number of columns
    relative: bool = True  # also x - x* and the log of its length, and a flag on target tokens
    gp_features: bool = False  # also the task's GP posterior, which both heads then correct
    outlook: str | None = (
        None  # with costs: read only this kind of summary of the task's posterior (acquisition.outlook)
    )


@dataclass(frozen=True, kw_only=True)
class Objective:
    """What training maximises.

    With these defaults `algo="reinforce"` is a one-step actor-critic: the advantage is r + gamma V(s') - V(s). Plain
    REINFORCE, on whole discounted returns, is `baseline=False, gae_lambda=1, myopic=0`.
    """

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
    patience: float = 3.0  # the stop logit is lowered by this at first, and by nothing from half time on
    expected_rewards: bool = False  # with an outlook: learn from each step's expected DUG, which has less noise


@dataclass(frozen=True, kw_only=True)
class Optimiser:
    """The batches, and the steps taken on them."""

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


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Precision and compilation."""

    bf16: bool = False  # the transformer's matrix products; the heads, the GP and the reward keep full precision
    compile: bool = False  # torch.compile at fixed shapes, with CUDA graphs for rollouts on a GPU


@dataclass(frozen=True, kw_only=True)
class Settings(Machine, Optimiser, Objective, Architecture):
    """Everything that shapes a TNDP and its training. Each field is a keyword of `TNDP(...)`."""

    def __post_init__(self) -> None:
        check_choice("algo", self.algo, ["reinforce", "ppo"])
        check_choice("outlook", self.outlook, [None, *KINDS])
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

    def stop_penalty(self, progress: float) -> float:
        """How far the stop logit is lowered. An agent that stops at once never learns what going on is worth."""
        return self.patience * max(1 - 2 * progress, 0.0)
