"""Agents by name."""

from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Any

from bed_agents.core.agent import Agent, Unsupported
from bed_envs.adapters.registry import predictor_of, task_of
from bed_envs.core.protocols import Imagines
from bed_envs.support.commands import parse_options
from bed_envs.support.errors import BedError, check_options, unknown_name_message
from bed_envs.support.files import PathLike
from bed_envs.support.importing import import_object
from bed_envs.support.seeding import stream

Builder = str | Callable[..., Any]

# Each name lists its builders; the first whose needs the task meets is used. Text names a module of this package.
_AGENTS: dict[str, list[Builder]] = {
    "random": ["baselines.model_free:Random"],
    "nearest": ["baselines.model_free:Nearest"],
    "planner": ["baselines.model_free:PlannerOrder"],
    "tndp": ["tndp.agents:trained"],
    "tndp-myopic": ["tndp.agents:myopic"],
    "tndp-untrained": ["tndp.agents:untrained"],
    "tndp-rs": ["tndp.agents:with_random_designs"],
    "gp-us": ["baselines.gp:Uncertainty", "baselines.box:WarpedUncertainty", "baselines.box:BoxUncertainty"],
    "gp-dus": ["baselines.gp:DecisionUncertainty"],
    "gp-teig": ["baselines.gp:TargetedInformation"],
    "gp-deig": ["baselines.gp:DecisionInformation"],
    "edug": ["baselines.edug:EDUG"],
    "edug-per-cost": ["baselines.edug:EDUGPerCost"],
    "ei-per-cost": ["baselines.assays:AssayEIPerCost", "baselines.gp:EIPerCost"],
    "kg-star": ["baselines.trial:KGStar"],
    "fixed-size": ["baselines.trial:ArmsInTurn", "baselines.fixed_size:FixedSize"],
    "funnel": ["baselines.assays:Funnel"],
    "eig": ["baselines.edug:ModelEIG", "baselines.information:Information"],
    "ucb": ["baselines.gp:UCB", "baselines.box:BoxUCB"],
    "ei": ["baselines.gp:EI", "baselines.assays:DearOnly", "baselines.box:BoxEI"],
    "pi": ["baselines.gp:PI", "baselines.box:BoxPI"],
    "table-ei": ["baselines.table:TableEI"],
    "botorch": ["baselines.peers:BoTorch"],
    "forest": ["baselines.peers:Forest"],
    "pfns4bo": ["baselines.pfns4bo:PFNs4BO"],
    "pfn-pi": ["tndp.agents:OwnPFN"],
    "binoculars": ["baselines.binoculars:Binoculars"],
    "lookahead": ["baselines.lookahead:Lookahead"],
    "bellman": ["baselines.trial:TrialBellman", "baselines.induction:Induction"],
    "ens": ["baselines.ens:ENS"],
    "threshold": [
        "baselines.exam:Confident",
        "baselines.workup:InformationPerCost",
        "baselines.confidence:ConfidentOfBestArm",
    ],
    "sprt": ["baselines.exam:SPRT"],
    "no-tests": ["baselines.workup:NoTests"],
    "all-tests": ["baselines.workup:AllTests"],
    "fixed-set": ["baselines.workup:FixedSet"],
    "static": ["baselines.contrastive:StaticPlan", "baselines.static_pool:StaticRows"],
    "dad": ["baselines.contrastive:DAD"],
}


def agent_names() -> list[str]:
    """The names that `make_agent` knows."""
    return list(_AGENTS)


def register_agent(name: str, build: Callable[..., Any]) -> None:
    """Give a name to a class or function that takes the task and then keyword options."""
    _AGENTS[name] = [build]


def is_built_in(name: PathLike) -> bool:
    """Whether `make_agent` builds this name, or run folder, with no code of the user's."""
    builders = _AGENTS.get(str(name).partition(":")[0])
    return all(isinstance(builder, str) for builder in builders) if builders else Path(name).exists()


def make_agent(name: PathLike, env: Any, seed: int = 0, device: str = "cpu", **options: Any) -> Any:
    """An agent for `env`, with Stable-Baselines3's `predict`.

    `name` is an agent's name, perhaps with options, as in "binoculars:q=4,pick=sample"; or the path of a run folder or
    saved TNDP; or "module:factory", which is called with the env. `device` is where a TNDP's network runs.
    """
    text, task = str(name), task_of(env)
    if isinstance(predictor := predictor_of(env), Imagines):  # agents that can look ahead with it do so
        task = copy(task)
        task.predictor = predictor
    agent_name, _, option_text = text.partition(":")
    if agent_name in _AGENTS:
        options = parse_options(filter(None, option_text.split(","))) | options
    elif Path(text).exists() or Path(f"{text}.zip").exists():
        agent_name, options = "tndp", {"path": text} | options
    elif option_text and "=" not in option_text:
        return import_object(text)(env, **options)
    else:
        raise BedError(
            unknown_name_message("agent", agent_name, _AGENTS) + " A run folder or module:factory works too."
        )
    unmet_by_builder = []
    for builder in _AGENTS[agent_name]:
        build = import_object(f"bed_agents.{builder}") if isinstance(builder, str) else builder
        missing = [need.description for need in getattr(build, "needs", ()) if not need.is_met(task)]
        if not missing:
            check_options(agent_name, build, options, skip=1)
            agent = build(task, **options)
            if isinstance(agent, Agent):
                agent.stop_coordinate = task.layout.continuous and task.layout.can_stop
                agent.place(device)
                agent.reseed(stream(seed, "agent"))
                if task.layout.delay and isinstance(builder, str) and not agent.reads_pending:
                    return import_object("bed_agents.baselines.believer:Believer")(task, agent)
            return agent
        unmet_by_builder.append(missing)
    fewest = min(map(len, unmet_by_builder))
    closest_needs = dict.fromkeys(missing[0] for missing in unmet_by_builder if len(missing) == fewest)
    raise Unsupported(f"{agent_name} can't run on {task.env_id}: it needs {', or '.join(closest_needs)}.")
