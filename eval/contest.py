"""The problems and the agents of a comparison, and playing each agent through the problems a batch at a time."""

import json
import os
import random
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
from bed_agents.core.outsiders import as_agent
from bed_agents.core.registry import is_built_in, make_agent
from bed_envs import __version__
from bed_envs.adapters.registry import predictor_of, task_of
from bed_envs.adapters.wrappers import skipped_wrappers
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import Problem
from bed_envs.core.task import Task
from bed_envs.support.devices import resolve_device
from bed_envs.support.distributions import seeded
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.seeding import integers, stream
from bed_eval.bounds import check_contrastive, information_bounds
from bed_eval.comparison import AgentResult, Comparison
from bed_eval.identity import array_digest, digest, own_source, users_source, weights
from bed_eval.journal import Journal
from bed_eval.playing import Curves, Record, batch_size, join, play, time_design


class Entrant(NamedTuple):
    """An agent that is ready to play."""

    agent: Agent
    decider: Predictor
    spec: str | None  # the name that it was built from, if no code of the user's takes part in its episodes


class Contest:
    """Agents on one task. A batch of problems is drawn again for each agent, so that memory stays flat.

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
        usual = self.task.n_cases or (20 if layout.continuous else 1000)
        self.count = check_int("episodes", usual if episodes is None else episodes, 1, 10**6)
        self.size = check_int("batch", batch_size(layout) if batch is None else batch, 1, layout.largest_batch)
        self.seed, self.device, self.contrastive = check_int("seed", seed, 0), resolve_device(device), contrastive
        if contrastive is not None:
            check_contrastive(self.task, contrastive)
        fallback = predictor_of(env) or self.task.predictor
        common = fallback if predictor == "env" else predictor
        if isinstance(common, str):
            common = getattr(make_agent(common, env, device=device), "predictor", None) or fallback
        self.common, self.fallback = on_device(common, self.device), on_device(fallback, self.device)
        self._is_ours = _is_shipped(self.task) and predictor_of(env) is None and predictor in (None, "env")
        self.entrants: dict[str, Entrant] = {}
        self.failures: dict[str, str] = {}

    def enter(self, agents: Sequence[Any] | Mapping[str, Any]) -> None:
        """Build the agents. One that can't be built is a failure, and it is an error if none can."""
        for name, given in _named(agents).items():
            by_name = isinstance(given, str | os.PathLike)
            try:
                built = make_agent(given, self.env, self.seed, str(self.device)) if by_name else given
                agent = as_agent(on_device(built, self.device), self.task)
            except Exception as error:
                self.failures[name] = explain(error)
                continue
            is_ours = by_name and self._is_ours and is_built_in(given) and "path=" not in str(given)
            decider = self.common or agent.predictor or self.fallback
            self.entrants[name] = Entrant(agent, decider, str(given) if is_ours else None)
        if not self.entrants:
            raise BedError(" ".join(self.failures.values()) or "Name at least one agent.")

    def settings(self, scenario: str | None = None, truth: Any = None) -> dict[str, Any]:
        """What a resumed comparison must repeat."""
        layout = self.task.layout
        settings = {
            "env_id": self.task.env_id,
            "env_kwargs": {name: _describe(value) for name, value in self.task.options.items()},
            "episodes": self.count,
            "seed": self.seed,
            "batch": self.size,
            "device": str(self.device),
            "common_predictor": None if self.common is None else _label(self.common),
        }
        settings |= {"price": layout.price, "budget": layout.budget} if layout.costed else {}
        settings |= {} if self.contrastive is None else {"contrastive": self.contrastive}
        return settings | ({} if scenario is None else {"scenario": scenario, "truth": _as_json(truth)})

    def problem(self, start: int, truth: Any = None) -> Problem:
        """The batch of problems from number `start`, with their own truth unless another is given."""
        rng = stream(self.seed, "evaluation", start, device=self.device)
        problem = self.task.cases(start, min(self.size, self.count - start), rng)
        return problem if truth is None else self.task.with_parameters(problem, truth, rng)

    def run(self, journal: Journal, bar: Any, scenario: str | None = None, truth: Any = None) -> Comparison:
        """Play every agent on every problem."""
        task = self.task
        settings = self.settings(scenario, truth) | {"utility": task.utility.label, "bed_envs": __version__}
        comparison = Comparison(settings, [], failures=dict(self.failures))
        for name, entrant in self.entrants.items():
            bar.set_description(name if scenario is None else f"{scenario}, {name}")
            try:
                curves = join(list(self._batches(name, entrant, truth, journal, bar)))
            except _AgentFailed as failure:
                comparison.failures[name] = str(failure)
                continue
            seconds, record = float(np.median(curves.pop("design_seconds"))), Record.taken_from(curves)
            comparison.data_sets = [task.groups[group] if group >= 0 else "" for group in curves.pop("group")]
            label = _label(entrant.decider) if task.utility.needs_belief else "best observed"
            comparison.agents[name] = AgentResult(curves, label, seconds, record)
        return comparison

    def _batches(self, name: str, entrant: Entrant, truth: Any, journal: Journal, bar: Any) -> Iterator[Curves]:
        """One agent's batches, from the journal where it has them.

        The user's code is known by what it does: it always plays the first batch, and the others are saved under what
        happened there. So they are found again only if that happens again.
        """
        player = _player(name, entrant) if journal.folder else ""
        for start in range(0, self.count, self.size):
            problem = self.problem(start, truth)
            shown = array_digest(*vars(problem.state).values(), *vars(problem.truth).values()) if player else ""
            key = f"{digest([player, shown])}-{start}"  # a problem may recur, with other luck
            curves = journal.read(key) if start or entrant.spec else None
            if curves is None:
                curves = self._play(entrant, problem, start)
                journal.write(key, curves)
            if player and not start:
                player += array_digest(*(values for part, values in curves.items() if part != "design_seconds"))
            bar.update(len(problem.state))
            yield curves

    def _play(self, entrant: Entrant, problem: Problem, start: int) -> Curves:
        agent, own_stream = entrant.agent, entrant.agent.rng
        agent.reseed(stream(self.seed, "agent", start))
        rng = stream(self.seed, "contrastive", start, device=self.device)
        bounds = None
        if self.contrastive is not None:
            bounds = partial(information_bounds, self.task, contrastive=self.contrastive, rng=rng)
        try:
            with _global_streams(stream(self.seed, "global", start), self.device):
                curves = play(self.task, agent, problem, entrant.decider, bounds, record=True)
                timed = [time_design(self.task, agent, problem)] if start < 3 * self.size else []
        except Exception as error:
            raise _AgentFailed(explain(error)) from error
        finally:
            agent.reseed(own_stream)
        return curves | {"group": problem.truth.group.cpu().numpy(), "design_seconds": np.array(timed)}


class _AgentFailed(Exception):
    """An error in playing, as against one in drawing problems or saving results, which ends the comparison."""


def _is_shipped(task: Task) -> bool:
    """Whether a task is one of ours, with no function or object of the user's among its options."""
    spec = gym.registry.get(task.env_id)
    plain = all(isinstance(value, str | os.PathLike | float | int | list | tuple) for value in task.options.values())
    return plain and spec is not None and str(spec.kwargs.get("factory")).startswith("bed_envs.")


def _player(name: str, entrant: Entrant) -> str:
    """A digest of what is known of an agent before it plays. A script holds the comparison too, so it doesn't count."""
    inner = getattr(entrant.agent, "agent", entrant.agent)
    modules = {type(inner).__module__, type(entrant.decider).__module__} - {"__main__"}
    return digest([name, entrant.spec, weights(inner, entrant.decider), own_source(), users_source(*modules)])


@contextmanager
def _global_streams(rng: torch.Generator, device: torch.device) -> Iterator[None]:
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


def on_device(player: Any, device: torch.device) -> Any:
    """An agent or predictor whose networks are on `device`. The one that was given is neither moved nor changed."""
    if hasattr(player, "twin"):
        player = player.twin()
        player.place(device)
        return player
    if isinstance(player, BaseAlgorithm) and player.device != device:
        player = copy(player)
        player.policy, player.device = deepcopy(player.policy).to(device), device
    networks = [player, getattr(player, "network", None), getattr(getattr(player, "predictor", None), "network", None)]
    if any(weight.device != device for each in networks if isinstance(each, nn.Module) for weight in each.parameters()):
        player, *networks = deepcopy([player, *networks])
        for network in networks:
            if isinstance(network, nn.Module):
                network.to(device)
    return player


def _named(agents: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(agents, Mapping):
        return dict(agents)
    agents = [agents] if isinstance(agents, str) else agents
    names = [str(agent) if isinstance(agent, str | os.PathLike) else type(agent).__name__ for agent in agents]
    unique = [f"{name} ({names[:i].count(name) + 1})" if name in names[:i] else name for i, name in enumerate(names)]
    return dict(zip(unique, agents, strict=True))


def _label(predictor: Any) -> str:
    return getattr(predictor, "label", type(predictor).__name__)


def _describe(option: Any) -> Any:
    """An option as JSON data that is the same in every process."""
    return (
        getattr(option, "__name__", type(option).__name__) if callable(option) or hasattr(option, "columns") else option
    )


def _as_json(truth: Any) -> Any:
    """A scenario's values as plain numbers, and a distribution or a table by its kind."""
    return json.loads(json.dumps(truth, default=lambda part: getattr(part, "tolist", lambda: type(part).__name__)()))


def explain(error: BaseException) -> str:
    """An error as one line of a report."""
    return str(error) if isinstance(error, BedError) else f"{type(error).__name__}: {error}"
