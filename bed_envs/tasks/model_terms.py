"""A `ModelTask`'s designs, decisions and parameters as its user gave them, beside the tensors that stand for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bed_envs.core.model import Draws
from bed_envs.core.prior import Prior, is_frame
from bed_envs.core.vocabulary import Unknowns
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.numbers import numbers_of
from bed_envs.tasks.box import check_bounds

MAX_DECISIONS = 10_000


@dataclass(frozen=True, eq=False)
class Designs:
    """A box with its `bounds (D, 2)`, or a pool with its `rows` as Python numbers."""

    names: list[str]  # of the columns, if they have any
    candidates: Tensor  # (N, D), with no rows in a box
    bounds: Tensor | None = None
    rows: list[Any] | None = None

    @classmethod
    def of(cls, bounds: Any, candidates: Any) -> "Designs":
        """From the arguments of these names."""
        if (bounds is None) == (candidates is None):
            raise BedError("Give either bounds, for a box of designs, or candidates, for a pool.")
        if candidates is None:
            named = isinstance(bounds, Mapping)
            box = check_bounds(list(bounds.values()) if named else bounds, None)
            return cls(list(map(str, bounds)) if named else [], torch.empty(0, len(box), device="cpu"), bounds=box)
        pool = _rows_of("candidates", candidates).float()
        pool, rows = pool.view(len(pool), -1), _as_given(candidates)
        names = list(map(str, candidates)) if is_frame(candidates) else []
        return cls(names, pool, rows=np.reshape(rows, -1).tolist() if pool.shape[1] == 1 else rows)


@dataclass(frozen=True, eq=False)
class Decisions:
    """The `options (K, ...)` that a utility function gets, and what the user calls each."""

    options: Tensor
    given: list[Any]

    @classmethod
    def of(cls, decisions: Any) -> "Decisions":
        """From numbers, rows of them, or names, which stand for 0 to K - 1."""
        if isinstance(decisions, list | tuple) and all(isinstance(each, str) for each in decisions):
            options, given = torch.arange(len(decisions), device="cpu"), list(decisions)
        else:
            options, given = _rows_of("decisions", decisions), _as_given(decisions)
        check_int("the number of decisions", len(options), 2, MAX_DECISIONS)
        return cls(options, given)

    def own(self, decision: Tensor) -> Any:
        """The user's value for one of the options."""
        matches = (self.options == decision.cpu()).view(len(self.options), -1).all(1)
        return self.given[int(matches.byte().argmax())]


def unknowns_of(prior: Prior, draws: Draws) -> Unknowns:
    """Each number of the parameters under the `draws` of one problem, and the chance of each class of a Categorical."""
    values = prior.values(draws.points[0])
    names, rows = prior.labels(), [prior.flatten(values).T]
    for name, count in prior.classes.items():
        names += [f"{name} = {each}" for each in range(count)]
        rows.append((values[name] == torch.arange(count, device=draws.points.device)[:, None]).double())
    return Unknowns(names, torch.cat(rows), draws.weights)


def _rows_of(name: str, values: Any) -> Tensor:
    """A user's array of one or two axes."""
    array = numbers_of(name, values)
    if array.dim() not in (1, 2) or not array.numel():
        raise BedError(
            f"{name} must be a list of finite numbers, or of equally long rows of them, not {values!r:.200}."
        )
    return array


def _as_given(values: Any) -> list[Any]:
    """The rows of an array as Python numbers. A float32 comes back as the short decimal that it was made from."""
    array = values.numpy(force=True) if torch.is_tensor(values) else np.asarray(values)
    return (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()
