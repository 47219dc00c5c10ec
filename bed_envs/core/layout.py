"""A task's sizes and conventions, and the limits on those sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from torch import Tensor

from bed_envs.core.actions import ActionSpace, BoxActions, PoolActions
from bed_envs.core.limits import MAX_CELLS, MAX_COLUMNS, MAX_HISTORY, MAX_HORIZON, MAX_MAGNITUDE, MAX_POOL
from bed_envs.core.state import State
from bed_envs.support.errors import BedError, check_int, check_number

Price = float | tuple[float, float] | None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The sizes and conventions of a task's observations. Making one checks the size limits.

    Attributes:
        design_dim: D, the number of columns in a design, any one-hot treatment included.
        n_candidates: N, the number of rows in the pool; or 0 when the action is a point of the box [-1, 1]^D.
        horizon: T, the number of experiments.
        n_initial: results known at the start.
        n_arms: K, the one-hot treatment columns at the end of a design.
        context_dim: G, the number of columns in `State.context`.
        context_is_design: the context is the point x* that the decision is about.
        k: how many best rows or points the decision names; 0 when it is not a ranking.
        unknown_scale: outcomes come in arbitrary units, so models scale them by what has been observed.
        repeats: a row can be run again and again, with fresh noise.
        has_costs: designs differ in cost; otherwise each costs 1.
        budget: the most that an episode may spend, or None.
        price: the utility that one unit of cost is worth, or None. With a price, the agent may stop. A pair
            (low, high) gives each problem its own; `charges.price_of` reads either.
        result_shape: () if a result is one number, and (R,) if it is several.
        shares_costs: running one row changes what others cost, by the task's `costs_after`.
        by_row: as in a ranking, every result belongs to a pool row, and the observation says to which.
        restricted: the task's `allowed` rules out designs by the history.
        has_harm: running a design loses utility, by the task's `harm`.
        exact_results: float32 would lose what a result says, so observations also have `exact_y`, in float64.
        delay: the steps after which a design's result arrives. Until then the design is pending.
        covariate_dim: V, the number of covariates that each step's subject has. They follow a design's D columns.
    """

    design_dim: int
    n_candidates: int
    horizon: int
    n_initial: int = 0
    n_arms: int = 0
    context_dim: int = 0
    context_is_design: bool = False
    k: int = 0
    unknown_scale: bool = False
    repeats: bool = False
    has_costs: bool = False
    budget: float | None = None
    price: Price = None
    result_shape: tuple[int, ...] = ()
    shares_costs: bool = False
    by_row: bool = False
    restricted: bool = False
    has_harm: bool = False
    exact_results: bool = False
    delay: int = 0
    covariate_dim: int = 0

    def __post_init__(self) -> None:
        check_int("the number of design columns", self.design_dim, 1, MAX_COLUMNS)
        check_int("n_candidates", self.n_candidates, 0, MAX_POOL)
        check_int("horizon", self.horizon, 1, MAX_HORIZON)
        check_int("n_initial", self.n_initial, 0, MAX_HISTORY)
        check_int("delay", self.delay, 0, MAX_HORIZON)
        check_int("the number of covariates", self.covariate_dim, 0, MAX_COLUMNS)
        check_int("candidates x design columns", self.n_candidates * self.n_columns, 0, MAX_CELLS)
        if self.budget is not None:
            check_number("budget", self.budget, 0, MAX_MAGNITUDE)
        vars(self).update(price=_checked_price(self.price), result_shape=tuple(self.result_shape))  # JSON gives lists
        vars(self).update(delay=int(self.delay))
        for size in self.result_shape:
            check_int("the numbers in one result", size, 1, MAX_COLUMNS)
        n_open = self.n_candidates - (self.n_initial if self.ranks or self.by_row else 0)
        if not self.actions.reusable and self.horizon > n_open:
            raise BedError(
                f"horizon={self.horizon} is above the pool, which has {max(n_open, 0)} rows to query. "
                "Lower the horizon or use more candidates."
            )
        if not self.continuous and self.k > self.n_candidates:
            raise BedError(f"k={self.k} is above the pool's {self.n_candidates} rows. Lower k.")

    def __getstate__(self) -> dict[str, Any]:
        """Only the fields, since users' stored models pickle a layout."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def actions(self) -> ActionSpace:
        """The action space, which handles rows, points and stop so that its callers need not tell them apart."""
        if self.continuous:
            return BoxActions(self.design_dim + self.can_stop, self.can_stop, reusable=True)
        return PoolActions(self.n_candidates + self.can_stop, self.can_stop, reusable=self.repeats)

    @cached_property
    def continuous(self) -> bool:
        """Whether actions are points of a box."""
        return self.n_candidates == 0

    @property
    def n_columns(self) -> int:
        """The columns of a design in a history or a pool: its own D, and then its subject's V covariates."""
        return self.design_dim + self.covariate_dim

    @property
    def ranks(self) -> bool:
        """Whether the decision names the best rows or points."""
        return self.k > 0

    @cached_property
    def can_stop(self) -> bool:
        """Whether there is a stop action: row N of a pool, or in a box a last coordinate above 0."""
        return self.price is not None

    @property
    def price_range(self) -> tuple[float, float] | None:
        """The lowest and highest price, if each problem has its own."""
        return self.price if isinstance(self.price, tuple) else None

    @property
    def spending_limit(self) -> float:
        """The budget, or infinity if there is none."""
        return math.inf if self.budget is None else self.budget

    @property
    def charged(self) -> bool:
        """Whether scores include `net_utility`, which then ranks the agents."""
        return self.costed or self.has_harm

    @cached_property
    def costed(self) -> bool:
        """Whether costs are counted: designs differ in cost, or there is a price or a budget."""
        return self.has_costs or self.can_stop or self.budget is not None

    @cached_property
    def ends_early(self) -> bool:
        """Whether costs or a rule may end an episode before the horizon, and so before the others of its batch."""
        return self.costed or self.restricted

    @cached_property
    def capacity(self) -> int:
        """The number of results in the history at the end of an episode, the initial ones included."""
        return self.n_initial + self.horizon

    @property
    def largest_batch(self) -> int:
        """The most problems whose pools and kernel matrices fit in a few gigabytes."""
        cells = (self.n_candidates + self.capacity) * self.n_columns + 16 * self.capacity**2
        return max(4 * MAX_CELLS // cells, 1)

    def outcome_units(self, state: State) -> tuple[Tensor | float, Tensor | float]:
        """The centre and the scale `(B, 1)` that standardise outcomes; 0 and 1 if the task's own units serve."""
        return state.outcome_scale() if self.unknown_scale else (0.0, 1.0)


def _checked_price(price: Any) -> Price:
    """A valid price, or range of prices, as a `Layout` holds it."""
    if price is None:
        return None
    if not isinstance(price, tuple | list):
        check_number("price", price, 0, MAX_MAGNITUDE)
        return price
    ends = [check_number("price", end, 0, MAX_MAGNITUDE) for end in price]
    if len(ends) != 2 or not 0 < ends[0] < ends[1]:
        raise BedError(f"A range of prices is (low, high) with 0 < low < high, not {price!r}.")
    return ends[0], ends[1]
