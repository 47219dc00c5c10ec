"""The TNDP agents behind `make_agent`."""

from bed_agents.agent import Agent
from bed_agents.baselines.simple import Random
from bed_agents.tndp.algorithm import TNDP
from bed_agents.tndp.pretrained import find_for
from bed_envs.task import Task


def trained(task: Task, path: str | None = None) -> TNDP:
    """The TNDP at `path`, or the shipped one for the task."""
    return TNDP.load(path or find_for(task, myopic=False), device="cpu").adopt(task)


def myopic(task: Task) -> TNDP:
    """The shipped TNDP that was trained with gamma 0."""
    return trained(task, str(find_for(task, myopic=True)))


def with_random_designs(task: Task, path: str | None = None) -> Agent:
    """Random designs, and a TNDP's prediction head for the decision."""
    agent = Random(task)
    agent.predictor = trained(task, path).predictor
    return agent
