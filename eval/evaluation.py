"""The problems and the agents of a comparison, and playing each agent through the problems a batch at a time."""

import json
import os
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn

from bed_agents.core.agent import Agent
from bed_agents.core.external import as_agent
from bed_agents.core.registry import is_built_in, make_agent
from bed_envs import __version__
from bed_envs.adapters.belief import shows_belief
from bed_envs.adapters.registry import predictor_of, task_of
from bed_envs.adapters.wrappers import skipped_wrappers
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import Problem
from bed_envs.core.task import Task
from bed_envs.support.devices import resolve_device
from bed_envs.support.distributions import seeded
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.seeding import integers, stream
from bed_eval.bounds import checked_model, information_bounds
from bed_eval.comparison import AgentResult, Comparison
from bed_eval.identity import array_digest, digest, library_source_digest, users_source_digest, weights_digest
from bed_eval.journal import Journal
from bed_eval.playing import Curves, Record, batch_size, join, play, time_design

_TIMED_BATCHES = 3


class PreparedAgent(NamedTuple):
    """An agent that is ready to play, with the predictor that makes its decisions."""

    agent: Agent
    predictor: Predictor
    spec: str | None  # the name that it was built from, if no code of the user's takes part in its episodes


class Evaluation:
    """The evaluation of agents on one task. Each batch of problems is redrawn for each agent, to keep memory flat.

    The arguments are those of `compare`.
    """

    def __init__(
        self,
        env: Any,
        episodes: int | None,
        seed: int,
        *,
        batch: int | None,
        device: str,
        predictor: Predictor | str | None,
        contrastive: int | None,
    ) -> None:
        if skipped := skipped_wrappers(env):
            raise BedError(f"compare runs the simulator, and would skip these wrappers: {skipped}. Pass env.unwrapped.")
        self.env, self.task = env, task_of(env)
        layout = self.task.layout
        default_episodes = self.task.n_cases or (20 if layout.continuous else 1000)
        self.n_episodes = check_int("episodes", default_episodes if episodes is None else episodes, 1, 10**6)
        self.batch_size = check_int("batch", batch_size(layout) if batch is None else batch, 1, layout.largest_batch)
        self.seed, self.device, self.contrastive = check_int("seed", seed, 0), resolve_device(device), contrastive
        if contrastive is not None:
            checked_model(self.task, contrastive)
        default_predictor = predictor_of(env) or self.task.predictor
        common_predictor = default_predictor if predictor == "env" else predictor
        if isinstance(common_predictor, str):
            agent = make_agent(common_predictor, env, device=device)
            common_predictor = getattr(agent, "predictor", None) or default_predictor
        self.common_predictor = on_device(common_predictor, self.device)
        self.default_predictor = on_device(default_predictor, self.device)
        uses_task_predictor = predictor_of(env) is None and predictor in (None, "env")
        self._is_built_in_task = _is_shipped_task(self.task) and uses_task_predictor
        self.agents: dict[str, PreparedAgent] = {}
        self.failures: dict[str, str] = {}

    def add_agents(self, agents: Sequence[Any] | Mapping[str, Any]) -> None:
        """Build the agents. One that can't be built is a failure, and it is an error if none can."""
        for name, given in _by_name(agents).items():
            by_name = isinstance(given, str | os.PathLike)
            try:
                built = make_agent(given, self.env, self.seed, str(self.device)) if by_name else given
                agent = as_agent(
                    on_device(built, self.device), self.task, shows_belief(self.env), self.default_predictor
                )
            except Exception as error:
                self.failures[name] = error_message(error)
                continue
            is_built_in_run = by_name and self._is_built_in_task and is_built_in(given) and "path=" not in str(given)
            predictor = self.common_predictor or agent.predictor or self.default_predictor
            self.agents[name] = PreparedAgent(agent, predictor, str(given) if is_built_in_run else None)
        if not self.agents:
            raise BedError(" ".join(self.failures.values()) or "Name at least one agent.")

    def settings(self, scenario: str | None = None, truth: Any = None) -> dict[str, Any]:
        """The settings that a resumed comparison must repeat."""
        layout = self.task.layout
        settings = {
            "env_id": self.task.env_id,
            "env_kwargs": {name: _option_as_json(value) for name, value in self.task.options.items()},
            "episodes": self.n_episodes,
            "seed": self.seed,
            "batch": self.batch_size,
            "device": str(self.device),
            "common_predictor": None if self.common_predictor is None else _label(self.common_predictor),
        }
        settings |= {"price": layout.price, "budget": layout.budget} if layout.costed else {}
        settings |= {} if self.contrastive is None else {"contrastive": self.contrastive}
        return settings | ({} if scenario is None else {"scenario": scenario, "truth": _truth_as_json(truth)})

    def problem(self, start: int, truth: Any = None) -> Problem:
        """The batch of problems from number `start`, with their own truth unless another is given."""
        rng = stream(self.seed, "evaluation", start, device=self.device)
        problem = self.task.cases(start, min(self.batch_size, self.n_episodes - start), rng)
        return problem if truth is None else self.task.with_parameters(problem, truth, rng)

    def run(self, journal: Journal, bar: Any, scenario: str | None = None, truth: Any = None) -> Comparison:
        """Play every agent on every problem."""
        task = self.task
        settings = self.settings(scenario, truth) | {"utility": task.utility.label, "bed_envs": __version__}
        comparison = Comparison(settings, [], failures=dict(self.failures))
        for name, prepared in self.agents.items():
            bar.set_description(name if scenario is None else f"{scenario}, {name}")
            try:
                curves = join(list(self._batches(name, prepared, truth, journal, bar)))
            except _AgentFailed as failure:
                comparison.failures[name] = str(failure)
                continue
            seconds, record = float(np.median(curves.pop("design_seconds"))), Record.taken_from(curves)
            comparison.data_sets = [task.groups[group] if group >= 0 else "" for group in curves.pop("group")]
            label = _label(prepared.predictor) if task.utility.needs_belief else "best observed"
            comparison.agents[name] = AgentResult(curves, label, seconds, record)
        return comparison

    def _batches(self, name: str, prepared: PreparedAgent, truth: Any, journal: Journal, bar: Any) -> Iterator[Curves]:
        """One agent's batches, from the journal where it has them.

        The user's code is known by what it does: it always plays the first batch, and the others are saved under what
        happened there. So they are found again only if that happens again.
        """
        agent_key = _agent_digest(name, prepared) if journal.folder else ""
        for start in range(0, self.n_episodes, self.batch_size):
            problem = self.problem(start, truth)
            arrays = [*vars(problem.state).values(), *vars(problem.truth).values()]
            problem_key = array_digest(*arrays) if agent_key else ""
            key = f"{digest([agent_key, problem_key])}-{start}"  # a problem may recur, with other noise
            curves = journal.read(key) if start or prepared.spec else None
            if curves is None:
                curves = self.play_batch(prepared, problem, start)
                journal.write(key, curves)
            if agent_key and not start:
                agent_key += array_digest(*(values for part, values in curves.items() if part != "design_seconds"))
            bar.update(len(problem.state))
            yield curves

    def play_batch(self, prepared: PreparedAgent, problem: Problem, start: int) -> Curves:
        """One agent on the batch of problems from number `start`, with the random streams of that batch."""
        agent, own_stream = prepared.agent, prepared.agent.rng
        agent.reseed(stream(self.seed, "agent", start))
        rng = stream(self.seed, "contrastive", start, device=self.device)
        bounds = None
        if self.contrastive is not None:
            bounds = partial(information_bounds, self.task, contrastive=self.contrastive, rng=rng)
        try:
            with _seeded_globally(stream(self.seed, "global", start), self.device):
                curves = play(self.task, agent, problem, prepared.predictor, bounds, record=True)
                timed = [time_design(self.task, agent, problem)] if start < _TIMED_BATCHES * self.batch_size else []
        except Exception as error:
            raise _AgentFailed(error_message(error)) from error
        finally:
            agent.reseed(own_stream)
        return curves | {"group": problem.truth.group.cpu().numpy(), "design_seconds": np.array(timed)}


class _AgentFailed(Exception):
    """An error in playing, as against one in drawing problems or saving results, which ends the comparison."""


def _is_shipped_task(task: Task) -> bool:
    """Whether a task is one of ours, with no function or object of the user's among its options."""
    spec = gym.registry.get(task.env_id)
    plain = all(isinstance(value, str | os.PathLike | float | int | list | tuple) for value in task.options.values())
    return plain and spec is not None and str(spec.kwargs.get("factory")).startswith("bed_envs.")


def _agent_digest(name: str, prepared: PreparedAgent) -> str:
    """A digest of what is known of an agent before it plays. A script holds the comparison too, so it doesn't count."""
    inner = getattr(prepared.agent, "agent", prepared.agent)
    modules = {type(inner).__module__, type(prepared.predictor).__module__} - {"__main__"}
    weights = weights_digest(inner, prepared.predictor)
    return digest([name, prepared.spec, weights, library_source_digest(), users_source_digest(*modules)])


@contextmanager
def _seeded_globally(rng: torch.Generator, device: torch.device) -> Iterator[None]:
    """Seed the global generators, so that a user's agent that draws from them plays alike each time."""
    seed, before = int(integers(rng, 2**32)), (random.getstate(), np.random.get_state())
    random.seed(seed)
    np.random.seed(seed)
    try:
        with seeded(seed, device):
            yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


def on_device(holder: Any, device: torch.device) -> Any:
    """An agent or predictor whose networks are on `device`. The one that was given is neither moved nor changed."""
    if hasattr(holder, "twin"):
        holder = holder.twin()
        holder.place(device)
        return holder
    if isinstance(holder, BaseAlgorithm) and holder.device != device:
        holder = copy(holder)
        holder.policy, holder.device = deepcopy(holder.policy).to(device), device
    networks = [holder, getattr(holder, "network", None), getattr(getattr(holder, "predictor", None), "network", None)]
    if any(weight.device != device for each in networks if isinstance(each, nn.Module) for weight in each.parameters()):
        holder, *networks = deepcopy([holder, *networks])
        for network in networks:
            if isinstance(network, nn.Module):
                network.to(device)
    return holder


def _by_name(agents: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    """The agents under distinct names: a second "PPO" is "PPO (2)"."""
    if isinstance(agents, Mapping):
        return dict(agents)
    named: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    for agent in [agents] if isinstance(agents, str) else agents:
        name = str(agent) if isinstance(agent, str | os.PathLike) else type(agent).__name__
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name} ({counts[name]})"] = agent
    return named


def _label(predictor: Any) -> str:
    return getattr(predictor, "label", type(predictor).__name__)


def _option_as_json(option: Any) -> Any:
    """An option as JSON data that is the same in every process: a function or a table is given by its name."""
    if callable(option) or hasattr(option, "columns"):
        return getattr(option, "__name__", type(option).__name__)
    return option


def _truth_as_json(truth: Any) -> Any:
    """A scenario's values as plain numbers, and a distribution or a table by its kind."""

    def convert(part: Any) -> Any:
        return part.tolist() if hasattr(part, "tolist") else type(part).__name__

    return json.loads(json.dumps(truth, default=convert))


def error_message(error: BaseException) -> str:
    """An error as one line of a report."""
    return str(error) if isinstance(error, BedError) else f"{type(error).__name__}: {error}"
