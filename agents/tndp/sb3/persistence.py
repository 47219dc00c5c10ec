"""Saving and loading a `TNDP`, with Stable-Baselines3's signatures and without its pickles."""

import warnings
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable
from typing import Any, Self

import torch
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_system_info

from bed_agents.tndp.sb3 import plain_data
from bed_agents.tndp.sb3.learning import Learner
from bed_agents.tndp.sb3.policies import TNDPPolicy
from bed_agents.tndp.settings import SETTING_NAMES, SHAPE_THE_NETWORK
from bed_agents.tndp.storage import files
from bed_envs.support.errors import BedError, check_choice
from bed_envs.support.files import PathLike
from bed_envs.support.values import NotStorable, decode, encode

_SAVED = ["verbose", "tensorboard_log", "completed", "ep_info_buffer", "ep_success_buffer", "_stats_window_size"]
_SAVED += ["_episode_num", "_total_timesteps"]  # beside the card's own entries, and any attribute that a user adds


class Persistent(Learner):
    """The methods of `TNDP` that write and read its weights, card, optimiser and attributes."""

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy.optimizer", "policy"], []

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """Take weights, and any optimiser's state, from `get_parameters` or from what `load` reads."""
        if isinstance(load_path_or_dict, dict):
            own_optimizer: Any = {"policy.optimizer": self.policy.optimizer.state_dict()}
            return super().set_parameters(own_optimizer | load_path_or_dict, exact_match, device)
        card, weights, optimizer = files.read(load_path_or_dict)
        different = [
            name for name in SHAPE_THE_NETWORK if card["settings"].get(name) not in (None, getattr(self, name))
        ]
        if different and exact_match:
            raise BedError(f"{load_path_or_dict} holds a network with another {different[0]}. Use TNDP.load.")
        self.policy.load_state_dict(plain_data.policy_state(weights), strict=exact_match)
        optimizer.pop("schedule", None)
        files.restore(self.policy, weights, {} if different else optimizer)

    def save(  # type: ignore[override]
        self, path: files.Place, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write the weights, their card and the optimiser's state to `path` (.zip), atomically, or to an open file.

        Attributes are saved as JSON, except for those in `exclude` and not in `include`; a schedule, as a table.
        Arrays, tensors, tables, paths and dates come back as they were. A function or another object is left out.
        """
        dropped = {*(exclude or ()), *self._excluded_save_params()} - {*(include or ())}
        attributes, typed = {}, {}
        for name in sorted({*_SAVED, *vars(self).keys() - self._built_in_attributes()} - dropped):
            value = getattr(self, name)
            value = list(value) if isinstance(value, deque) else value
            value = str(value) if name == "tensorboard_log" and value else value
            if name in _SAVED and plain_data.is_plain(value):
                attributes[name] = value
                continue
            try:
                typed[name] = encode(value)
            except NotStorable:
                warnings.warn(f"TNDP saves JSON and no pickles, so it leaves out the attribute {name!r}.", stacklevel=2)
        optimizer = files.flatten(self.policy.optimizer)
        if getattr(self.lr_schedule, "__func__", None) is not Learner._cosine:
            optimizer["schedule"] = plain_data.tabulate(self.lr_schedule)
        place: Any = path if hasattr(path, "write") else files.archive_path(path)
        card = self._full_card() | {"attributes": attributes, "typed_attributes": typed}
        files.write_archive(place, card, plain_data.weights_of(self.policy), optimizer)

    def export(self, folder: PathLike) -> None:
        """Write only the weights and their card, as model.safetensors and model.json."""
        files.write_folder(folder, self._full_card(), plain_data.weights_of(self.policy))

    @classmethod
    def load(  # type: ignore[override]
        cls,
        path: files.Place,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **options: Any,
    ) -> Self:
        """Read what `save`, `export` or `bed-train` wrote, onto any device.

        `options` and `custom_objects` override settings and saved attributes, `policy_class` and `policy_kwargs`.
        """
        if print_system_info:
            print("== CURRENT SYSTEM INFO ==")
            get_system_info()
        card, weights, optimizer = files.read(path)
        attributes, described = card.pop("attributes", {}), card.pop("policy", {})
        attributes |= {name: decode(value) for name, value in card.pop("typed_attributes", {}).items()}
        known = [*SETTING_NAMES, *_SAVED, *attributes, "seed", "lr_schedule", "policy_class", "policy_kwargs"]
        for name in options:
            check_choice("option of TNDP.load", name, known)
        options = {name: value for name, value in (custom_objects or {}).items() if name in known} | options
        policy = options.pop("policy_class", None)
        policy = policy or plain_data.subclass(TNDPPolicy, described.get("class", "TNDPPolicy"), "policy_class")
        keywords = options.pop("policy_kwargs") if "policy_kwargs" in options else plain_data.policy_keywords(described)
        agent = cls._empty(policy, device, keywords)
        if "schedule" in optimizer:
            attributes["learning_rate"] = plain_data.Tabulated(optimizer.pop("schedule").numpy())
        agent.seed, trained = options.pop("seed", card["seed"]), card["trained"]
        agent.num_timesteps, agent._n_updates, agent.seconds = trained["steps"], trained["updates"], trained["seconds"]
        agent.card, agent.completed = card, (agent.num_timesteps, agent.seconds)
        try:
            agent._setup_model()
            agent.policy.load_state_dict(plain_data.policy_state(weights))
            files.restore(agent.policy, weights, optimizer)
        except (KeyError, TypeError, RuntimeError, ValueError) as error:
            raise BedError(
                f"The {files.CARD} and the weights in {path} don't agree ({error!s:.200}). Restore them."
            ) from error
        for name, value in (attributes | options).items():
            is_buffer = name in ("ep_info_buffer", "ep_success_buffer") and value is not None
            setattr(agent, name, deque(value, agent._stats_window_size) if is_buffer else value)
        if env is not None:
            agent.set_env(env, force_reset)
        return agent

    def _full_card(self) -> dict[str, Any]:
        rate = self.learning_rate(1.0) if callable(self.learning_rate) else self.learning_rate
        card = self.card | {
            "layout": self.card["layout"] | {"k": self.policy.network.encoder.layout.k},
            "settings": self.card["settings"] | {"learning_rate": float(rate)},
            "seed": self.seed,
            "trained": {"steps": self.num_timesteps, "updates": self._n_updates, "seconds": self.seconds},
        }
        if self.policy_class is not TNDPPolicy or self.policy_kwargs:
            card["policy"] = plain_data.describe_policy(self.policy_class, self.policy_kwargs)
        return card

    @classmethod
    @abstractmethod
    def _empty(cls, policy: type[TNDPPolicy], device: torch.device | str, policy_kwargs: dict[str, Any]) -> Self:
        """An agent with no env and no network yet, for `load` to fill."""

    @staticmethod
    @abstractmethod
    def _built_in_attributes() -> set[str]:
        """The names of the attributes that every TNDP may have, as against a user's own."""
