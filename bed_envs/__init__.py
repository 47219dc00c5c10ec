"""Gymnasium environments for decision-aware Bayesian experimental design. Importing this package registers them.

Shapes, in every docstring of the project: B problems, C history rows, N candidates, D design columns, G context
columns, M targets, K arms (treatments), S hyperparameter draws, T steps.
"""

from typing import TYPE_CHECKING

from bed_envs import lazy
from bed_envs.errors import BedError
from bed_envs.registry import env_ids, make_task, register_task

if TYPE_CHECKING:
    from bed_envs.predictors.gp import GP
    from bed_envs.sb3 import make_vec_env
    from bed_envs.simulator import Simulator
    from bed_envs.state import Belief, Layout, Predictor, Problem, State, Truth
    from bed_envs.task import Task
    from bed_envs.utilities import Utility

__version__ = "0.1.0"
__all__ = [
    "GP",
    "BedError",
    "Belief",
    "Layout",
    "Predictor",
    "Problem",
    "Simulator",
    "State",
    "Task",
    "Truth",
    "Utility",
    "env_ids",
    "make_task",
    "make_vec_env",
    "register_task",
]
__getattr__ = lazy.exports(
    __name__,
    {
        "predictors.gp": ["GP"],
        "sb3": ["make_vec_env"],
        "simulator": ["Simulator"],
        "state": ["Belief", "Layout", "Predictor", "Problem", "State", "Truth"],
        "task": ["Task"],
        "utilities": ["Utility"],
    },
)

register_task("TargetedRegression-v0", "bed_envs.tasks.targeted_regression:TargetedRegression")
register_task("DecisionAL-v0", "bed_envs.tasks.decision_al:DecisionAL")
register_task("Diagnosis-v0", "bed_envs.tasks.diagnosis:Diagnosis")
register_task("TopK-v0", "bed_envs.tasks.top_k:TopK")
register_task("TopKMixed-v0", "bed_envs.tasks.top_k_mixed:TopKMixed")
register_task("TopKHPO-v0", "bed_envs.tasks.hpo:TopKHPO")
register_task("TopKRoutes-v0", "bed_envs.tasks.routes:TopKRoutes")
register_task("Table-v0", "bed_envs.tasks.table:table_task")
register_task("BayesOpt-v0", "bed_envs.tasks.bayes_opt:BayesOpt")
register_task("Quadrature-v0", "bed_envs.tasks.quadrature:Quadrature")
