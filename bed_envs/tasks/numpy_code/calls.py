"""The ways in which a user's function may take its arguments, and one call of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent

from bed_envs.core.functions import broadcasts_to, map_tensors
from bed_envs.support.densities import on_device
from bed_envs.support.distributions import expanded
from bed_envs.support.scipy_distributions import from_scipy

Returned = Distribution | Tensor
_CPU = torch.device("cpu")


class Batching(Enum):
    """How much one call takes."""

    ALL = "draws and items with three leading axes that broadcast"
    DRAW = "one draw, and items (Q, ...) that are distinct and in rising order"
    PAIR = "one draw and one item"


@dataclass(frozen=True)
class Convention:
    """A calling convention: how much one call takes, and whether as NumPy's arrays and numbers or as tensors."""

    batching: Batching
    as_arrays: bool

    def leading(self, n_items: int, n_draws: int) -> tuple[int, ...]:
        """The leading axes of what one call returns."""
        return {Batching.ALL: (1, n_items, n_draws), Batching.DRAW: (n_items,), Batching.PAIR: ()}[self.batching]

    def arguments(self, draws: Any, items: Tensor) -> tuple[Any, Any]:
        """The arguments of one call, for `draws (S, ...)` and `items (Q, ...)`. S or Q is 1 if it takes no more."""
        if self.batching is Batching.ALL:
            return self.converted((map_tensors(lambda each: each[None, None], draws), items[None, :, None]))
        draw = map_tensors(lambda each: each[0], draws)
        return self.converted((draw, items if self.batching is Batching.DRAW else items[0]))

    def converted(self, arguments: Any) -> Any:
        """Copies of the tensors on the CPU, or arrays, since the function may change them."""
        if self.as_arrays:
            return map_tensors(lambda each: each.numpy(force=True).copy()[()], arguments)
        return map_tensors(lambda each: each.detach().cpu().clone(), arguments)


def as_distribution(returned: Any, leading: Sequence[int]) -> Distribution:
    """What a likelihood returned, as torch's distribution with the `leading` batch. Further axes are its event."""
    distribution = from_scipy(returned)
    if not isinstance(distribution, Distribution):
        raise TypeError(f"it returned a {type(returned).__name__}, and not a distribution")
    further = _further_axes(distribution.batch_shape, leading)
    distribution = expanded(on_device(distribution, _CPU, None), torch.Size([*leading, *further]))
    return Independent(distribution, len(further), validate_args=False) if further else distribution


def as_numbers(returned: Any, leading: Sequence[int]) -> Tensor:
    """What a function of numbers returned, as a tensor with the `leading` axes."""
    if isinstance(returned, list | tuple):
        returned = torch.stack([as_numbers(each, ()) for each in returned], -1)
    values = torch.as_tensor(returned, dtype=torch.float64, device=_CPU)
    return values.expand((*leading, *_further_axes(values.shape, leading)))


Reader = Callable[[Any, Sequence[int]], Returned]  # one of those two


def _further_axes(shape: Sequence[int], leading: Sequence[int]) -> Sequence[int]:
    """The axes after the `leading` ones, of which only the problems' and the items' may be left to broadcast."""
    given = tuple(shape[: len(leading)])
    if not broadcasts_to(given, leading) or given[-1:] != tuple(leading[-1:]):
        raise ValueError(f"it returned shape {tuple(shape)}, where {tuple(leading)} was due")
    return shape[len(leading) :]
