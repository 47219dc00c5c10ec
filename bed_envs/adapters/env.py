"""The Gymnasium adapter."""

from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from bed_envs.adapters.episodes import Episodes, info_of
from bed_envs.adapters.observations import Observation
from bed_envs.adapters.registry import make_task
from bed_envs.core.protocols import Predictor


class BEDEnv(gym.Env[Any, Any]):
    """One episode of a task, rewarded by the Decision Utility Gain under `predictor` (the task's own by default).

    Other keywords go to the task. `copy.deepcopy` and `pickle` keep the episode.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(
        self, env_id: str, predictor: Predictor | None = None, render_mode: str | None = None, **options: Any
    ) -> None:
        self.task = make_task(env_id, **options)
        self.episodes = Episodes(self.task, 1, predictor, render_mode)
        self.observation_space, self.action_space = self.episodes.observation_space, self.episodes.action_space
        self.render_mode = render_mode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Draw a problem. One seed gives one problem and the same noise, whatever the agent does.

        `options={"parameters": ...}` fixes its truth, in the prior's own form, or gives a distribution to draw it from.
        """
        super().reset(seed=seed)
        observation, info = self.episodes.reset(self.np_random, options)
        return _first(observation), info_of(info, 0)

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Run one experiment, or stop. A used or unaffordable row spends the step, pays 0 and sets `repeated`."""
        observation, reward, done, info = self.episodes.step(action)
        return _first(observation), float(reward[0]), done, False, info_of(info, 0)

    def action_masks(self) -> np.ndarray:
        """Which rows can still be queried, `(N,)`."""
        return self.episodes.action_masks()[0]

    def history(self) -> tuple[np.ndarray, np.ndarray]:
        """The designs `(C, D)` and outcomes `(C,)` observed so far."""
        state = self.episodes.simulator.state
        y = state.exact_history()[1] if state.blurs_results() else state.history_y
        return state.history_x[state.history_mask].numpy(), y[state.history_mask].numpy()

    @property
    def pickled_parts(self) -> bytes | str:
        """The task and the given predictor, as a worker process can send them, or else why they can't be sent.

        A worker's own pickler refuses lambdas, and any error would end the worker.
        """
        try:
            return cloudpickle.dumps((self.task, self.episodes.predictor))
        except Exception as error:
            return str(error)

    def render(self) -> Any:
        """A picture `(height, width, 3)` of the episode, if `render_mode="rgb_array"`."""
        return self.episodes.render(0) if self.render_mode else None


def _first(observation: Observation) -> Observation:
    return {name: value[0] for name, value in observation.items()}
