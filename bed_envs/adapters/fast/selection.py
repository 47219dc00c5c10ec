"""Which kernels stand in for a task's predictor, utility and metrics, if any may.

A kernel repeats what the library's own code does. So it is found by a part's exact type, and is used only while the
methods that it stands in for are still the library's.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from bed_envs.adapters.fast.metrics import MetricsKernel, lead, no_metrics, regret
from bed_envs.adapters.watch import is_ours
from bed_envs.core.charges import Charges
from bed_envs.core.constraints import PoolConstraints
from bed_envs.core.costs import CostModel, NoCosts
from bed_envs.core.layout import Layout
from bed_envs.core.simulator import Simulator
from bed_envs.core.state import State
from bed_envs.core.task import Task
from bed_envs.predictors.conjugate.beta import BetaRates
from bed_envs.predictors.conjugate.fast_beta import beta_posteriors
from bed_envs.predictors.enumerated import fast_weights
from bed_envs.predictors.enumerated.ability import Ability
from bed_envs.predictors.enumerated.panel import Panel
from bed_envs.predictors.enumerated.profiles import LatentClassModel
from bed_envs.predictors.enumerated.shown_panel import ShownPanel
from bed_envs.predictors.gaussian.fast_gp import gp_posteriors
from bed_envs.predictors.gaussian.model import GP
from bed_envs.support.kernels import NoKernel, PosteriorFactory, UtilityKernel
from bed_envs.tasks.ranking import Ranking
from bed_envs.tasks.trial import Trial
from bed_envs.utilities import BestArm, BestPayoff, LogScore, TopObserved, TopPredicted
from bed_envs.utilities.fast_best_arm import assess_best_arm
from bed_envs.utilities.fast_log_score import assess_log_score
from bed_envs.utilities.fast_payoff import assess_payoff
from bed_envs.utilities.fast_ranking import assess_top_observed, assess_top_predicted

PredictorKernel = Callable[[Any, Layout, State, Tensor], list[PosteriorFactory]]

PREDICTOR_KERNELS: dict[type, PredictorKernel] = {
    GP: gp_posteriors,
    BetaRates: beta_posteriors,
    Panel: fast_weights.panel_posteriors,
    ShownPanel: fast_weights.shown_panel_posteriors,
    Ability: fast_weights.ability_posteriors,
    LatentClassModel: fast_weights.profile_posteriors,
}
UTILITY_KERNELS: dict[type, UtilityKernel] = {
    BestArm: assess_best_arm,
    BestPayoff: assess_payoff,
    LogScore: assess_log_score,
    TopPredicted: assess_top_predicted,
    TopObserved: assess_top_observed,
}
_STEP_CLASSES = (Simulator, PoolConstraints, CostModel, NoCosts, Charges)  # whose work `FastEpisode` repeats
_STEP_METHODS = ("observe", "report")  # of a task, likewise
_UNSUPPORTED = {
    "continuous": "the designs are points of a box",
    "restricted": "the task has a rule `allowed`",
    "has_harm": "the designs do harm",
    "result_shape": "a result is several numbers",
    "exact_results": "the results are kept in float64",
    "delay": "the results come late",
    "covariate_dim": "each step has a subject with covariates",
}


class Kernels(NamedTuple):
    """All that the fast path needs for one task and one predictor."""

    predictor: PredictorKernel | None  # None if the utility needs no belief
    utility: UtilityKernel
    metrics: MetricsKernel


def select_kernels(task: Task, predictor: Any) -> Kernels:
    """The kernels for a task under `predictor`. It raises `NoKernel` if they might not give the simulator's answers."""
    _check_layout(task.layout)
    utility_kernel = _kernel_of(task.utility, UTILITY_KERNELS, "utility")
    predictor_kernel = _kernel_of(predictor, PREDICTOR_KERNELS, "predictor") if task.utility.needs_belief else None
    if isinstance(task.utility, TopPredicted) and not task.layout.ranks:
        raise NoKernel("the utility names the best rows, and the task's Layout lacks k")
    for name in _STEP_METHODS:
        if not issubclass(Task, _definer(task, name)):
            raise NoKernel(f"the task overrides `{name}`")
    for kind in _STEP_CLASSES:
        _check_unpatched(kind)
    return Kernels(predictor_kernel, utility_kernel, _metrics_kernel(task, predictor))


def is_built_from_kernels(task: Task) -> bool:
    """Whether the task's own predictor and utility are of kinds that have kernels, whichever path an env takes."""
    has_predictor = isinstance(task.predictor, tuple(PREDICTOR_KERNELS))
    return has_predictor and isinstance(task.utility, tuple(UTILITY_KERNELS)) and not task.layout.continuous


def parts_to_watch(task: Task, predictor: Any) -> list[Any]:
    """The objects and classes whose change may spoil the choice of kernels, or the problems that were drawn ahead.

    `predictor` is the env's own, or None. One with no kernel is left out, since it may change itself at every call.
    """
    if not isinstance(task.utility, tuple(UTILITY_KERNELS)) or task.layout.continuous:
        return []
    parts = [task.utility, task.predictor, predictor]
    return [task, *(part for part in parts if type(part) in UTILITY_KERNELS | PREDICTOR_KERNELS), *_STEP_CLASSES]


def _check_layout(layout: Layout) -> None:
    for field, reason in _UNSUPPORTED.items():
        if getattr(layout, field):
            raise NoKernel(reason)
    if layout.shares_costs and (layout.repeats or not layout.costed):
        raise NoKernel("rows that share costs can be repeated, or have no costs")


def _kernel_of(part: Any, kernels: dict[type, Any], role: str) -> Any:
    if type(part) not in kernels:
        raise NoKernel(f"the {role} {type(part).__name__} has no kernel")
    _check_unpatched(part)
    return kernels[type(part)]


def _metrics_kernel(task: Task, predictor: Any) -> MetricsKernel:
    definer = _definer(task, "metrics")
    if definer is Task:
        return no_metrics
    if definer is Ranking and isinstance(task.utility, TopPredicted):
        return regret
    if definer is Trial and type(predictor) is type(task.predictor) is BetaRates and task.utility.needs_belief:
        _check_unpatched(task.predictor)  # `Trial.metrics` asks the task's own
        return lead
    raise NoKernel("the task's `metrics` have no kernel")


def _definer(part: Any, name: str) -> type:
    """The class that defines a method of an object or a class. It raises `NoKernel` if the method was patched."""
    kind = part if isinstance(part, type) else type(part)
    definer = next((base for base in kind.__mro__ if name in vars(base)), None)
    if definer is None or (part is not kind and name in vars(part)):
        raise NoKernel(f"`{kind.__name__}.{name}` is patched on the instance")
    if is_ours(definer.__module__) and not _is_original(vars(definer)[name], f"{definer.__qualname__}.{name}"):
        raise NoKernel(f"`{definer.__name__}.{name}` is patched")
    return definer


def _check_unpatched(part: Any) -> None:
    """Raise `NoKernel` if any method of one of the library's objects or classes has been patched."""
    kind = part if isinstance(part, type) else type(part)
    for name in _method_names(base for base in kind.__mro__ if is_ours(base.__module__)):
        _definer(part, name)


def _method_names(classes: Iterable[type]) -> Iterator[str]:
    """The names of the callable attributes. Of the special ones, `dataclass` writes all but `__call__`."""
    for kind in classes:
        for name, member in vars(kind).items():
            is_method = callable(member) or isinstance(member, classmethod)
            if is_method and (name == "__call__" or not name.startswith("__")):
                yield name


def _is_original(method: Any, qualified_name: str) -> bool:
    """Whether a method is the library's function of that name, with no wrapper but the library's and torch's."""
    function = method.__func__ if isinstance(method, classmethod | staticmethod) else method
    while inspect.isfunction(function):
        module = function.__globals__.get("__name__", "")  # `functools.wraps` copies `__module__`, but not this
        if not hasattr(function, "__wrapped__"):
            return is_ours(module) and function.__qualname__ == qualified_name
        if not (is_ours(module) or module.startswith("torch.")):
            return False
        function = function.__wrapped__
    return False
