"""The Gymnasium env: one episode at a time."""

from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded

from bed_envs.adapters.episodes import ENDED, Episodes, is_success
from bed_envs.adapters.meter import count_steps
from bed_envs.adapters.observations import Observation
from bed_envs.adapters.registry import make_task
from bed_envs.core.protocols import Predictor


class BEDEnv(gym.Env[Any, Any]):
    """One episode of a task, rewarded by the Decision Utility Gain under `predictor` (the task's own by default).

    Other keywords go to the task. `copy.deepcopy` and `pickle` keep the episode.

    Args:
        fast_path: False keeps the env on the batched simulator.
        draw_ahead: False draws each reset's problem by itself.
        belief: True adds `belief_mean` and `belief_std`, of what the decision depends on, to the observation.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(
        self,
        env_id: str,
        predictor: Predictor | None = None,
        render_mode: str | None = None,
        fast_path: bool = True,
        draw_ahead: bool = True,
        belief: bool = False,
        **options: Any,
    ) -> None:
        self.task = make_task(env_id, **options)
        self.episodes = Episodes(
            self.task, 1, predictor, render_mode, fast_path=fast_path, draw_ahead=draw_ahead, belief=belief
        )
        self.observation_space, self.action_space = self.episodes.observation_space, self.episodes.action_space
        self.render_mode = render_mode

    @property
    def why_not_fast(self) -> str | None:
        """Why the next episode takes the general path, or None if it takes the fast one."""
        return self.episodes.why_not_fast

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Draw a problem. One seed gives one problem and the same noise, whatever the agent does.

        `options={"parameters": ...}` fixes its truth, in the prior's own form, or gives a distribution to draw it from.
        """
        super().reset(seed=seed)
        self.episodes.reset(self.np_random, options)
        episode = self.episodes.running.only_episode()
        return episode.observation(), episode.info()

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Run one experiment, or stop. A used or unaffordable row spends the step, pays 0 and sets `repeated`."""
        episode = self.episodes.running.only_episode()
        if episode.ended:
            raise ResetNeeded(ENDED)
        count_steps(1, self.episodes.shows_belief)
        reward = episode.step(action)
        info, ended = episode.info(), episode.ended
        if ended and self.task.utility.is_binary:
            info["is_success"] = is_success(info)
        return episode.observation(), reward, ended, False, info

    def action_masks(self) -> np.ndarray:
        """Which rows can still be queried, `(N,)`; with a price, stop is one more."""
        return self.episodes.running.action_masks()[0]

    def history(self) -> tuple[np.ndarray, np.ndarray]:
        """The designs `(C, D)` and outcomes `(C,)` observed so far."""
        return self.episodes.running.only_episode().history()

    @property
    def pickled_parts(self) -> bytes | str:
        """The task and the given predictor, pickled for a worker process to send; or else why they can't be.

        A worker's own pickler refuses lambdas, and any error would end the worker.
        """
        try:
            return cloudpickle.dumps((self.task, self.episodes.predictor))
        except Exception as error:
            return str(error)

    def render(self) -> Any:
        """A picture `(height, width, 3)` of the episode, if `render_mode="rgb_array"`."""
        return self.episodes.running.picture(0) if self.render_mode else None
