from .adapters.registry import env_ids as env_ids
from .adapters.registry import make_task as make_task
from .adapters.registry import register_task as register_task
from .adapters.sb3 import make_vec_env as make_vec_env
from .core.course import Course as Course
from .core.layout import Layout as Layout
from .core.protocols import Predictor as Predictor
from .core.protocols import Results as Results
from .core.simulator import Simulator as Simulator
from .core.state import Belief as Belief
from .core.state import Problem as Problem
from .core.state import State as State
from .core.state import Truth as Truth
from .core.task import Brief as Brief
from .core.task import Task as Task
from .core.utility import Utility as Utility
from .core.vocabulary import Unknowns as Unknowns
from .core.vocabulary import Vocabulary as Vocabulary
from .predictors.gp import GP as GP
from .predictors.particles import CollapseWarning as CollapseWarning
from .predictors.particles import Particles as Particles
from .predictors.table import TableGP as TableGP
from .support.distributions import Censored as Censored
from .support.errors import BedError as BedError
from .tasks.model_task import ModelTask as ModelTask

__version__: str
