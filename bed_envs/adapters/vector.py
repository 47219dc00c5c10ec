"""Gymnasium's `VectorEnv` over the batched simulator."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from bed_envs.adapters.episodes import Episodes
from bed_envs.adapters.observations import Observation
from bed_envs.adapters.registry import make_task
from bed_envs.core.protocols import Predictor
from bed_envs.support.errors import BedError


class BEDVectorEnv(VectorEnv[Observation, Any, np.ndarray]):
    """What `gym.make_vec` returns. The step after an episode's end resets it."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2, "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        env_id: str,
        num_envs: int = 1,
        predictor: Predictor | None = None,
        render_mode: str | None = None,
        device: str = "cpu",
        **options: Any,
    ) -> None:
        self.task = make_task(env_id, **options)
        self.episodes = Episodes(self.task, num_envs, predictor, render_mode, device)
        self.num_envs, self.render_mode = num_envs, render_mode
        self.single_observation_space = self.episodes.observation_space
        self.single_action_space = self.episodes.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Draw a batch of problems from one seed."""
        if isinstance(seed, list) or not np.all((options or {}).get("reset_mask", True)):
            raise BedError('The batched env resets as a whole, from one seed. Use vectorization_mode="sync" instead.')
        super().reset(seed=seed)
        observation, info = self.episodes.reset(self.np_random)
        return observation, self._marked(info)

    def step(self, actions: Any) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Run one action in each episode. One that ended on the last step ignores its action, and is reset."""
        if self.episodes.ended.all():
            (observation, info), reward = self.episodes.reset(self.np_random), np.zeros(self.num_envs)
        else:
            observation, reward, _, info = self.episodes.step(actions, self.np_random)
        return observation, reward, self.episodes.ended.copy(), np.full(self.num_envs, False), self._marked(info)

    def action_masks(self) -> np.ndarray:
        """Which rows can still be queried, `(B, N)`."""
        return self.episodes.action_masks()

    def render(self) -> Any:
        """One picture for each episode, if `render_mode="rgb_array"`."""
        return tuple(map(self.episodes.render, range(self.num_envs))) if self.render_mode else None

    def _marked(self, info: dict[str, np.ndarray]) -> dict[str, Any]:
        everywhere = np.full(self.num_envs, True)
        return info | {
            f"_{name}": (self.episodes.ended if name == "is_success" else everywhere).copy() for name in info
        }
