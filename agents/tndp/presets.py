"""The one place that picks a TNDP's parts: from a task and a preset to settings, and from settings to the parts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from bed_agents.tndp import traits
from bed_agents.tndp.aids.exact_labels import ExactLabels
from bed_agents.tndp.aids.gp_features import GPArmEncoder, GPFeatureEncoder
from bed_agents.tndp.aids.hints import ExpectedRewards, HintedEncoder
from bed_agents.tndp.aids.teacher import Teacher
from bed_agents.tndp.aids.tries import Tries
from bed_agents.tndp.checks import check_settings
from bed_agents.tndp.encoders.arms import ArmEncoder
from bed_agents.tndp.encoders.base import Encoder
from bed_agents.tndp.encoders.columns import ColumnEncoder
from bed_agents.tndp.encoders.landmarks import LandmarkEncoder
from bed_agents.tndp.encoders.sites import SiteEncoder, sites_and_levels
from bed_agents.tndp.encoders.summed import SummedEncoder
from bed_agents.tndp.encoders.transformer import TransformerEncoder
from bed_agents.tndp.extensions.action_values import ActionValues
from bed_agents.tndp.extensions.gain_regression import GainRegression
from bed_agents.tndp.extensions.hindsight import Hindsight
from bed_agents.tndp.extensions.late_results import LateResults
from bed_agents.tndp.extensions.points import DrawsPoints
from bed_agents.tndp.heads.arms import ArmOutcomeHead, ArmPolicyHead
from bed_agents.tndp.heads.base import PolicyHead, PredictionHead
from bed_agents.tndp.heads.outcomes import OutcomeHead
from bed_agents.tndp.heads.parameters import EstimateAndParameterHead, ParameterHead, PayoffAndParameterHead
from bed_agents.tndp.heads.points import AnchoredMixtureHead, MixtureHead
from bed_agents.tndp.heads.quantities import EstimateHead, PayoffHead
from bed_agents.tndp.heads.rows import DotProductHead, QueryHead
from bed_agents.tndp.heads.sites import SiteGainHead
from bed_agents.tndp.heads.value import LossRatioValueHead, RelativeValueHead, ValueHead
from bed_agents.tndp.network import Network
from bed_agents.tndp.settings import SETTING_NAMES, Settings, Sizes, aids_used
from bed_agents.tndp.train import Trainer
from bed_envs.core.layout import Layout
from bed_envs.core.task import Brief, Task
from bed_envs.predictors.gaussian.model import Surrogate
from bed_envs.support.errors import BadOption, BedError, check_choice, unknown_name_message

Recipe = dict[str, Any]

# From a task and a preset to settings.

PRESETS: dict[str, Recipe] = {
    "default": {},
    "gpu": dict(batch_size=1024, width=64, feedforward=128, layers=4, bf16=True, compile=True),
    # Appendix B of the TNDP paper. docs/papers.md lists what still differs.
    "paper": dict(layers=6, heads=8, feedforward=128, embedder_depth=4, norm_first=False, relative=False)
    | dict(gae_lambda=1.0, baseline=False, policy_coef=1.0, vf_coef=0.0, warmup=0.0, myopic=0.0)
    | dict(batch_size=16, pool=None, horizon=None)
    | dict(learning_rate=5e-4, ramp=0.0, weight_decay=0.0, max_grad_norm=None),
}

_WHOLE_PROBLEMS: Recipe = dict(pool=None, horizon=None, warmup=0.0, myopic=0.0)
_SUMMED = _WHOLE_PROBLEMS | dict(tokens="summed", layers=0, width=64, weight_decay=0.0)
_SUMMED |= dict(batch_size=128, n_minibatches=4, n_epochs=2, learning_rate=4e-3, muon=True)
_FOR_PAYOFFS = _SUMMED | dict(label_lambda=0.8, policy_coef=0.1, vf_coef=0.2, ent_coef=0.6)
# Every result improves an estimate, so once the head has learned a little, the immediate gain is a good guide.
_FOR_ESTIMATES = _FOR_PAYOFFS | dict(warmup=0.1, myopic=0.7)
_FOR_MANY_ESTIMATES = _SUMMED | dict(tokens="sites", width=160, algo="greedy", policy_coef=0.1, vf_coef=0.02)
_FOR_MANY_ESTIMATES |= dict(learning_rate=0.01)
_FOR_MANY_ESTIMATES |= dict(batch_size=512, n_minibatches=8, n_epochs=1, n_states=16, label_lambda=0.9, gae_lambda=0.8)
_FOR_PARAMETERS = _WHOLE_PROBLEMS | dict(policy_coef=1.0, n_epochs=3)
# Small gains among much noise need large batches. PPO's clipping keeps a long run safe.
_FOR_TREATMENTS = _SUMMED | dict(tokens="arms", width=32, algo="ppo", batch_size=256, n_minibatches=8, n_epochs=1)
_FOR_TREATMENTS |= dict(gae_lambda=0.6, policy_coef=0.2, vf_coef=0.1, ent_coef=0.05)
_FOR_ROWS = _SUMMED | dict(width=32, batch_size=64, gae_lambda=0.7, ent_coef=0.02)
# A cheap result pays only many steps later, which a young value head misses.
_WITH_COSTS: Recipe = dict(gae_lambda=1.0, learning_rate=2e-3)

# Most steps are random at first, so that the head learns what tests mean together before the policy settles.
_Q_LEARNING: Recipe = dict(algo="q", tries=1, explore=0.9, gae_lambda=0.0, ent_coef=0.0, vf_coef=1.0)
_Q_LEARNING |= dict(batch_size=512, n_epochs=1)

# A few numbers decide. Episodes cost little, so each state tries several designs.
_WITH_TRIES: Recipe = dict(tries=4, explore=0.5)
# The whole posterior decides, and takes long to learn. A teacher is ready at once.
_WITH_A_TEACHER: Recipe = dict(teacher=True, myopic=0.9)
# Outcomes decide. The network starts as the rule of the task's own posterior, and corrects it.
_WITH_THE_GP: Recipe = dict(gp_features=True, warmup=0.0, pool=96, learning_rate=2e-3)
_WITH_HINTS: Recipe = dict(hints=True, designs=False)

# Settings that only the paper's transformer has. To give one is to ask for that encoder.
_OF_THE_TRANSFORMER = (
    "tokens",
    "gp_features",
    "layers",
    "heads",
    "feedforward",
    "norm_first",
    "relative",
    "bf16",
    "designs",
)
# Settings that the encoder of sites or that of columns can't use. To give one is to ask for the plain sum.
_OF_THE_SUM = ("layers", "hints", "designs")
_OF_A_POLICY_GRADIENT = ("algo", "baseline", "clip_range", "ent_coef", "explore", "myopic", "teacher")


def make_settings(task: Brief, preset: str = "default", aids: bool | None = None, **overrides: Any) -> Settings:
    """A preset's settings for a task, with any fields overridden.

    With `aids=False` they use no aid, and with `aids=True` whichever ones the task has. By default they use aids only
    where training without them does worse. The `paper` preset uses none.
    """
    check_choice("preset", preset, PRESETS)
    check_choice("aids", aids, [None, True, False])
    for name in overrides:
        if name not in SETTING_NAMES:
            raise BadOption(unknown_name_message("TNDP setting", name, [*SETTING_NAMES, "aids"]))
    defaults = _defaults(task, preset, aids, overrides)
    settings = Settings(**defaults | overrides)
    if aids is False and (used := aids_used(vars(settings))):
        raise BedError(f"{used[0]} is an aid, so it can't be used with aids=False.")
    kind = head_class(settings.head).kind
    changed = [name for name, value in overrides.items() if defaults.get(name) != value]
    check_settings(task, settings, kind, ["head", "algo", *changed])
    check_choice("tokens", settings.tokens, ENCODERS)
    if kind not in ENCODERS[settings.tokens].kinds:
        raise BedError(f"tokens={settings.tokens} has no effect here, on {task.env_id}. It needs another head.")
    return settings


def _defaults(task: Brief, preset: str, aids: bool | None, overrides: Recipe) -> Recipe:
    """The settings that the user has not given, which may depend on those that were."""
    head = overrides.get("head") or _default_head(task, preset, aids, overrides)
    chosen = dict(head=head, stop_logit=False, tokens="landmarks" if traits.is_model(task) else "paper")
    if overrides.get("algo") == "ppo":
        chosen |= dict(n_minibatches=2, n_epochs=2)
    if preset != "paper":
        kind = head_class(head).kind
        chosen |= _recipe(task, kind, overrides)
        is_aided = _is_aided_by_default(task, chosen, overrides) if aids is None else aids
        if is_aided:
            chosen |= _aids(task, kind, chosen)
        plans_alone = not is_aided and kind == "payoffs" and traits.picks_a_few_tests(task)
        if overrides.get("algo", "q" if plans_alone and "tries" not in overrides else None) == "q":
            chosen |= _Q_LEARNING
    if overrides.get("tokens", chosen["tokens"]) != chosen["tokens"]:
        chosen |= dict(layers=2, gp_features=False, hints=False, designs=True)

    if overrides.get("tries") == 1 and chosen.get("algo") != "q":  # a policy gradient can't learn from random designs
        chosen |= dict(explore=0.0)
    if overrides.get("hints") is False:
        chosen |= dict(designs=True)

    of_preset = dict(PRESETS[preset])
    if chosen.get("layers") == 0:  # a sum needs no attention, however large the machine
        of_preset.pop("layers", None)
        of_preset.pop("bf16", None)
    if chosen.get("width", 0) > of_preset.get("width", 0):  # a preset never narrows a network
        of_preset.pop("width", None)
    if task.layout.can_stop:  # it stops by its value, so it needs one
        of_preset.pop("vf_coef", None)
    return chosen | of_preset | (dict(exact_labels=False) if overrides.get("hints") else {})


def _default_head(task: Brief, preset: str, aids: bool | None, overrides: Recipe) -> str:
    """What a TNDP predicts on a task: as little as the decision needs. The paper's predicts outcomes where it can."""
    if preset == "paper" and not traits.is_model(task):
        return "outcomes"
    head = traits.most_direct_prediction(task)
    if head != "treatments" or overrides.get("tokens") == "arms":
        return head
    wants_gp = not traits.has_endless_problems(task) if aids is None else aids
    wants_transformer = any(name in overrides for name in _OF_THE_TRANSFORMER)
    return "outcomes" if wants_gp or wants_transformer else head


def _recipe(task: Brief, kind: str, overrides: Recipe) -> Recipe:
    """What trains a kind of head best with no aid, where that differs from the defaults of `Settings`."""
    if kind == "parameters":
        return _FOR_PARAMETERS | dict(n_minibatches=max(2 * task.layout.horizon // 3, 1))  # of about 48 states each
    if kind == "treatments":
        return _FOR_TREATMENTS
    if kind == "estimates":
        is_many = traits.estimates_many_from_a_pool(task)
        sets_gradient = overrides.get("algo") != "greedy" and overrides.keys() & _OF_A_POLICY_GRADIENT
        return _FOR_MANY_ESTIMATES if _takes("sites", is_many and not sets_gradient, overrides) else _FOR_ESTIMATES
    if kind == "payoffs":
        takes_columns = _takes("columns", traits.has_a_column_for_each_state(task), overrides)
        return _FOR_PAYOFFS | (dict(tokens="columns") if takes_columns else {})
    if traits.has_gp(task) or traits.has_targets(task) or task.layout.continuous:
        return {}
    return _FOR_ROWS | (_WITH_COSTS if task.layout.has_costs else {})


def _takes(tokens: str, suits_task: bool, overrides: Recipe) -> bool:
    """Whether an encoder stands in for the plain sum: it is asked for, or it suits the task and the settings."""
    if "tokens" in overrides:
        return overrides["tokens"] == tokens
    return suits_task and not overrides.keys() & _OF_THE_SUM


def _is_aided_by_default(task: Brief, recipe: Recipe, overrides: Recipe) -> bool:
    """Whether a recipe takes its aids: where training without them does worse, or where one of them is asked for."""
    if head_class(recipe["head"]).kind in ("payoffs", "estimates"):
        asks_for_one = aids_used(overrides) or overrides.get("explore")
        return recipe["tokens"] != "sites" and bool(asks_for_one or traits.picks_a_few_tests(task))
    return not (traits.has_gp(task) and overrides.get("gp_features") is False)


def _aids(task: Brief, kind: str, recipe: Recipe) -> Recipe:
    """What the aids that a task has add to its recipe."""
    if kind == "parameters" and traits.has_likelihood(task):
        return _WITH_A_TEACHER
    if recipe["tokens"] == "sites":
        return dict(tries=_WITH_TRIES["tries"])
    if kind in ("payoffs", "estimates"):
        return _WITH_TRIES | dict(exact_labels=traits.has_exact_posterior(task))
    if kind == "outcomes" and traits.has_gp(task):
        return _WITH_THE_GP
    return _WITH_HINTS if kind == "outcomes" and recipe["tokens"] == "summed" else {}


def sizes_of(task: Any, settings: Settings) -> Sizes:
    """What the network must know of the task beside its layout."""
    sizes, kind = Sizes(), head_class(settings.head).kind
    if kind in ("payoffs", "estimates"):
        sizes = replace(sizes, labels=traits.n_labels(task))
    if settings.tokens == "sites":
        n_sites, n_levels = (sites_and_levels(task.candidates, sizes.labels).amax(0) + 1).tolist()
        sizes = replace(sizes, sites=n_sites, levels=n_levels)
    if traits.is_model(task) and (kind == "parameters" or not traits.has_likelihood(task)):
        sizes = replace(sizes, parameters=task.model.prior.dim, relabellings=len(task.model.prior.relabellings))
    return sizes


# From settings to a network.

HEADS: dict[str, type[PredictionHead]] = {
    "outcomes": OutcomeHead,
    "treatments": ArmOutcomeHead,
    "payoffs": PayoffHead,
    "estimates": EstimateHead,
    "parameters": ParameterHead,
}
_KINDS = tuple(HEADS)
_WITH_PARAMETERS: dict[type[PredictionHead], type[PredictionHead]] = {
    PayoffHead: PayoffAndParameterHead,
    EstimateHead: EstimateAndParameterHead,
}
_VALUE_HEADS = {"payoffs": RelativeValueHead, "treatments": RelativeValueHead, "estimates": LossRatioValueHead}


def register_head(name: str, head: type[PredictionHead]) -> None:
    """Give a name to a prediction head of your own, for `TNDP(..., head=name)`. Do so before loading one too."""
    if not (isinstance(head, type) and issubclass(head, PredictionHead)):
        raise BedError(f"A head must be a subclass of PredictionHead, not {head!r}.")
    check_choice("kind of head", getattr(head, "kind", None), _KINDS)
    if name in _KINDS:
        raise BedError(f"{name!r} is a built-in head, which stored models rely on. Choose another name.")
    HEADS[name] = head


def head_class(name: str) -> type[PredictionHead]:
    """The prediction head of that name."""
    if name not in HEADS:
        raise BadOption(unknown_name_message("head", name, HEADS) + " A head of your own needs register_head first.")
    return HEADS[name]


class Blueprint(NamedTuple):
    """All that shapes a network, and so all that a stored one must record."""

    layout: Layout
    settings: Settings
    sizes: Sizes
    gp: Surrogate | None = None  # whose posterior the encoder reads


def build_network(blueprint: Blueprint) -> Network:
    """A new network."""
    layout, settings, sizes, _ = blueprint
    head = head_class(settings.head)
    if sizes.parameters:
        head = _WITH_PARAMETERS.get(head, head)
    check_choice("tokens", settings.tokens, ENCODERS)
    encoder, policy_class = ENCODERS[settings.tokens].build(blueprint, head)
    prediction_head = head(encoder, sizes)
    policy_head = policy_class(encoder)
    value_head = _VALUE_HEADS.get(head.kind, ValueHead)(encoder, learns_stop=layout.can_stop and settings.stop_logit)
    if encoder.follows_rule:
        prediction_head.start_at_zero()
        policy_head.start_at_zero()
    return Network(encoder, prediction_head, policy_head, value_head)


def _paper(blueprint: Blueprint, head: type[PredictionHead]) -> tuple[Encoder, type[PolicyHead]]:
    layout, settings, _, gp = blueprint
    encoder = TransformerEncoder(layout, settings) if gp is None else GPFeatureEncoder(layout, settings, gp)
    return encoder, QueryHead


def _summed(blueprint: Blueprint, head: type[PredictionHead]) -> tuple[Encoder, type[PolicyHead]]:
    layout, settings, sizes, _ = blueprint
    scores_rows = head.kind == "outcomes" or not layout.continuous
    encoder_class = HintedEncoder if settings.hints else SummedEncoder
    encoder = encoder_class(layout, settings, head.n_features(sizes), scores_rows)
    return encoder, DotProductHead if scores_rows else MixtureHead


def _landmarks(blueprint: Blueprint, head: type[PredictionHead]) -> tuple[Encoder, type[PolicyHead]]:
    return LandmarkEncoder(blueprint.layout, blueprint.settings), AnchoredMixtureHead


def _arms(blueprint: Blueprint, head: type[PredictionHead]) -> tuple[Encoder, type[PolicyHead]]:
    layout, settings, sizes, gp = blueprint
    parts = layout, settings, head.n_features(sizes)
    return ArmEncoder(*parts) if gp is None else GPArmEncoder(*parts, gp), ArmPolicyHead


def _sites(blueprint: Blueprint, head: type[PredictionHead]) -> tuple[Encoder, type[PolicyHead]]:
    layout, settings, sizes, _ = blueprint
    return SiteEncoder(layout, settings, sizes, head.n_features(sizes)), SiteGainHead


def _columns(blueprint: Blueprint, head: type[PredictionHead]) -> tuple[Encoder, type[PolicyHead]]:
    return ColumnEncoder(blueprint.layout, blueprint.settings, head.n_features(blueprint.sizes)), QueryHead


class EncoderEntry(NamedTuple):
    """How to use an encoder."""

    build: Callable[[Blueprint, type[PredictionHead]], tuple[Encoder, type[PolicyHead]]]  # it, and its policy head
    kinds: tuple[str, ...]  # of the prediction heads that can read it


ENCODERS = {  # by the setting `tokens`
    "paper": EncoderEntry(_paper, ("outcomes",)),
    "summed": EncoderEntry(_summed, ("outcomes", "payoffs", "estimates", "parameters")),
    "landmarks": EncoderEntry(_landmarks, ("payoffs", "estimates", "parameters")),
    "arms": EncoderEntry(_arms, ("treatments",)),
    "sites": EncoderEntry(_sites, ("estimates",)),
    "columns": EncoderEntry(_columns, ("payoffs",)),
}


# From settings to a trainer.


def make_trainer(task: Task, network: Network, optimizer: torch.optim.Optimizer, settings: Settings) -> Trainer:
    """The paper's trainer, with the aids and extensions that the settings ask for. Earlier ones override later ones."""
    is_used: dict[type[Trainer], object] = {
        Teacher: settings.teacher,
        ExpectedRewards: settings.hints,
        ExactLabels: settings.exact_labels,
        Tries: settings.tries > 1,
        ActionValues: settings.algo == "q",
        GainRegression: settings.algo == "greedy",
        Hindsight: settings.hindsight_coef,
        LateResults: task.layout.delay and not settings.hints,
        DrawsPoints: task.layout.continuous and not network.policy_head.scores_candidates,
    }
    additions = [addition for addition, used in is_used.items() if used]
    return type("Trainer", (*additions, Trainer), {})(task, network, optimizer, settings)
