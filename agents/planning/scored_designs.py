"""Designs with their one-step values, and how to cut many of them down to a diverse few."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from bed_envs.core.batch import Batch, take
from bed_envs.core.futures import Shortlist, in_turn
from bed_envs.core.layout import Layout

_GOLDEN_RATIO = 0.618034  # its multiples spread evenly over [0, 1)
_TIE_BREAK = 1e-6  # of the largest value
_TIE_DECIMALS = 11  # values that agree to so many decimals of the largest are tied


@dataclass(frozen=True)
class ScoredDesigns(Batch):
    """P designs of each problem with their one-step values. Every field but `designs` is `(B, P)`."""

    designs: Tensor  # (B, P, D)
    rows: Tensor  # in the pool, or -1 in a box
    open: Tensor  # whether it can be run now
    gains: Tensor  # the expected Decision Utility Gain
    informativeness: Tensor  # how much its result tells about which decision is best
    costs: Tensor
    harm: Tensor
    charges: Tensor  # price x cost, plus the harm

    @property
    def shortlist(self) -> Shortlist:
        """The designs without their values."""
        return Shortlist(self.designs, self.rows)

    @property
    def n_designs(self) -> int:
        """P, the number of designs for each problem."""
        return self.rows.shape[1]

    @property
    def net_gains(self) -> Tensor:
        """The expected gain less the charges, `(B, P)`."""
        return self.gains - self.charges

    @property
    def first(self) -> Self:
        """Only the first design of each problem, `(B, 1)`."""
        return self.map(lambda field: field[:, :1])

    def with_ties_broken(self, values: Tensor) -> Tensor:
        """The `values (B, P)` plus a trace of the informativeness, since many a single result can gain nothing."""
        informativeness = self.informativeness / self.informativeness.amax(1, keepdim=True).clamp_min(1e-300)
        scale = values.abs().amax(1, keepdim=True).clamp_min(1e-200)
        return values + _TIE_BREAK * informativeness * scale

    def actions(self, layout: Layout) -> Tensor:
        """The designs as actions: rows `(B, P)` or points `(B, P, D)`."""
        return layout.actions.select(self.rows, self.designs)

    def select(self, picks: Tensor) -> Self:
        """The designs at the positions `picks (B, Q)`."""
        return self.map(lambda field: take(field, picks))

    def extended(self, *others: Self) -> Self:
        """These designs followed by the `others`."""
        parts = [vars(each) for each in (self, *others)]
        return type(self)(**{name: torch.cat([part[name] for part in parts], 1) for name in vars(self)})

    def ranking(self, values: Tensor) -> Tensor:
        """The positions `(B, P)` by falling `values (B, P)`, open designs first. A tie goes to the earlier design."""
        scale = values.where(self.open, 0.0).abs().amax(1, keepdim=True).clamp_min(1e-300)
        rounded = (values.double() / scale).round(decimals=_TIE_DECIMALS)
        return rounded.masked_fill(~self.open, -torch.inf).argsort(dim=1, descending=True, stable=True)

    def top(self, values: Tensor, count: int) -> Self:
        """The `count` designs with the largest `values (B, P)`, best first."""
        return self.select(self.ranking(values)[:, :count])

    def most_informative(self) -> Self:
        """The open design `(B, 1)` with the most informativeness for its cost."""
        return self.top(self.informativeness / self.costs.clamp_min(1e-30), 1)


def diverse_subset(
    layout: Layout, tried: ScoredDesigns, first: ScoredDesigns, count: int, *more_scores: Tensor
) -> ScoredDesigns:
    """`count` designs for plans to choose among: `first (B, 1)`, and then the best of the `tried` by several scores.

    The scores take turns. They are the net gain, the informativeness, that for each unit of cost, that times a
    quasi-random factor, and any `more_scores (B, N)`.
    """
    is_new = layout.actions.differ(tried.actions(layout), first.actions(layout))
    usable = is_new & (tried.open | layout.restricted)  # a rule may open a design later
    positions = torch.arange(1, tried.n_designs + 1, device=usable.device)
    quasi_random = (positions * _GOLDEN_RATIO + 0.5) % 1
    scores = [
        tried.net_gains.where(tried.open, -torch.inf),
        tried.informativeness,
        tried.informativeness / tried.costs.clamp_min(1e-30),
        tried.informativeness * quasi_random**4,
        *more_scores,
    ]
    picks = in_turn([score.where(usable, -torch.inf) for score in scores], min(count, tried.n_designs) - 1)
    return first.extended(tried.but(open=tried.open & is_new).select(picks))
