"""Taking a distribution apart into its numbers, and making a batch of it from the numbers of many like it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.transforms import _InverseTransform

Leaf = Tensor | float


def leaves_of(part: Any) -> list[Leaf]:
    """The tensors and numbers in a distribution, in a fixed order. A tensor is its own only leaf."""
    if _is_leaf(part):
        return [part]
    inner = part if isinstance(part, list) else _fields(part).values()
    return [leaf for each in inner for leaf in leaves_of(each)]


def as_tensors(leaves: Sequence[Leaf]) -> list[Tensor]:
    """The leaves, with each plain number as a tensor in float64."""
    return [
        leaf if isinstance(leaf, Tensor) else torch.tensor(leaf, dtype=torch.float64, device="cpu") for leaf in leaves
    ]


def structure_of(part: Any) -> Any:
    """All of a distribution but its leaves: two can be stacked only if this is equal."""
    if _is_leaf(part):
        return None
    if isinstance(part, list):
        return [structure_of(each) for each in part]
    return type(part), {name: structure_of(value) for name, value in _fields(part).items()}


def stacked(template: Any, leaves: Sequence[Tensor], leading: Sequence[int], n_replaced: int = 0) -> Any:
    """A distribution like `template`, from `leaves` with `leading` axes, which replace `n_replaced` of its batch's.

    A plain number that is the same throughout stays one.
    """
    return _rebuilt(template, iter(leaves), torch.Size(leading), n_replaced, 0)


def _rebuilt(part: Any, leaves: Iterator[Tensor], leading: torch.Size, n_replaced: int, rank: int) -> Any:
    """`stacked`, for a `part` that must broadcast with values which have `rank` axes after the leading ones."""
    if _is_leaf(part):
        leaf = next(leaves)
        if not isinstance(part, Tensor) and (leaf == part).all():
            return part
        own = leaf.shape[len(leading) :]
        padded = leaf.reshape(*leading, *[1] * (rank - len(own)), *own)
        return padded.to(part.dtype) if isinstance(part, Tensor) and not part.is_floating_point() else padded
    if isinstance(part, list):
        return [_rebuilt(each, leaves, leading, n_replaced, rank) for each in part]
    if not isinstance(part, Distribution | Transform):
        return part
    clone = object.__new__(type(part))
    if isinstance(part, Transform):
        vars(clone)["_inv"] = None  # it is made again when asked for
    if isinstance(part, Distribution):
        rank = len(part.batch_shape[n_replaced:] + part.event_shape)
    for name, value in _fields(part).items():
        vars(clone)[name] = _rebuilt(value, leaves, leading, n_replaced, rank)
    if isinstance(part, Distribution):
        vars(clone)["_batch_shape"] = leading + part.batch_shape[n_replaced:]
    return clone


def _is_leaf(part: Any) -> bool:
    return isinstance(part, Tensor | int | float) and not isinstance(part, bool)


def _fields(part: Any) -> dict[str, Any]:
    """The attributes of a distribution or a transform, but for the inverse that points back at a transform."""
    if not isinstance(part, Distribution | Transform):
        return {}
    points_back = isinstance(part, Transform) and not isinstance(part, _InverseTransform)
    return {name: value for name, value in vars(part).items() if not (points_back and name == "_inv")}
