"""Requirements that an agent can place on a task. An agent class lists its own in `needs`."""

from collections.abc import Callable
from typing import NamedTuple

from bed_envs.core.futures import Foresees
from bed_envs.core.mechanistic.task import Mechanistic
from bed_envs.core.protocols import ComparesArms, CountsSuccesses, Imagines, LinksAssays
from bed_envs.core.task import Brief
from bed_envs.predictors.gaussian.model import Surrogate
from bed_envs.predictors.gaussian.warped import Integrates


class Need(NamedTuple):
    """One requirement: its `description` for the error message, and the test of whether a task meets it."""

    description: str
    is_met: Callable[[Brief], bool]


def _can_imagine(task: Brief) -> bool:
    if isinstance(task, Mechanistic):
        return task.model.likelihood is not None
    return not task.layout.result_shape or isinstance(task.predictor, Foresees | Imagines)


IMAGINES = Need("a likelihood, or a predictor that can imagine a result", _can_imagine)
POOL = Need("a pool of candidates", lambda task: not task.layout.continuous)
BOX = Need("continuous actions", lambda task: task.layout.continuous)
HAS_GP = Need("a GP of the outcomes", lambda task: isinstance(task.predictor, Surrogate))
INTEGRAL = Need("an integral to estimate", lambda task: isinstance(task.predictor, Integrates))
TARGET = Need("a decision about one point x*", lambda task: task.layout.context_is_design)
BEST_ARM = Need("a choice of the best treatment", lambda task: isinstance(task.utility, ComparesArms))
RANKING = Need("a ranking of the candidates", lambda task: task.layout.ranks)
COSTS = Need("costs, a budget or a price", lambda task: task.layout.costed)
PRICE = Need("a price, so that it can stop", lambda task: task.layout.can_stop)
TRIAL = Need("a trial with yes/no outcomes", lambda task: isinstance(task.predictor, CountsSuccesses))
TWO_ASSAYS = Need("a cheap assay beside a dear one", lambda task: isinstance(task.predictor, LinksAssays))
MODEL = Need("a mechanistic model, as a ModelTask has", lambda task: isinstance(task, Mechanistic))
PROMPT_RESULTS = Need("results that come at once, with no delay", lambda task: not task.layout.delay)
LIKE_SUBJECTS = Need("subjects who are all alike, with no covariates", lambda task: not task.layout.covariate_dim)
OUTCOMES = Need("a predictor of outcomes, and not of a model's parameters", lambda task: not MODEL.is_met(task))
