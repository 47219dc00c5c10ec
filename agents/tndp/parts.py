"""From settings to a network and a trainer. No other file knows every encoder, head, aid and extension."""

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
from bed_agents.tndp.settings import Settings, Sizes
from bed_agents.tndp.train import Trainer
from bed_envs.core.layout import Layout
from bed_envs.core.task import Task
from bed_envs.predictors.gaussian.model import Surrogate
from bed_envs.support.errors import BadOption, BedError, check_choice, unknown_name_message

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
