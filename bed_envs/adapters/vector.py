"""Gymnasium's `VectorEnv`: a batch of episodes in one process."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from bed_envs.adapters.episodes import Episodes, is_success
from bed_envs.adapters.observations import Observation
from bed_envs.adapters.registry import make_task
from bed_envs.core.protocols import Predictor
from bed_envs.support.errors import BedError, check_choice, check_flag


class _NumPyReadable(torch.Tensor):
    """A tensor that NumPy's functions accept, since Gymnasium's wrappers apply them to rewards and ends.

    Torch's own functions return plain tensors from it.
    """

    __torch_function__ = torch.nn.Parameter.__torch_function__

    def __getitem__(self, index: Any) -> torch.Tensor:
        return super().__getitem__(index).as_subclass(_NumPyReadable)

    def __array_ufunc__(self, function: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        arrays = [each.numpy(force=True) if isinstance(each, torch.Tensor) else each for each in inputs]
        return getattr(function, method)(*arrays, **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


class BEDVectorEnv(VectorEnv[Observation, Any, np.ndarray]):
    """What `gym.make_vec` returns. Actions may be arrays or tensors.

    Args:
        autoreset_mode: with "NextStep", the step after an episode's end resets it. With "SameStep" its last step does,
            and `info` holds `final_obs` and `final_info`.
        tensors: return torch tensors on `device` in place of NumPy arrays, and rewards in float32.
        fast_path: False keeps even a few envs on the batched simulator.
        draw_ahead: False draws each batch of problems by itself.
        belief: True adds `belief_mean` and `belief_std`, of what the decision depends on, to the observations.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2, "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        env_id: str,
        num_envs: int = 1,
        predictor: Predictor | None = None,
        render_mode: str | None = None,
        device: str = "cpu",
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        tensors: bool = False,
        fast_path: bool = True,
        draw_ahead: bool = True,
        belief: bool = False,
        **options: Any,
    ) -> None:
        check_choice("autoreset_mode", getattr(autoreset_mode, "value", autoreset_mode), ["NextStep", "SameStep"])
        self.autoreset_mode, self.tensors = AutoresetMode(autoreset_mode), check_flag("tensors", tensors)
        self.metadata = self.metadata | {"autoreset_mode": self.autoreset_mode}
        self.task = make_task(env_id, **options)
        self.episodes = Episodes(
            self.task, num_envs, predictor, render_mode, device, tensors, fast_path, draw_ahead, belief
        )
        self.num_envs, self.render_mode, self.device = num_envs, render_mode, self.episodes.device
        self._everywhere = np.ones(num_envs, bool)
        self.single_observation_space = self.episodes.observation_space
        self.single_action_space = self.episodes.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    @property
    def why_not_fast(self) -> str | None:
        """Why new episodes take the general path, or None if they take the fast one."""
        return self.episodes.why_not_fast

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Draw a batch of problems from one seed. The options are a single env's, and don't outlast this batch."""
        options = dict(options or {})
        if isinstance(seed, list) or not np.all(options.pop("reset_mask", True)):
            raise BedError('The batched env resets as a whole, from one seed. Use vectorization_mode="sync" instead.')
        super().reset(seed=seed)
        self.episodes.reset(self.np_random, options)
        return self.episodes.running.observations(), self._with_masks(self.episodes.running.infos())

    def step(self, actions: Any) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Run one action in each episode. One that ended on the last step ignores its action, and is reset."""
        had_ended = self.episodes.running.ended
        n_had_ended = np.count_nonzero(had_ended)
        is_reset = n_had_ended == self.num_envs
        rewards = self._exported(np.zeros(self.num_envs)) if is_reset else self.episodes.step(actions)
        if n_had_ended:
            self._restart(had_ended)

        running = self.episodes.running
        observations, infos, ended = running.observations(), running.infos(), running.ended
        any_ended = np.count_nonzero(ended) > 0
        if any_ended and self.task.utility.is_binary and not is_reset:
            infos["is_success"] = is_success(infos) & self._exported(ended)
        if any_ended and self.autoreset_mode is AutoresetMode.SAME_STEP:
            observations, infos = self._restart_at_once(ended, observations, infos)
        else:
            infos = self._with_masks(infos, is_success=ended)

        terminated, truncated = self._exported(ended), self._exported(np.zeros(self.num_envs, bool))
        if self.tensors:
            parts = rewards.float(), terminated, truncated
            rewards, terminated, truncated = (part.as_subclass(_NumPyReadable) for part in parts)
        return observations, rewards, terminated, truncated, infos

    def action_masks(self) -> np.ndarray:
        """Which rows can still be queried, `(B, N)`; with a price, stop is one more."""
        return self.episodes.running.action_masks()

    def render(self) -> Any:
        """One picture for each episode, if `render_mode="rgb_array"`."""
        return tuple(map(self.episodes.running.picture, range(self.num_envs))) if self.render_mode else None

    def _restart(self, ended: np.ndarray) -> None:
        """Start a new episode wherever one has `ended (B,)`."""
        rows = ended.nonzero()[0]
        if len(rows) == self.num_envs:
            self.episodes.reset(self.np_random)
        else:
            self.episodes.restart(rows, self.np_random)

    def _restart_at_once(
        self, ended: np.ndarray, observations: Observation, infos: dict[str, Any]
    ) -> tuple[Observation, dict[str, Any]]:
        """Restart on the step that ended. The last `observations` and `infos` go into `final_obs` and `final_info`."""
        rows, final_observations = ended.nonzero()[0], np.full(self.num_envs, None)
        final_observations[rows] = [{name: array[row] for name, array in observations.items()} for row in rows]
        final_infos = self._with_masks(infos, **dict.fromkeys(infos, ended))
        self._restart(ended)
        fresh_infos = self.episodes.running.infos() | {"final_obs": final_observations, "final_info": final_infos}
        return self.episodes.running.observations(), self._with_masks(fresh_infos, final_obs=ended, final_info=ended)

    def _with_masks(self, infos: dict[str, Any], **masks: np.ndarray) -> dict[str, Any]:
        """`infos` with Gymnasium's `_name` entries, which say which envs have `name`: all, unless `masks` has it."""
        return infos | {f"_{name}": self._exported(masks.get(name, self._everywhere)) for name in infos}

    def _exported(self, array: np.ndarray) -> Any:
        """A copy for the user: an array, or with `tensors` a tensor on the device."""
        return torch.tensor(array, device=self.device) if self.tensors else array.copy()
