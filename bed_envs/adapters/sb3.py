"""Stable-Baselines3's `VecEnv`: a batch of episodes in one process."""

from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from bed_envs.adapters.episodes import Episodes, is_success
from bed_envs.adapters.observations import Observation
from bed_envs.adapters.registry import id_and_options, make_task
from bed_envs.core.protocols import Predictor
from bed_envs.support.errors import BedError


class BEDVecEnv(VecEnv):
    """Episodes that are each reset on the step that ends them. One seed drives them all."""

    def __init__(
        self,
        env_id: str,
        n_envs: int,
        predictor: Predictor | None = None,
        render_mode: str | None = None,
        device: str = "cpu",
        fast_path: bool = True,
        draw_ahead: bool = True,
        belief: bool = False,
        **options: Any,
    ) -> None:
        self.task = make_task(env_id, **options)
        self.episodes = Episodes(
            self.task, n_envs, predictor, render_mode, device, fast_path=fast_path, draw_ahead=draw_ahead, belief=belief
        )
        self.render_mode = render_mode
        self._rng = np.random.default_rng()
        super().__init__(n_envs, self.episodes.observation_space, self.episodes.action_space)

    @property
    def why_not_fast(self) -> str | None:
        """Why new episodes take the general path, or None if they take the fast one."""
        return self.episodes.why_not_fast

    def reset(self) -> Observation:
        """Draw a batch of problems."""
        if self._seeds[0] is not None:
            self._rng = np.random.default_rng(self._seeds[0])
            self._reset_seeds()
        options = self._options[0]
        if any(self._options) and any(str(other) != str(options) for other in self._options[1:]):
            raise BedError("The batched env takes one set of reset options for all. Use SB3's DummyVecEnv.")
        self._reset_options()
        self.episodes.reset(self._rng, options)
        self.reset_infos = self.episodes.running.info_list()
        return self.episodes.running.observations()

    def step_async(self, actions: np.ndarray) -> None:
        """Keep the actions for `step_wait`."""
        self._actions = actions

    def step_wait(self) -> tuple[Observation, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Run the actions. At an episode's end, `terminal_observation` in its info holds the last observation."""
        rewards = self.episodes.step(self._actions)
        running = self.episodes.running
        observations, infos, ended = running.observations(), running.info_list(), running.ended.copy()
        for info in infos:
            info["TimeLimit.truncated"] = False
        ended_rows = ended.nonzero()[0]
        for row in ended_rows.tolist():
            infos[row]["terminal_observation"] = {name: array[row] for name, array in observations.items()}
            if self.task.utility.is_binary:
                infos[row]["is_success"] = is_success(infos[row])
        if len(ended_rows):
            observations = self.reset() if len(ended_rows) == self.num_envs else self._restart(ended_rows)
        return observations, rewards.astype(np.float32), ended, infos

    def action_masks(self) -> np.ndarray:
        """Which rows can still be queried, `(B, N)`; with a price, stop is one more."""
        return self.episodes.running.action_masks()

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Each episode's `action_masks` or `render`."""
        if method_name == "action_masks":
            return list(self.action_masks()[list(self._get_indices(indices))])
        if method_name == "render":
            return [self.episodes.running.picture(index) for index in self._get_indices(indices)]
        raise BedError(f"The batched env has no single envs to call {method_name!r} on. Use SB3's DummyVecEnv.")

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """An attribute, which all episodes share."""
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute for all episodes."""
        setattr(self, attr_name, value)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """False: there are no single envs to wrap."""
        return [False for _ in self._get_indices(indices)]

    def get_images(self) -> list[np.ndarray]:
        """One picture for each episode."""
        return self.env_method("render")

    def close(self) -> None:
        """Nothing is held open."""

    def _restart(self, rows: np.ndarray) -> Observation:
        """Start new episodes in the places `rows (R,)`, and return the observations of all."""
        self.episodes.restart(rows, self._rng)
        infos = self.episodes.running.info_list()
        for row in rows.tolist():
            self.reset_infos[row] = infos[row]
        return self.episodes.running.observations()


def make_vec_env(env_id: str | EnvSpec, n_envs: int, seed: int | None = None, **options: Any) -> VecEnv:
    """A batched, monitored SB3 `VecEnv` of an id, or of an env's `spec`, which brings that env's options.

    The options are those of `gym.make`, and `device`.
    """
    if isinstance(env_id, EnvSpec):
        env_id, of_spec = id_and_options(env_id)
        options = of_spec | options
    elif not isinstance(env_id, str):
        raise BedError(f"make_vec_env takes an id, or an env's spec, not {env_id!r}. For an env, pass env.spec.")
    env = BEDVecEnv(env_id, n_envs, **options)
    if seed is not None:
        env.seed(seed)
    return VecMonitor(env)
