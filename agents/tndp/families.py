"""Which network and which collector a TNDP's settings call for."""

from collections.abc import Callable

from bed_agents.tndp.model.inputs import Inputs
from bed_agents.tndp.model.network import Network, Outputs
from bed_agents.tndp.model.planner import Planner
from bed_agents.tndp.options import Settings
from bed_agents.tndp.training.planning import PlanningCollector
from bed_agents.tndp.training.rollout import Collector
from bed_envs.core.layout import Layout
from bed_envs.core.task import Task
from bed_envs.predictors.gp.model import Surrogate


def make_network(layout: Layout, settings: Settings, gp: Surrogate | None) -> Network:
    """A new network."""
    return (Planner if settings.outlook else Network)(layout, settings, gp)


def make_collector(task: Task, network: Network, acting: Callable[[Inputs], Outputs]) -> Collector:
    """What plays a network's training episodes. `acting` is the network itself, or its compiled form."""
    return (PlanningCollector if network.featuriser.settings.outlook else Collector)(task, network.featuriser, acting)
