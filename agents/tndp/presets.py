"""The settings that suit a task, by its traits and a preset. `parts.py` builds what they name."""

from typing import Any

from bed_agents.tndp import traits
from bed_agents.tndp.checks import check_settings
from bed_agents.tndp.parts import ENCODERS, head_class
from bed_agents.tndp.settings import SETTING_NAMES, Settings, aids_used
from bed_envs.core.task import Brief
from bed_envs.support.errors import BadOption, BedError, check_choice, unknown_name_message

Recipe = dict[str, Any]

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
    # The transformer starts as the GP's rule. The arms' encoder can read the GP too, and learns better when to stop.
    starts_as_gp = (aids and not task.layout.can_stop) if traits.has_endless_problems(task) else aids is not False
    wants_transformer = any(name in overrides for name in _OF_THE_TRANSFORMER)
    return "outcomes" if starts_as_gp or wants_transformer else head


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
    kind = head_class(recipe["head"]).kind
    if kind == "treatments":
        return False
    if kind in ("payoffs", "estimates"):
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
    if traits.has_gp(task) and kind in ("outcomes", "treatments"):
        return _WITH_THE_GP if kind == "outcomes" else dict(gp_features=True)
    return _WITH_HINTS if kind == "outcomes" and recipe["tokens"] == "summed" else {}
