"""A task in its user's terms: what its designs, results, decisions and unknowns are called in a real study."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from bed_envs.core.state import Belief, State

_POINTS = 300  # quantiles that stand for a continuous distribution; 2.5% and 97.5% are among their levels
_MOST_DRAWS, _FEWEST_DRAWS = 16_384, 128
_MAX_NUMBERS = 1 << 23  # in a sample of joint draws


class Unknowns(NamedTuple):
    """The marginal distributions of M named quantities, as S weighted values of each."""

    names: Sequence[Any]
    values: Tensor  # (M or 1, S), in the user's units
    weights: Tensor  # (M or 1, S), which sum to 1 over S

    @classmethod
    def of_chances(cls, names: Sequence[Any], chances: Tensor) -> "Unknowns":
        """Statements that are true with these `chances (M,)`."""
        return cls(names, chances.new_tensor([[0.0, 1.0]]), torch.stack([1 - chances, chances], 1))

    @classmethod
    def of_quantiles(cls, names: Sequence[Any], quantile: Callable[[Tensor], Any]) -> "Unknowns":
        """Continuous quantities, whose `quantile` function takes levels `(S,)` to values `(M, S)`."""
        levels = (torch.arange(_POINTS, dtype=torch.float64, device="cpu") + 0.5) / _POINTS
        return cls(names, torch.as_tensor(quantile(levels)), torch.full_like(levels, 1 / _POINTS)[None])


class JointDraws(NamedTuple):
    """S weighted draws of a joint distribution."""

    values: Any  # (S, ...), or a dict of such tensors, in the user's units
    weights: Tensor  # (S,), which sum to 1

    @classmethod
    def equally_weighted(cls, values: Tensor) -> "JointDraws":
        """A plain sample `(S, ...)`."""
        return cls(values, torch.full((len(values),), 1 / len(values), dtype=torch.float64, device=values.device))

    @staticmethod
    def affordable(width: int, most: int = _MOST_DRAWS) -> int:
        """How many draws to take, up to `most`, if each has `width` numbers."""
        return min(max(_MAX_NUMBERS // max(width, 1), _FEWEST_DRAWS), most)


@dataclass(frozen=True, kw_only=True, eq=False)
class Vocabulary:
    """What `Live` and `bed-suggest --task` need to speak to a user. Each function is about one problem.

    Attributes:
        design: a name for each column of a design in a log. By default "design", or "design_1" and so on.
        result: likewise for the numbers of a result.
        covariates: likewise for a subject's covariates.
        encode_covariates: a subject's covariates `(V,)` in float64 to those that a `State` holds. By default, rounded.
        rows: what each row of the pool is called: text, a number, or a list of numbers. By default its place, from 0.
        aliases: other names for the rows, by the heading that they have in the user's table, such as an item's id.
        bounds: `(D, 2)`, the user's units at the ends of the action box. By default -1 and 1.
        outcomes: the only results that there are, such as `(0, 1)`.
        exact: the task can use all the digits of a result, which its `State` then keeps in float64 as well.
        measure: `(row, result as the user gave it)` to the number that a `State` holds. In a box the row is -1.
        free: the names of what is known of a case before any experiment, such as a patient's age.
        start: what is known, by those names or by those of `rows`, to a first state with a batch of 1 and no
            simulated result. By default the study starts as a problem of the task does.
        decision: a decision, without the batch axis, to the user's word for it. By default as `info` shows it.
        unknowns: `(state, belief)`, with a batch of 1, to what the study learns about. By default the belief's targets.
        joint: likewise to joint draws of it, which `Live.posterior(of=...)` needs if there are several `unknowns`.
    """

    design: Sequence[str] = ()
    result: Sequence[str] = ()
    covariates: Sequence[str] = ()
    encode_covariates: Callable[[Tensor], Tensor] = Tensor.float
    rows: Sequence[Any] | None = None
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    bounds: Tensor | None = None
    outcomes: Sequence[float] | None = None
    exact: bool = False
    measure: Callable[[int, Any], float] | None = None
    free: Sequence[str] = ()
    start: Callable[[Mapping[Any, Any]], State] | None = None
    decision: Callable[[Tensor], Any] | None = None
    unknowns: Callable[[State, Belief], Unknowns] | None = None
    joint: Callable[[State, Belief], JointDraws] | None = None


def column_names(given: Sequence[str], stem: str, count: int) -> list[str]:
    """The names `given`; or else `stem` for one column, and "stem_1" and so on for several."""
    return list(given or ([stem] if count == 1 else [f"{stem}_{place + 1}" for place in range(count)]))


@runtime_checkable
class Speaks(Protocol):
    """A task that has its own words. Any other gets `Vocabulary()`."""

    def vocabulary(self) -> Vocabulary:
        """The task in its user's terms."""


def vocabulary_of(task: object) -> Vocabulary:
    """A task's own vocabulary, or the default one."""
    return task.vocabulary() if isinstance(task, Speaks) else Vocabulary()
