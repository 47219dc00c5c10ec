"""Gymnasium's `VectorEnv` over the batched simulator."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from bed_envs.adapters.episodes import Episodes
from bed_envs.adapters.observations import Observation
from bed_envs.adapters.registry import make_task
from bed_envs.core.protocols import Predictor
from bed_envs.support.errors import BedError, check_choice, check_flag


class _NumPyReadable(torch.Tensor):
    """Rewards and ends, on which Gymnasium's wrappers do NumPy's arithmetic. torch's gives plain tensors."""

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
        **options: Any,
    ) -> None:
        check_choice("autoreset_mode", getattr(autoreset_mode, "value", autoreset_mode), ["NextStep", "SameStep"])
        self.autoreset_mode, self.tensors = AutoresetMode(autoreset_mode), check_flag("tensors", tensors)
        self.metadata = self.metadata | {"autoreset_mode": self.autoreset_mode}
        self.task = make_task(env_id, **options)
        self.episodes = Episodes(self.task, num_envs, predictor, render_mode, device, tensors)
        self.num_envs, self.render_mode, self.device = num_envs, render_mode, self.episodes.device
        self.single_observation_space = self.episodes.observation_space
        self.single_action_space = self.episodes.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Draw a batch of problems from one seed. The options are a single env's, and don't outlast this batch."""
        options = dict(options or {})
        if isinstance(seed, list) or not np.all(options.pop("reset_mask", True)):
            raise BedError('The batched env resets as a whole, from one seed. Use vectorization_mode="sync" instead.')
        super().reset(seed=seed)
        observation, info = self.episodes.reset(self.np_random, options)
        return observation, self._marked(info)

    def step(self, actions: Any) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Run one action in each episode. One that ended on the last step ignores its action, and is reset."""
        reward: Any
        if self.episodes.ended.all():
            (observation, info), reward = self.episodes.reset(self.np_random), self._own(np.zeros(self.num_envs))
        else:
            observation, reward, _, info = self.episodes.step(actions, self.np_random)
        ended = self.episodes.ended
        if self.autoreset_mode is AutoresetMode.SAME_STEP and ended.any():
            observation, marked = self._reset_now(ended, observation, info)
        else:
            marked = self._marked(info, is_success=ended)
        outcome: tuple[Any, ...] = reward, self._own(ended), self._own(np.zeros_like(ended))
        if self.tensors:
            outcome = tuple(part.as_subclass(_NumPyReadable) for part in (reward.float(), *outcome[1:]))
        return observation, outcome[0], outcome[1], outcome[2], marked

    def action_masks(self) -> np.ndarray:
        """Which rows can still be queried, `(B, N)`."""
        return self.episodes.action_masks()

    def render(self) -> Any:
        """One picture for each episode, if `render_mode="rgb_array"`."""
        return tuple(map(self.episodes.render, range(self.num_envs))) if self.render_mode else None

    def _reset_now(self, ended: np.ndarray, last: Observation, info: dict[str, Any]) -> tuple[Observation, Any]:
        rows, final = np.flatnonzero(ended), np.full(self.num_envs, None)
        final[rows] = [{name: value[row] for name, value in last.items()} for row in rows]
        episodes, rng = self.episodes, self.np_random
        observation, fresh = episodes.reset(rng) if ended.all() else episodes.restart(rows, rng)
        finals = {"final_obs": final, "final_info": self._marked(info, **dict.fromkeys(info, ended))}
        return observation, self._marked(fresh | finals, final_obs=ended, final_info=ended)

    def _marked(self, info: dict[str, Any], **partial: np.ndarray) -> dict[str, Any]:
        """`info` with Gymnasium's masks, which are true everywhere unless `partial` gives one."""
        everywhere = np.full(self.num_envs, True)
        return info | {f"_{name}": self._own(partial.get(name, everywhere)) for name in info}

    def _own(self, array: np.ndarray) -> Any:
        return torch.tensor(array, device=self.device) if self.tensors else array.copy()
