"""A trial with cohorts, late results and a covariate, run from a spreadsheet. In this folder:

bed-suggest cohort_trial.csv --task cohort_trial:CohortTrial-v0 --append
"""

import torch
from torch.distributions import Normal, Uniform

from bed_envs import ModelTask, register_task

RULES = {"old for all": (0, 0), "new if under 60": (40, 60), "new if over 60": (60, 80), "new for all": (40, 80)}


def benefit(theta, age):
    """How much more a patient of this age improves on the new treatment than on the old."""
    return theta["at_60"] + theta["per_decade"] * (age - 60) / 10


def improvement(theta, design):
    """A patient's result. The covariates follow the design's own columns."""
    arm, age = design[..., 0], design[..., 1]
    return Normal(theta["old"] + arm * benefit(theta, age), 4.0)


def mean_benefit(rule, theta):
    """The benefit over all patients, if those of a rule's ages get the new treatment."""
    youngest, oldest = torch.tensor(list(RULES.values()))[rule].unbind(-1)
    return (oldest - youngest) / 40 * benefit(theta, (youngest + oldest) / 2)


def cohorts(horizon=24):
    """The trial. Much is known of the old treatment, and little of the new."""
    prior = {"old": Normal(10.0, 1.0), "at_60": Normal(0.0, 2.0), "per_decade": Normal(0.0, 2.0)}
    patients = dict(candidates={"arm": [0, 1]}, covariates={"age": Uniform(40.0, 80.0)}, repeats=True, horizon=horizon)
    return ModelTask(prior, improvement, utility=mean_benefit, decisions=list(RULES), **patients)


register_task("CohortTrial-v0", cohorts)
