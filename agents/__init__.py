"""Agents for the environments of `bed_envs`: TNDP, the baselines, and ask/tell on your own table."""

from typing import TYPE_CHECKING

from bed_envs import lazy

if TYPE_CHECKING:
    from bed_agents.agent import Agent, PoolAgent, Unsupported
    from bed_agents.experiment import Experiment
    from bed_agents.registry import agent_names, make_agent, register_agent
    from bed_agents.tndp.algorithm import TNDP
    from bed_agents.tndp.policies import TNDPPolicy, TNDPQPolicy

__all__ = [
    "TNDP",
    "Agent",
    "Experiment",
    "PoolAgent",
    "TNDPPolicy",
    "TNDPQPolicy",
    "Unsupported",
    "agent_names",
    "make_agent",
    "register_agent",
]
__getattr__ = lazy.exports(
    __name__,
    {
        "agent": ["Agent", "PoolAgent", "Unsupported"],
        "experiment": ["Experiment"],
        "registry": ["agent_names", "make_agent", "register_agent"],
        "tndp.algorithm": ["TNDP"],
        "tndp.maskable": ["MaskableTNDPPolicy"],  # needs sb3-contrib, so it is not in __all__
        "tndp.policies": ["TNDPPolicy", "TNDPQPolicy"],
    },
)
