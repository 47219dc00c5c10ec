"""A training run in a folder."""

import sys
from contextlib import closing, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat
from tqdm.auto import tqdm

from bed_agents.core.agent import Agent
from bed_agents.tndp.sb3.algorithm import TNDP
from bed_agents.tndp.sb3.learning import BAR
from bed_envs.adapters.registry import make_env, task_of
from bed_envs.core.layout import Layout
from bed_envs.core.task import Task
from bed_envs.support.devices import set_threads
from bed_envs.support.errors import BedError, check_int, check_number
from bed_envs.support.files import PathLike, claim, holds_files
from bed_train.plan import RECORD, Plan
from bed_train.ranks import joined, wait_for_all
from bed_train.supervisor import CHECKPOINT, Supervisor, Validator, validate
from bed_train.yardstick import ENTRY, against_edug, in_words

DEFAULT_MINUTES = 3.0
_COMPARING = 0.1  # of the time spent training, for more problems beside edug


def train(
    plan: Plan,
    out: PathLike,
    *,
    resume: bool = False,
    device: str = "auto",
    checkpoint_seconds: float = 20.0,
    validation_episodes: int | None = None,
    compare_with_edug: bool = True,
    validator: Validator | None = None,
) -> TNDP:
    """Carry out `plan` in the folder `out`, and return the agent.

    Unless validation is off, it ends by comparing the agent with `edug`, which it prints and stores in the card.
    A `validator` gives the points of the learning curve, in place of the realised utility of the agent's own decisions.

    After Ctrl-C it writes a checkpoint and raises KeyboardInterrupt. With `resume`, a run of `steps` ends with the
    weights of an unbroken run, given the same device, threads and ranks.
    """
    folder = Path(out).expanduser()
    check_number("checkpoint_seconds", checkpoint_seconds, 0)
    with joined(device) as (chosen, writer):
        plan = plan.resumed(folder) if resume and (folder / RECORD).exists() else plan
        set_threads(plan.threads)
        env = make_env(plan.env_id, **plan.env_kwargs)
        plan = replace(plan, preset=plan.preset or "default", seed=plan.seed or 0, threads=torch.get_num_threads())
        if "preset" in plan.settings or "seed" in plan.settings or "device" in plan.settings:
            raise BedError("The preset, the seed and the device have flags of their own; they are not settings.")
        agent = TNDP("TNDPPolicy", env, str(plan.preset), seed=plan.seed, device=chosen, **plan.settings)
        plan = _with_budget(plan, agent)
        episodes = _validation_size(agent) if validation_episodes is None else validation_episodes
        task = _held_out(task_of(env)) if check_int("validation_episodes", episodes, 0) else task_of(env)
        if episodes and validator is None:
            validator = partial(_realised_utility, task, episodes)
        with claim(folder) if writer else nullcontext():
            if writer and not (resume and (folder / RECORD).exists()):
                if holds_files(folder):
                    raise BedError(
                        f"{folder} is not empty. Pass --resume to go on with its run, or choose a new folder."
                    )
                plan.write(folder, settings=asdict(agent.settings), device=str(chosen))
            wait_for_all()
            if (folder / CHECKPOINT).exists():
                agent = TNDP.load(folder / CHECKPOINT, env, chosen)
            elif (folder / "model.json").exists():
                raise BedError(
                    f"{folder} has weights but no {CHECKPOINT}. Restore it, or start anew in another folder."
                )
            wait_for_all()
            agent.card["command"] = plan.command()
            agent.card.pop(ENTRY, None)  # it was of earlier weights
            agent.set_logger(Logger(None, [TensorBoardOutputFormat(str(folder / "tensorboard"))] if writer else []))
            shown = writer and sys.stderr.isatty()
            with closing(agent.logger), tqdm(total=1.0, disable=not shown, leave=False, bar_format=BAR) as bar:
                supervisor = Supervisor(folder if writer else None, validator, checkpoint_seconds, bar)
                _learn(agent, plan, supervisor)
            if writer and episodes and compare_with_edug:
                seconds = _COMPARING * agent.seconds if validation_episodes is None else 0
                agent.card[ENTRY] = against_edug(agent, task, episodes, seconds, agent.device)
                supervisor.save()
                print(in_words(agent.card[ENTRY]))
    return agent


def _learn(agent: TNDP, plan: Plan, supervisor: Supervisor) -> None:
    steps = None if plan.steps is None else plan.steps - agent.num_timesteps
    minutes = None if plan.minutes is None else plan.minutes - agent.seconds / 60
    agent.completed = 0, 0.0  # a run has one schedule, however often it is resumed
    supervisor.init_callback(agent)
    with supervisor.catching_signals():
        if (steps or minutes or 0) > 1e-9:
            agent.learn(steps, supervisor, reset_num_timesteps=False, minutes=minutes)
        if supervisor.stopping:
            raise KeyboardInterrupt
        supervisor.save()
    supervisor.report()


def _realised_utility(task: Task, episodes: int, agent: Agent) -> float:
    return validate(agent, task, episodes)[:, -1].mean()


def _held_out(task: Task) -> Task:
    if task.options.get("split", "train") != "train":
        print(f"Note: with split={task.options['split']}, the validation data is not held out.", file=sys.stderr)
    try:
        return task.validation()
    except BedError as error:
        cause = str(error).partition(". ")[0]
        raise BedError(f"There is nothing to validate on ({cause}). Pass --validation-episodes 0.") from error


def _with_budget(plan: Plan, agent: TNDP) -> Plan:
    """The plan with its default budget: the paper's number of updates under its preset, and else a few minutes."""
    if plan.steps is not None or plan.minutes is not None:
        return plan
    if plan.preset != "paper":
        return replace(plan, minutes=DEFAULT_MINUTES)
    layout = Layout(**agent.card["layout"])
    return replace(plan, steps=(50_000 if layout.ranks else 100_000) * agent.settings.batch_size * layout.horizon)


def _validation_size(agent: TNDP) -> int:
    """As many episodes as take a few seconds."""
    layout = Layout(**agent.card["layout"])
    work = layout.horizon * (layout.n_candidates or 3000) * (4 if agent.settings.gp_features else 1)
    return min(max(750_000 // work, 4), 1000)
