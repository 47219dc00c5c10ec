"""Refusing settings that would have no effect on a task, or can't work on it."""

from collections.abc import Collection
from typing import NamedTuple

from bed_agents.tndp import traits
from bed_agents.tndp.settings import Settings
from bed_envs.core.task import Brief
from bed_envs.support.errors import BedError

_ALWAYS_MATTER = ("head", "layers")  # even at their defaults


class _Need(NamedTuple):
    """What some settings need in order to have an effect."""

    settings: list[str]
    is_met: object
    description: str


def check_settings(task: Brief, settings: Settings, kind: str, changed: Collection[str]) -> None:
    """Refuse any of the `changed` settings that has no effect, and settings that can't work. `kind` is the head's."""
    for need in _needs(task, settings, kind):
        for name in sorted({*need.settings} & {*changed}):
            value = getattr(settings, name)
            if not need.is_met and (name in _ALWAYS_MATTER or value != getattr(Settings, name)):
                raise BedError(f"{name}={value} has no effect here, on {task.env_id}. It needs {need.description}.")

    layout = task.layout
    if settings.stop_logit and "stop_logit" in changed:
        raise BedError("stop_logit=True has no effect here: it is for a stock algorithm, and TNDP stops by its value.")
    if kind == "outcomes" and (layout.result_shape or (settings.tokens == "summed" and traits.has_targets(task))):
        raise BedError('head="outcomes" needs results of one number, and with summed tokens a decision about rows.')
    if (settings.algo == "greedy") != (settings.tokens == "sites"):
        raise BedError('algo="greedy" and tokens="sites" need each other. They are for estimates from a fixed pool.')
    if settings.tokens == "sites" and not traits.has_fixed_pool(task):
        raise BedError(
            f'tokens="sites" needs a ModelTask with at most {traits.LARGEST_FIXED_POOL:,} candidates, '
            "no harm, and results of one number."
        )
    if settings.tokens == "columns" and not traits.has_a_column_for_each_state(task):
        raise BedError('tokens="columns" needs a pool whose designs have the same columns as the context.')
    if layout.can_stop and not settings.vf_coef:
        raise BedError("With a price TNDP stops by its value, so vf_coef must be above 0.")
    n_steps = min(settings.horizon or layout.horizon, layout.horizon)
    if not layout.costed and not layout.repeats and n_steps > (settings.pool or layout.horizon):
        raise BedError(f"The training horizon is above pool={settings.pool}. Raise pool, or lower the horizon setting.")


def _needs(task: Brief, settings: Settings, kind: str) -> list[_Need]:
    is_paper, is_summed = settings.tokens == "paper", settings.tokens == "summed"
    reads_gp = is_paper or settings.tokens == "arms"
    possible_kinds = traits.most_direct_prediction(task), traits.most_general_prediction(task)
    is_plain_pool = not (task.layout.continuous or traits.is_model(task))
    has_drawn_labels = kind in ("payoffs", "estimates") and not settings.exact_labels
    can_learn_q = not (task.layout.continuous or settings.tries > 1 or settings.teacher)
    has_time_to_teach = settings.myopic > settings.warmup
    return [
        _Need(["head"], kind in possible_kinds, "another task"),
        _Need(["layers"], settings.tokens not in ("arms", "sites", "columns"), "an encoder with attention"),
        _Need(["gp_features"], traits.has_gp(task) and reads_gp, "paper or arms tokens, and a task with a GP"),
        _Need(["relative"], is_paper, "paper tokens"),
        _Need(["hints"], is_summed and is_plain_pool, "summed tokens, and a pool that is no ModelTask"),
        _Need(["heads", "feedforward", "norm_first", "bf16"], settings.layers, "layers of attention"),
        _Need(
            ["exact_labels"],
            traits.has_exact_posterior(task) and not settings.hints,
            "an exact posterior, and no hints",
        ),
        _Need(["label_lambda"], has_drawn_labels, "labels that are drawn"),
        _Need(["hindsight_coef"], task.layout.ranks, "a ranking"),
        _Need(["teacher"], traits.has_likelihood(task) and has_time_to_teach, "a likelihood, and myopic > warmup"),
        _Need(["explore"], settings.tries > 1 or settings.algo == "q", 'tries above 1, or algo="q"'),
        _Need(["algo"], settings.algo != "q" or can_learn_q, "a pool, one design in each state, and no teacher"),
        _Need(["policy_coef", "baseline"], settings.algo != "q", "a policy gradient"),
        _Need(["baseline", "ent_coef", "explore", "myopic"], settings.algo != "greedy", "a policy gradient"),
        _Need(["clip_range"], settings.algo == "ppo", 'algo="ppo"'),
        _Need(["myopic", "gae_lambda"], settings.gamma or settings.teacher, "gamma above 0"),
        _Need(["pool"], traits.draws_smaller_pools(task), "a task that can draw smaller pools"),
    ]
