"""Gymnasium environments for decision-aware Bayesian experimental design. Importing this package registers them.

Shapes, in every docstring of the project: B problems, C history rows, N candidates, D design columns, G context
columns, M targets, K arms (treatments), S hyperparameter draws, T steps.
"""

import lazy_loader

from bed_envs.adapters.registry import register_task

__version__ = "0.4.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_task("TargetedRegression-v0", "bed_envs.tasks.targeted_regression:TargetedRegression")
register_task("DecisionAL-v0", "bed_envs.tasks.decision_al:DecisionAL")
register_task("DecisionALPriced-v0", "bed_envs.tasks.decision_al_priced:DecisionALPriced")
register_task("Diagnosis-v0", "bed_envs.tasks.diagnosis:Diagnosis")
register_task("TopK-v0", "bed_envs.tasks.top_k:TopK")
register_task("TopKMixed-v0", "bed_envs.tasks.top_k_mixed:TopKMixed")
register_task("TopKMixed-v1", "bed_envs.tasks.top_k_tables:TopKTables")
register_task("TopKHPO-v0", "bed_envs.tasks.hpo:TopKHPO")
register_task("TopKRoutes-v0", "bed_envs.tasks.routes:TopKRoutes")
register_task("Table-v0", "bed_envs.tasks.table:table_task")
register_task("Table-v1", "bed_envs.tasks.table_v1:modelled_table_task")
register_task("BayesOpt-v0", "bed_envs.tasks.bayes_opt:BayesOpt")
register_task("Quadrature-v0", "bed_envs.tasks.quadrature:Quadrature")
register_task("Trial-v0", "bed_envs.tasks.trial:Trial")
register_task("Screening-v0", "bed_envs.tasks.screening:Screening")
register_task("LocationFinding-v0", "bed_envs.tasks.location_finding:LocationFinding")
register_task("CES-v0", "bed_envs.tasks.ces:CES")
register_task("Discounting-v0", "bed_envs.tasks.discounting:Discounting")
register_task("Dosing-v0", "bed_envs.tasks.dosing:Dosing")
register_task("Exam-v0", "bed_envs.tasks.exam:Exam")
register_task("Workup-v0", "bed_envs.tasks.workup:Workup")
register_task("Search-v0", "bed_envs.tasks.search:Search")
register_task("Panels-v0", "bed_envs.tasks.panels:Panels")
