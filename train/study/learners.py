"""The three ways to train a study's agent: `bed-train`, any Stable-Baselines3 algorithm, or the user's function."""

import inspect
import io
import pickle
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium.spaces import Box
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from bed_agents.core.agent import Agent
from bed_agents.core.external import as_agent
from bed_agents.tndp.presets import make_settings
from bed_agents.tndp.sb3.algorithm import TNDP
from bed_agents.tndp.sb3.policies import TNDPPolicy, TNDPQPolicy
from bed_envs.adapters.registry import make_env, task_of
from bed_envs.adapters.sb3 import make_vec_env
from bed_envs.core.protocols import Predictor
from bed_envs.core.task import Task
from bed_envs.support.errors import BedError, check_int, check_options, require
from bed_envs.support.files import write_atomically
from bed_envs.support.importing import import_object
from bed_train.curve import VALIDATIONS, LearningCurve
from bed_train.plan import Plan
from bed_train.run import train
from bed_train.study.access import Meter, metered
from bed_train.study.wrapped import with_its_wrappers
from bed_train.supervisor import Validator, net_utility, validation_curves

_OWN_POLICIES = ("TNDPPolicy", "TNDPQPolicy", "MaskableTNDPPolicy")
_CONTRIB_ALGORITHMS = ("MaskablePPO", "RecurrentPPO", "QRDQN", "TRPO", "TQC")


@dataclass(frozen=True)
class Training:
    """One agent to train. `options` is its table in the study, with one value for each key.

    The fields' names are hashed into the origins of stored cells.
    """

    env_id: str
    env_kwargs: dict[str, Any]
    options: dict[str, Any]
    seed: int
    validation_episodes: int
    device: str
    threads: int
    budget: int | None = None  # a suite's, in steps

    @classmethod
    def of(cls, env_id: str, env_kwargs: dict[str, Any], table: dict[str, Any], **rest: Any) -> "Training":
        """The training that a table asks for, with the user's code imported and the options checked."""
        options = {name.replace("-", "_"): value for name, value in table.items()}  # as bed-train's flags are spelt
        env_kwargs = env_kwargs | options.pop("env_kwargs", {})
        rest["validation_episodes"] = options.pop("validation_episodes", rest["validation_episodes"])
        rest |= {name: options.pop(name) for name in ("device", "threads") if name in options}
        if "seed" in options:
            raise BedError("An agent's table takes no seed. List the seeds at the top of the study.")
        if (budget := rest.get("budget")) is not None:
            if "minutes" in options:
                raise BedError(f"A suite's budget is {budget:,} steps, so leave out minutes.")
            check_int("steps, in this suite,", options.get("steps", budget), 1, budget)
            if "function" not in options:
                options.setdefault("steps", budget)
        if "function" in options:
            function = options["function"] = _imported(options["function"], "__main__")
            if not callable(function):
                raise BedError(f"function must be a function or its module:name, not {function!r}.")
            accepted = inspect.signature(function).parameters.keys()
            if budget is not None and "steps" in accepted:
                options.setdefault("steps", budget)
            offered = {"seed", *accepted & {"folder", "report"}}
            check_options("The function", function, options.keys() - {"function"} | offered, skip=1)
        elif "algorithm" in options:
            algorithm = options["algorithm"] = _algorithm(options["algorithm"])
            is_recurrent = "MultiInputLstmPolicy" in getattr(algorithm, "policy_aliases", ())
            policy = options.setdefault("policy", "MultiInputLstmPolicy" if is_recurrent else "MultiInputPolicy")
            if policy in _OWN_POLICIES or ":" in str(policy):
                options["policy"] = _imported(policy, "bed_agents")
            check_int("steps", options.get("steps"), 1)
            keywords = options.keys() - {"algorithm", "steps", "n_envs", "normalize"} | {"env"}
            check_options(algorithm.__name__, algorithm, keywords)
        return cls(env_id, env_kwargs, options, **rest)

    def check(self, task: Any) -> None:
        """Raise what `bed-train` would about its options, without waiting for a worker."""
        if not self.options.keys() & {"function", "algorithm"}:
            plan = self.plan()
            make_settings(task, plan.preset or "default", **plan.settings)

    def run(self, folder: Path, by_posterior: bool = False) -> tuple[Any, list[tuple[int, float]]]:
        """Train in `folder`, or take what it holds. Returns the agent, and its validation score by steps.

        In a suite, the folder also keeps the run's `Access`.
        """
        set_random_seed(self.seed)
        task = task_of(make_env(self.env_id, **self.env_kwargs))
        with nullcontext() if self.budget is None else metered(task, self.budget) as meter:
            validator = partial(self._validation_score, task, meter, by_posterior) if self.validation_episodes else None
            if "function" in self.options:
                agent = self._train_by_function(folder, validator)
            elif "algorithm" in self.options:
                agent = self._train_by_algorithm(folder, validator)
            else:
                agent = self._train_by_bed_train(folder, validator)
        if meter is not None:
            meter.as_training(agent.num_timesteps if isinstance(agent, TNDP) else 0).keep_in(folder)
        return with_its_wrappers(agent, task), LearningCurve(folder).points()

    def plan(self) -> Plan:
        """The options, as `bed-train` takes them."""
        settings = {name: value for name, value in self.options.items() if name != "set"} | self.options.get("set", {})
        flags = {name: settings.pop(name, None) for name in ("steps", "minutes", "preset")}
        return Plan(self.env_id, self.env_kwargs, settings=settings, seed=self.seed, threads=self.threads, **flags)

    def _train_by_bed_train(self, folder: Path, validator: Validator | None) -> TNDP:
        plan = self.plan()
        options: dict[str, Any] = {"device": self.device, "validation_episodes": self.validation_episodes}
        agent = train(plan, folder, resume=True, compare_with_edug=False, validator=validator, **options)
        env, preset = agent.get_env(), plan.preset or "default"
        untrained = TNDP("TNDPPolicy", env, preset, seed=self.seed, device=self.device, **plan.settings)
        _reporter(folder, validator)(0, untrained)
        return agent

    def _train_by_algorithm(self, folder: Path, validator: Validator | None) -> BaseAlgorithm:
        options, saved, report = dict(self.options), folder / "agent.zip", _reporter(folder, validator)
        algorithm, steps, n_envs = options.pop("algorithm"), options.pop("steps"), options.pop("n_envs", 1)
        normalizes = options.pop("normalize", False)
        envs = make_vec_env(self.env_id, n_envs, **self.env_kwargs)
        if not saved.exists():
            env = _normalized(envs, options) if normalizes else envs
            agent = algorithm(env=env, seed=self.seed, device=self.device, **options)
            validation_steps = [steps * stage / VALIDATIONS for stage in range(1, VALIDATIONS)]

            def on_step(*_: Any) -> bool:
                if validation_steps and agent.num_timesteps >= validation_steps[0]:
                    del validation_steps[0]
                    report(agent.num_timesteps, agent)
                return self.budget is None or agent.num_timesteps <= self.budget

            report(0, agent)
            agent.learn(steps, on_step)
            report(agent.num_timesteps, agent)
            if normalizes:
                write_atomically(folder / "normalize.pkl", pickle.dumps(env))
            agent.save(buffer := io.BytesIO())
            write_atomically(saved, buffer.getvalue())
        normalizer = VecNormalize.load(str(folder / "normalize.pkl"), envs) if normalizes else None
        return algorithm.load(saved, normalizer, device=self.device)

    def _train_by_function(self, folder: Path, validator: Validator | None) -> Any:
        options = dict(self.options)
        function = options.pop("function")
        folder.mkdir(parents=True, exist_ok=True)
        offered = {"folder": folder, "report": _reporter(folder, validator)}
        options |= {name: value for name, value in offered.items() if name in inspect.signature(function).parameters}
        return function(make_env(self.env_id, **self.env_kwargs), seed=self.seed, **options)

    def _validation_score(self, task: Task, meter: Meter | None, by_posterior: bool, agent: Any) -> float:
        """An agent's mean final score on validation problems. In a suite the env decides, as it will in the test."""
        held_out = task.validation()
        reads_belief = self.env_kwargs.get("belief", False) or (meter is not None and meter.steps.with_belief > 0)
        player = as_agent(with_its_wrappers(agent, task), held_out, reads_belief)
        predictor = player.predictor if meter is None else None
        with nullcontext() if meter is None else meter.paused():
            return validation_score(player, held_out, self.validation_episodes, predictor, by_posterior)


def validation_score(agent: Agent, task: Task, episodes: int, predictor: Predictor | None, by_posterior: bool) -> float:
    """The mean final net utility on validation problems, with `predictor` deciding, or else the task's own."""
    return float(net_utility(validation_curves(agent, task, episodes, predictor), by_posterior)[:, -1].mean())


def _reporter(folder: Path, validator: Validator | None) -> Callable[[int, Any], None]:
    """A function that validates an agent, and adds its score to the folder's learning curve."""

    def report(steps: int, agent: Any) -> None:
        if validator is not None:
            LearningCurve(folder).add(steps, validator(agent))

    return report


def _normalized(env: VecEnv, options: dict[str, Any]) -> VecNormalize:
    """The env with its rewards and numbers standardised. Masks are left alone, and all that TNDP's network sees."""
    policy = options["policy"]
    parts: Any = env.observation_space
    is_ours = isinstance(policy, type) and issubclass(policy, TNDPPolicy | TNDPQPolicy)
    numbers = [name for name, part in parts.items() if isinstance(part, Box)]
    return VecNormalize(env, norm_obs=not is_ours, gamma=options.get("gamma", 0.99), norm_obs_keys=numbers)


def _algorithm(name: Any) -> Any:
    """The class of an algorithm, of which a bare name may be Stable-Baselines3's or sb3-contrib's."""
    if name in _CONTRIB_ALGORITHMS:
        require("sb3_contrib", extra="maskable")
    return _imported(name, "sb3_contrib" if name in _CONTRIB_ALGORITHMS else "stable_baselines3")


def _imported(name: Any, default_module: str) -> Any:
    """The object that "module:name" names, or a bare name in `default_module`. An object stands for itself."""
    return import_object(name if ":" in name else f"{default_module}:{name}") if isinstance(name, str) else name
