"""TNDP's settings, grouped by job."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from pydantic import Field, create_model

from bed_envs.support.errors import BedError
from bed_envs.support.files import validated

Count = Annotated[int, Field(ge=1, le=100_000)]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0, le=1e30)]


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What a network must know of its task beside the layout."""

    labels: int = 0  # how many options have a payoff, or how many quantities are estimated
    parameters: int = 0  # how many a mechanistic model has, if they are predicted
    relabellings: int = 1  # how many orders of the parameters describe the same model
    sites: int = 0  # how many sites a fixed pool has, if the encoder reads them
    levels: int = 0  # and how many levels


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The network and its inputs. A stock algorithm's stored policy relies on these defaults."""

    head: str = "outcomes"  # the prediction head, by its name in `parts.HEADS`
    tokens: str = "paper"  # the encoder, by its name in `parts.ENCODERS`
    width: Count = 32
    layers: Annotated[int, Field(ge=0, le=1000)] = 2  # of attention; summed tokens need none
    heads: Count = 4  # of attention
    feedforward: Count = 64  # the width of an attention layer's MLP
    embedder_depth: Count = 2  # linear layers in each embedder
    norm_first: bool = True  # layer norm before attention, and not after it
    designs: bool = True  # the network sees the design columns; without them it fits any number of columns
    relative: bool = True  # paper tokens: also x - x* and the log of its length, and a flag on targets
    gp_features: bool = False  # paper tokens: also the task's GP posterior, which both heads then correct
    hints: bool = False  # summed tokens: also the planner's view of a shortlist of rows, which both heads correct
    stop_logit: bool = True  # stopping is an action with a logit; otherwise it stops where its value is negative


@dataclass(frozen=True, kw_only=True)
class Objective:
    """What training maximises.

    With these defaults `algo="reinforce"` is a one-step actor-critic: the advantage is r + gamma V(s') - V(s). Plain
    REINFORCE, on whole discounted returns, is `baseline=False, gae_lambda=1, myopic=0`.
    """

    algo: Literal["reinforce", "ppo", "q", "greedy"] = "reinforce"  # the last two learn Q-values, and immediate gains
    gamma: Share = 0.99  # the discount, the paper's alpha
    gae_lambda: Share = 0.0  # 0 for one-step returns, and 1 for whole ones
    baseline: bool = True  # subtract a learned value, and normalise the advantages
    tries: Count = 1  # designs that are run and valued in each state, of which the episode goes on with one
    explore: Share = 0.0  # the share of steps that go on with a random design, which falls to a tenth of this
    policy_coef: Weight = 0.3  # the weight of the policy's loss, where the prediction's is 1
    vf_coef: Weight = 0.5  # that of the value's loss
    ent_coef: Weight = 0.0  # that of the policy's entropy at the start; it falls to 0
    hindsight_coef: Weight = 0.0  # rankings: cross-entropy towards the rows that would have improved the top k
    exact_labels: bool = False  # learn to predict the task's exact posterior, in place of one drawn truth
    label_lambda: Share = 1.0  # below 1, a label leans on the network's own later predictions, which has less noise
    warmup: Share = 0.15  # the share of training that fits the predictor (and any hindsight loss) on random designs
    myopic: Share = 0.5  # until this share of training, the policy learns from immediate gains
    teacher: bool = False  # until then it imitates a greedy rule on a model's particles instead


@dataclass(frozen=True, kw_only=True)
class Optimiser:
    """The batches, and the steps taken on them."""

    batch_size: Count = 32  # problems for each update
    pool: Count | None = 48  # candidates in a training problem; None for the task's own
    horizon: Count | None = 20  # the most steps in a training problem; None for the task's own
    muon: bool = False  # Muon for the wide matrices, in place of AdamW
    learning_rate: Weight = 5e-3
    ramp: Share = 0.02  # the share of training over which the rate rises; a cosine then brings it down
    weight_decay: Weight = 0.01
    max_grad_norm: Weight | None = 1.0
    clip_range: Weight = 0.2  # PPO's
    n_epochs: Count = 1  # passes over a batch
    n_minibatches: Count = 1  # steps of the optimiser in each pass
    n_states: Count | None = None  # of each episode that a minibatch learns from, at random; None for all


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Precision and compilation."""

    bf16: bool = False  # the transformer's matrix products; the heads, the GP and the reward keep full precision
    compile: bool = False  # torch.compile at fixed shapes, with CUDA graphs for rollouts on a GPU


@dataclass(frozen=True, kw_only=True)
class Settings(Machine, Optimiser, Objective, Architecture):
    """Everything that shapes a TNDP and its training. Each field is a keyword of `TNDP(...)`."""

    def __post_init__(self) -> None:
        vars(self).update(validated(_Checked, vars(self), "A TNDP setting", advice=""))
        if not self.layers and self.tokens in ("paper", "landmarks"):
            raise BedError(f'tokens="{self.tokens}" needs layers of attention. With layers=0, use tokens="summed".')
        if self.layers and self.width % self.heads:
            raise BedError(f"width={self.width} must be a multiple of heads={self.heads}.")
        if not (self.designs or self.gp_features or self.hints):
            raise BedError("designs=False leaves the network blind. Add gp_features=True or hints=True.")


SETTING_NAMES = [field.name for field in fields(Settings)]
SHAPE_THE_NETWORK = [*(field.name for field in fields(Architecture)), "muon"]  # fixed once a network is made


def aids_used(settings: Mapping[str, Any]) -> list[str]:
    """The names of the aids that a card's settings use: whatever gives more than raw results and drawn truths."""
    used = [name for name in ("gp_features", "hints", "exact_labels", "teacher") if settings.get(name)]
    return [*used, "tries"] if settings.get("tries", 1) != 1 else used


_TYPES: dict[str, Any] = {field.name: (field.type, ...) for field in fields(Settings)}
_Checked = create_model("Settings", **_TYPES)
