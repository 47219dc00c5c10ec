"""What Stable-Baselines3 would pickle, as plain data: classes by name, schedules as tables, attributes as JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from bed_envs.support.errors import BedError

_POINTS = np.linspace(0, 1, 1001)
_NETWORK, _OWN = "network.", "policy."


@dataclass(frozen=True)
class Tabulated:
    """A schedule that is known at evenly spaced points, and is straight between them."""

    values: np.ndarray

    def __call__(self, remaining: float) -> float:
        """The value when the share `remaining` of training is left."""
        return float(np.interp(remaining, _POINTS, self.values))


def tabulate(schedule: Schedule) -> Tensor:
    """The values `(1001,)` from which `Tabulated` rebuilds a schedule."""
    return torch.tensor([float(schedule(float(point))) for point in _POINTS], dtype=torch.float64, device="cpu")


def is_plain(value: Any) -> bool:
    """Whether JSON can hold a value."""
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def weights_of(policy: nn.Module) -> dict[str, Tensor]:
    """A policy's tensors under their stored names: the network's own, and "policy.NAME" for a subclass's others."""
    return {
        name.removeprefix(_NETWORK) if name.startswith(_NETWORK) else _OWN + name: value
        for name, value in policy.state_dict().items()
    }


def policy_state(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `weights_of`, for `load_state_dict`."""
    return {name.removeprefix(_OWN) if name.startswith(_OWN) else _NETWORK + name: v for name, v in weights.items()}


def describe_policy(policy_class: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A policy's class and keywords, for a card. Keywords that JSON can't hold are only named."""
    keywords = dict(keywords)
    if "optimizer_class" in keywords:
        keywords["optimizer_class"] = keywords["optimizer_class"].__name__
    plain = {name: value for name, value in keywords.items() if is_plain(value)}
    return {"class": policy_class.__name__, "keywords": plain, "left_out": sorted(keywords.keys() - plain.keys())}


def policy_keywords(described: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that `describe_policy` stored."""
    if described.get("left_out"):
        raise BedError(f"This policy's {described['left_out']} could not be saved. Load it with policy_kwargs=...")
    keywords = dict(described.get("keywords", {}))
    if "optimizer_class" in keywords:
        keywords["optimizer_class"] = subclass(torch.optim.Optimizer, keywords["optimizer_class"], "policy_kwargs")
    return keywords


def subclass(base: type, name: str, option: str) -> Any:
    """The class called `name` that is `base` or derives from it. A file never causes an import."""
    family = [base]
    for member in family:
        family += member.__subclasses__()
    found = [member for member in family if member.__name__ == name]
    if not found:
        raise BedError(f"This TNDP was saved with the subclass {name}. Import that first, or load with {option}=...")
    return found[-1]
