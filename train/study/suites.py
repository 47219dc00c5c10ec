"""The benchmark's suites. A released version never changes: another task, budget or anchor is a new version."""

from dataclasses import dataclass, field
from typing import Any

from torch.distributions import Beta, Distribution

from bed_envs.support.errors import check_choice
from bed_train.study.panels import parity_panel, subtype_panel

SEEDS = 0, 1, 2
PROBLEM_SEED = 7177  # not the default of `compare`, so that nobody tunes on the test problems by chance


@dataclass(frozen=True, kw_only=True)
class SuiteTask:
    """A task, and the test problems that every agent plays.

    Attributes:
        id: the env's.
        episodes: the number of test problems.
        batch: how many are drawn together, which is part of what fixes them.
        best: the stored baseline whose score is 1: the optimum, or else the best that was known.
        env_kwargs: its options.
        shift: another prior for the test problems' truth, which no agent is told.
        by_posterior: whether an episode is scored by the utility that the task's own posterior expects. Where that has
            the true prior, it has the realised utility's mean and far less noise.
        hard: whether it is of the hard tier, which is meant to be beyond today's model-free methods.
    """

    id: str
    episodes: int
    batch: int
    best: str
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    shift: Distribution | None = None
    by_posterior: bool = False
    hard: bool = False


@dataclass(frozen=True, kw_only=True)
class Suite:
    """Tasks by name, and what they share.

    Attributes:
        steps: of training, on each task.
        zero: the stored baseline whose score is 0.
        has_tracks: whether model-free agents are ranked apart from those with model access.
        validation_episodes: for each point of a learning curve, unless a study says otherwise.
    """

    name: str
    steps: int
    zero: str
    tasks: dict[str, SuiteTask]
    has_tracks: bool = False
    validation_episodes: int = 100


PLANNING = Suite(
    name="planning-v1",
    steps=100_000,
    zero="edug",
    tasks={
        "diagnosis": SuiteTask(id="Diagnosis-v0", episodes=4000, batch=250, best="bellman"),
        "panels": SuiteTask(id="Panels-v0", episodes=4000, batch=250, best="bellman"),
        "workup": SuiteTask(id="Workup-v0", episodes=4000, batch=250, best="bellman"),
        "exam": SuiteTask(id="Exam-v0", episodes=4000, batch=4000, best="lookahead"),
        "trial-prices": SuiteTask(
            id="Trial-v0",
            env_kwargs={"price": (0.0005, 0.01)},
            episodes=2000,
            batch=2000,
            best="bellman",
        ),
        "trial-shifted": SuiteTask(
            id="Trial-v0", env_kwargs={"n_arms": 3}, shift=Beta(1 / 3, 1.0), episodes=2000, batch=2000, best="bellman"
        ),
    },
)
DESIGN = Suite(
    name="design-v1",
    steps=100_000,
    zero="random",
    tasks={
        "regression": SuiteTask(id="TargetedRegression-v0", episodes=1000, batch=50, best="gp-teig"),
        "treatment": SuiteTask(id="DecisionAL-v0", episodes=500, batch=50, best="gp-deig"),
        "top-k": SuiteTask(id="TopK-v0", episodes=200, batch=50, best="edug"),
        "location": SuiteTask(id="LocationFinding-v0", episodes=100, batch=20, best="edug"),
        "ces": SuiteTask(id="CES-v0", episodes=100, batch=20, best="edug"),
        "discounting": SuiteTask(id="Discounting-v0", episodes=400, batch=20, best="edug"),
        "dosing": SuiteTask(id="Dosing-v0", episodes=200, batch=20, best="edug"),
    },
)
PLANNING_2 = Suite(
    name="planning-v2",
    steps=1_000_000,
    has_tracks=True,
    validation_episodes=1000,
    zero="edug",
    tasks={
        "diagnosis": SuiteTask(id="Diagnosis-v0", episodes=1000, batch=250, best="bellman", by_posterior=True),
        "workup": SuiteTask(id="Workup-v0", episodes=1000, batch=250, best="bellman", by_posterior=True),
        "exam": SuiteTask(id="Exam-v0", episodes=18_000, batch=1000, best="sprt", by_posterior=True),
        "trial-prices": SuiteTask(
            id="Trial-v0",
            env_kwargs={"price": (0.0005, 0.01)},
            episodes=12_000,
            batch=2000,
            best="bellman",
            by_posterior=True,
        ),
        "trial-shifted": SuiteTask(
            id="Trial-v0",
            env_kwargs={"n_arms": 3},
            shift=Beta(1 / 3, 1.0),
            episodes=4000,
            batch=2000,
            best="bellman",
        ),
        "priced": SuiteTask(
            id="DecisionALPriced-v0",
            episodes=2500,
            batch=50,
            best="threshold",
            by_posterior=True,
        ),
        "panels": SuiteTask(
            id="Panels-v0",
            episodes=3000,
            batch=250,
            best="bellman",
            by_posterior=True,
        ),
        "screening": SuiteTask(
            id="Screening-v0",
            env_kwargs={"n_candidates": 50, "cheap_cost": 0.1},
            episodes=14_000,
            batch=250,
            best="funnel",
            hard=True,
        ),
        "subtypes": SuiteTask(
            id="Diagnosis-v0",
            env_kwargs=subtype_panel(),
            episodes=1000,
            batch=250,
            best="bellman",
            by_posterior=True,
            hard=True,
        ),
        "parity": SuiteTask(
            id="Diagnosis-v0",
            env_kwargs=parity_panel(),
            episodes=1000,
            batch=250,
            best="bellman",
            by_posterior=True,
            hard=True,
        ),
    },
)
SUITES = [PLANNING, DESIGN, PLANNING_2]  # oldest first


def suite_named(name: str) -> Suite:
    """The suite of this version, such as "planning-v1". A name without a version is the newest."""
    named = {suite.name.rpartition("-v")[0]: suite for suite in SUITES} | {suite.name: suite for suite in SUITES}
    check_choice("suite", name, named)
    return named[name]
