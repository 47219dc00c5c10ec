"""The rows of the leaderboard that are run from here, in the order of running: the cheapest and most telling first.

The other stored rows are of agents that have not changed since they were run. Their files say how they were made.
"""

from dataclasses import dataclass, field
from typing import Any

from bed_envs.adapters.registry import make_task
from bed_train.study.suites import DESIGN, PLANNING, PLANNING_2, Suite

Options = dict[str, Any]  # of training, as in a study's `[train.NAME]`
_TNDP_UPDATES, _TNDP_BATCH = 150, 128  # at planning-v1's small budget, the batch is cut to give so many updates


@dataclass(frozen=True)
class Row:
    """One baseline of one suite.

    Attributes:
        name: the row's. For an agent that needs no training, it is also the agent's.
        given: for such an agent, its name with options, on the tasks that need any.
        parts: for such an agent, how many runs share a task's batches, where one would take hours.
        options: those of training, on every task. None for an agent that needs none.
        settings: the further options among which tuning chooses one for each task.
        revision: raised when the agent changes, so that the row is run again.
    """

    suite: Suite
    name: str
    given: dict[str, str] = field(default_factory=dict)
    parts: dict[str, int] = field(default_factory=dict)
    options: Options | None = None
    settings: tuple[Options, ...] = ()
    revision: int = 0

    def agent(self, task: str, setting: Options) -> str | Options:
        """The name of the agent on a task, or its training options under a tuned `setting`."""
        if self.options is None:
            return self.given.get(task, self.name)
        return self.options | setting

    def is_anchor(self, task: str) -> bool:
        """Whether its score on a task is the 0 or the 1 of the scale."""
        return self.name in (self.suite.zero, self.suite.tasks[task].best)


class UntunedTNDP(Row):
    """TNDP's default recipe, with a batch small enough for a small budget."""

    def agent(self, task: str, setting: Options) -> Options:
        """The training options on a task."""
        table = self.suite.tasks[task]
        horizon = make_task(table.id, **table.env_kwargs).layout.horizon
        return {"batch_size": min(self.suite.steps // (_TNDP_UPDATES * horizon), _TNDP_BATCH), **(self.options or {})}


# Each learner of planning-v2 and design-v1 has three settings to choose among.
_SET_PPO = {"function": "examples.set_ppo:train"}
_SET_PPO_SETTINGS = (
    {"learning_rate": 3e-3, "ent_coef": 0.2},  # the example's defaults: the best one setting for all tasks
    {"learning_rate": 3e-3, "ent_coef": 0.05},
    {"learning_rate": 1e-3, "ent_coef": 0.02},
)
_MASKABLE_PPO = {
    "algorithm": "MaskablePPO",
    "n_envs": 256,
    "n_steps": 16,
    "batch_size": 512,
    "n_epochs": 3,
    "gamma": 1.0,
}
_MLP_SETTINGS = (
    {"learning_rate": 2e-3, "ent_coef": 0.03, "gae_lambda": 0.8, "normalize": True},
    {"learning_rate": 2e-3, "ent_coef": 0.1, "gae_lambda": 0.95, "normalize": True},
    {"learning_rate": 2e-3, "ent_coef": 0.02, "gae_lambda": 0.8},
)
_WITH_BELIEF = {"env_kwargs": {"belief": True}}
_TNDP_SETTINGS = ({}, {"batch_size": 48}, {"batch_size": 48, "learning_rate": 1.5e-3})
_SHORT_TNDP_SETTINGS = ({"batch_size": 64}, {"batch_size": 16}, {"batch_size": 16, "learning_rate": 1.5e-3})
_PPO = {"algorithm": "PPO", "n_envs": 20, "n_steps": 50, "batch_size": 250, "n_epochs": 4, "gamma": 1.0}
_AIDED, _UNAIDED = {"aids": True}, {"aids": False}

ROWS = [
    # The anchors of planning-v2, and the quick rules. Those of DecisionALPriced-v0 were tuned by results/priced.py.
    Row(PLANNING_2, "edug"),
    Row(PLANNING_2, "bellman"),
    Row(PLANNING_2, "sprt"),
    Row(PLANNING_2, "funnel", {"screening": "funnel:share=0.4,optimism=2"}),
    Row(PLANNING_2, "threshold", {"priced": "threshold:confidence=0.767"}),
    Row(PLANNING_2, "random"),
    Row(PLANNING_2, "kg-star"),
    Row(PLANNING_2, "fixed-size", {"priced": "fixed-size:size=18"}),
    *(Row(PLANNING, name) for name in ("bellman", "fixed-size", "kg-star", "sprt", "threshold")),
    *(Row(DESIGN, name) for name in ("nearest", "ei", "gp-teig", "gp-deig")),
    # The stock learners.
    Row(PLANNING_2, "set-ppo", options=_SET_PPO | _SET_PPO_SETTINGS[0]),
    Row(PLANNING_2, "set-ppo-tuned", options=_SET_PPO, settings=_SET_PPO_SETTINGS),
    Row(PLANNING_2, "maskable-ppo", options=_MASKABLE_PPO, settings=_MLP_SETTINGS),
    Row(PLANNING_2, "maskable-ppo-belief", options=_MASKABLE_PPO | _WITH_BELIEF, settings=_MLP_SETTINGS),
    Row(DESIGN, "ppo-mlp", options=_PPO, settings=_MLP_SETTINGS),
    # The planners, which are slow. An anchor's scores stay, so one whose agent has changed gets a second row.
    Row(DESIGN, "edug-0.4", dict.fromkeys(DESIGN.tasks, "edug")),
    Row(PLANNING, "lookahead-0.4", dict.fromkeys(PLANNING.tasks, "lookahead")),
    Row(PLANNING_2, "lookahead", parts={"exam": 6, "priced": 10, "screening": 14}),
    # TNDP.
    Row(PLANNING_2, "tndp-unaided", options=_UNAIDED, settings=_TNDP_SETTINGS),
    Row(PLANNING_2, "tndp", options=_AIDED, settings=_TNDP_SETTINGS),
    Row(PLANNING, "tndp-untrained", revision=1),
    UntunedTNDP(PLANNING, "tndp-unaided", options=_UNAIDED, revision=1),
    UntunedTNDP(PLANNING, "tndp", options=_AIDED, revision=1),
    Row(DESIGN, "tndp-untrained", revision=1),
    Row(DESIGN, "tndp", options=_AIDED, settings=_SHORT_TNDP_SETTINGS, revision=1),
]
