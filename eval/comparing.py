"""`compare`: the one way to compare agents."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from copy import copy, deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn
from tqdm.auto import tqdm

from bed_agents.core.agent import Agent
from bed_agents.core.registry import make_agent
from bed_envs import __version__
from bed_envs.adapters.registry import make_env, predictor_of, task_of
from bed_envs.adapters.wrappers import skipped_wrappers
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import Problem
from bed_envs.core.task import Task
from bed_envs.support.devices import resolve_device
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.files import PathLike, claim
from bed_envs.support.seeding import stream
from bed_eval.bounds import check_contrastive, information_bounds
from bed_eval.comparison import AgentResult, Comparison
from bed_eval.identity import facts, own_source
from bed_eval.journal import Journal, fingerprint
from bed_eval.playing import Curves, Record, as_agent, batch_size, join, play, time_design


def compare(
    env: Any,
    agents: Sequence[Any] | Mapping[str, Any],
    episodes: int | None = None,
    seed: int = 0,
    *,
    predictor: Predictor | str | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    batch: int | None = None,
    device: str = "cpu",
    progress: bool = False,
    contrastive: int | None = None,
) -> Comparison:
    """Run every agent on the same problems with the same noise. An agent that fails is named in `failures`.

    Args:
        env: an env, or an id, which takes the test split where there is one.
        agents: names as in `make_agent`, or any objects with `predict`; as a mapping, under names of your choice.
            An object with `batched = True` is given a batch of observations at once.
        episodes: by default the task's fixed evaluation set, or else 1,000 (20 with continuous actions).
        seed: picks the problems. They are never those of training or validation.
        predictor: one predictor to decide for all agents: "env", an agent's name, or a `Predictor`. By default each
            agent decides with its own, or with the env's if it has none.
        out: a folder for the results. Each finished batch is saved there at once.
        resume: keep the batches that `out` holds, unless their agent's options, weights or code have changed.
        overwrite: allow `out` to hold other files, and replace an earlier comparison's results.
        batch: problems played together. Another value draws other problems.
        device: where the simulator and the networks run.
        progress: show a progress bar.
        contrastive: on a mechanistic task, also bound the information gained, with this many draws L for sPCE and sNMC.
    """
    env = make_env(env, default_split="test") if isinstance(env, str) else env
    if skipped := skipped_wrappers(env):
        raise BedError(f"compare runs the simulator, and would skip these wrappers: {skipped}. Pass env.unwrapped.")
    task, layout = task_of(env), task_of(env).layout
    count = (task.n_cases or (20 if layout.continuous else 1000)) if episodes is None else episodes
    size = batch_size(layout)
    draws = _Draws(task, check_int("episodes", count, 1, 10**6), size if batch is None else batch, seed, device)
    if contrastive is not None:
        check_contrastive(task, contrastive)
        draws.contrastive = contrastive
    fallback = predictor_of(env) or task.predictor
    common = fallback if predictor == "env" else predictor
    if isinstance(common, str):
        common = getattr(make_agent(common, env, device=device), "predictor", None) or fallback
    common, fallback = _on_device(common, draws.device), _on_device(fallback, draws.device)
    settings = {
        "env_id": task.env_id,
        "env_kwargs": {name: _describe(value) for name, value in task.options.items()},
        "episodes": count,
        "seed": seed,
        "batch": draws.size,
        "device": str(draws.device),
        "common_predictor": None if common is None else _label(common),
    }
    settings |= {"price": layout.price, "budget": layout.budget} if layout.costed else {}
    settings |= {} if contrastive is None else {"contrastive": contrastive}
    named, comparison = (
        _named(agents),
        Comparison(settings | {"utility": task.utility.label, "bed_envs": __version__}, []),
    )
    ready: dict[str, Agent] = {}
    for name, agent in named.items():
        try:
            built = make_agent(agent, env, seed, device) if isinstance(agent, str | os.PathLike) else agent
            ready[name] = as_agent(_on_device(built, draws.device), task)
        except Exception as error:
            comparison.failures[name] = explain(error)
    if not ready:
        raise BedError(" ".join(comparison.failures.values()) or "Name at least one agent.")
    with nullcontext() if out is None else claim(out) as folder:
        journal = Journal(folder, settings, resume, overwrite)
        with tqdm(total=len(ready) * count, unit="episode", disable=not progress, leave=False) as bar:
            for name, agent in ready.items():
                bar.set_description(name)
                decider = common or agent.predictor or fallback
                try:
                    curves = draws.play(name, agent, decider, journal, bar)
                except _AgentFailed as failure:
                    comparison.failures[name] = str(failure)
                    continue
                seconds, groups = float(np.median(curves.pop("design_seconds"))), curves.pop("group")
                comparison.data_sets = [task.groups[group] if group >= 0 else "" for group in groups]
                label = _label(decider) if task.utility.needs_belief else "best observed"
                record = Record(*map(curves.pop, Record._fields))
                comparison.agents[name] = AgentResult(curves, label, seconds, record)
        if folder is not None:
            comparison.save(folder)
    return comparison


class _Draws:
    """The problems of a comparison. A batch is drawn again for each agent, so that memory stays flat."""

    contrastive = 0

    def __init__(self, task: Task, count: int, size: int, seed: int, device: str) -> None:
        self.task, self.count, self.seed, self.device = task, count, check_int("seed", seed, 0), resolve_device(device)
        self.size = check_int("batch", size, 1, task.layout.largest_batch)
        self.starts = range(0, count, self.size)

    def problem(self, start: int) -> Problem:
        rng = stream(self.seed, "evaluation", start, device=self.device)
        return self.task.cases(start, min(self.size, self.count - start), rng)

    def play(self, name: str, agent: Agent, predictor: Predictor, journal: Journal, bar: Any) -> Curves:
        """All the batches of one agent, from the journal where it has them."""
        subjects = {"agent": agent, "predictor": predictor, "task": self.task, "code": own_source()}
        subjects = subjects if journal.folder else {}
        player, batches = facts(**subjects), []
        for start in self.starts:
            problem = self.problem(start)
            key = f"{fingerprint(name, agent, predictor, problem)}-{start}"  # a problem may recur, with other luck
            if (curves := journal.read(key, player)) is None:
                curves = self._play_batch(agent, predictor, problem, start)
                journal.write(key, curves, player, facts(**subjects))
            bar.update(len(curves["group"]))
            batches.append(curves)
        return join(batches)

    def _play_batch(self, agent: Agent, predictor: Predictor, problem: Problem, start: int) -> Curves:
        own_stream = agent.rng
        agent.reseed(stream(self.seed, "agent", start))
        rng = stream(self.seed, "contrastive", start, device=self.device)
        bounds = partial(information_bounds, self.task, contrastive=self.contrastive, rng=rng)
        try:
            curves = play(self.task, agent, problem, predictor, bounds if self.contrastive else None, record=True)
            timed = [time_design(self.task, agent, problem)] if start < 3 * self.size else []
        except Exception as error:
            raise _AgentFailed(explain(error)) from error
        finally:
            agent.reseed(own_stream)
        return curves | {"group": problem.truth.group.cpu().numpy(), "design_seconds": np.array(timed)}


class _AgentFailed(Exception):
    """An error in playing, as against one in drawing problems or saving results, which ends the comparison."""


def _on_device(player: Any, device: torch.device) -> Any:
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


def explain(error: BaseException) -> str:
    """An error as one line of a report."""
    return str(error) if isinstance(error, BedError) else f"{type(error).__name__}: {error}"
