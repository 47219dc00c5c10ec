"""A suite's two tracks: what an agent used of its task's model, beyond observations and rewards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import or_
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import BaseModel

import bed_agents.planning.planner  # noqa: F401  # so that the planner's imagined posteriors are there to be counted
from bed_agents.baselines import model_free
from bed_agents.tndp.sb3.algorithm import TNDP
from bed_envs.adapters.meter import Steps, step_budget
from bed_envs.adapters.model_calls import ModelCalls, counting_model_calls
from bed_envs.core.task import Task
from bed_envs.support.files import read_document, to_json, write_atomically

TRACKS = MODEL_FREE, MODEL_ACCESS = "model-free", "model-access"
KIND, VERSION, _FILE = "bed-envs model access", 1, "access.json"
_ENDLESS = 2**62  # steps


class Access(BaseModel):
    """One run's use of the model.

    Attributes:
        training_calls: model calls in training. Each step that showed the belief is one.
        playing_calls: those for each test problem. Each step of an env of the agent's own is one.
        reads_belief: whether it trained with `belief=True`, and so plays with it.
        knows_model: whether the model went into it uncounted, as into a rule's formula or an earlier training's aids.
        drew_truths: whether it learned from the hidden side of simulated problems.
    """

    training_calls: float = 0
    playing_calls: float = 0
    reads_belief: bool = False
    knows_model: bool = False
    drew_truths: bool = False

    @property
    def track(self) -> str:
        """Model-access after any use of the model. Drawn truths alone are marked, and leave a run model-free."""
        return MODEL_ACCESS if self.training_calls or self.playing_calls or self.knows_model else MODEL_FREE

    @classmethod
    def of_agent(cls, agent: Any) -> "Access":
        """What is known of one of the library's agents without counting."""
        if isinstance(agent, TNDP):
            return cls(knows_model=bool(agent.card["aids"]), drew_truths=agent.num_timesteps > 0)
        module = type(agent).__module__
        return cls(knows_model=module.startswith("bed_agents.baselines.") and module != model_free.__name__)

    @classmethod
    def mean(cls, runs: Sequence["Access"]) -> "Access":
        """The mean calls of some runs, and whatever any of them used."""
        training, playing = fmean(run.training_calls for run in runs), fmean(run.playing_calls for run in runs)
        return reduce(or_, runs).model_copy(update={"training_calls": training, "playing_calls": playing})

    def __or__(self, other: "Access") -> "Access":
        """All that either tells of one run."""
        return Access(**{name: max(value, getattr(other, name)) for name, value in self})

    @classmethod
    def kept_in(cls, folder: Path) -> "Access":
        """What a run's folder remembers, since a run that is taken from its folder doesn't train again."""
        return read_document(folder / _FILE, KIND, VERSION, cls) if (folder / _FILE).exists() else cls()

    def keep_in(self, folder: Path) -> None:
        """Add this to what a run's folder remembers."""
        write_atomically(folder / _FILE, to_json(KIND, VERSION, (self | Access.kept_in(folder)).model_dump()))


class Meter(NamedTuple):
    """The steps and the model calls of an agent so far."""

    steps: Steps
    model: ModelCalls

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the model calls inside, as those for a learning curve, from which the agent learns nothing."""
        calls = self.model.calls
        yield
        self.model.calls = calls

    def as_training(self, steps: int = 0) -> Access:
        """The use of the model, if the agent was training. A resumed run's calls are scaled up to all its `steps`."""
        with_belief, taken = self.steps.with_belief, self.steps.taken
        calls = (self.model.calls + with_belief) * (steps / taken if steps > taken > 0 else 1)
        return Access(training_calls=calls, reads_belief=with_belief > 0, drew_truths=self.model.drew_truths)

    def as_playing(self, episodes: int) -> Access:
        """The use of the model, if it was playing so many test problems."""
        return Access(playing_calls=(self.model.calls + self.steps.taken) / episodes)


@contextmanager
def metered(task: Task, budget: int | None = None) -> Iterator[Meter]:
    """Count the steps and the model calls inside. Steps past a `budget` raise `BedError`."""
    with step_budget(budget or _ENDLESS) as steps, counting_model_calls(task) as model:
        yield Meter(steps, model)
