"""What an agent may need of a task. An agent class lists these in `needs`."""

from collections.abc import Callable
from typing import NamedTuple

from bed_envs.predictors.gp import GP
from bed_envs.predictors.panel import Panel
from bed_envs.predictors.warped import WarpedGP
from bed_envs.task import Task
from bed_envs.utilities import BestArm


class Need(NamedTuple):
    """A description for the error message, and the test."""

    description: str
    is_met: Callable[[Task], bool]


POOL = Need("a pool of candidates", lambda task: not task.layout.continuous)
BOX = Need("continuous actions", lambda task: task.layout.continuous)
HAS_GP = Need("a GP of the outcomes", lambda task: isinstance(task.predictor, GP))
PANEL = Need("a panel of yes/no tests", lambda task: isinstance(task.predictor, Panel))
INTEGRAL = Need("an integral to estimate", lambda task: isinstance(task.predictor, WarpedGP))
TARGET = Need("a decision about one point x*", lambda task: task.layout.context_is_design)
BEST_ARM = Need("a choice of the best treatment", lambda task: isinstance(task.utility, BestArm))
RANKING = Need("a ranking of the candidates", lambda task: task.layout.k > 0)
