"""When a planned study learns its results, and which designs a plan must follow beside those that it may choose."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from bed_agents.planning.limits import clamped
from bed_envs.core.futures import Shortlist
from bed_envs.core.state import State
from bed_envs.core.task import Brief

_SUBJECT_COLUMNS = 48  # for all the typical subjects together, each of whom needs one for every design
_MIN_SUBJECTS, _MAX_SUBJECTS = 4, 12


class Schedule(NamedTuple):
    """Designs are run in batches of `batch_size`. After each batch, all results arrive but those of the last `delay`.

    A study stops only between batches. A plan's first design ends the present batch, whose others are pending.
    """

    delay: int = 0
    batch_size: int = 1

    @property
    def most_pending(self) -> int:
        """The most designs that are pending when one of a later batch is chosen."""
        return self.delay + self.batch_size - 1

    def ends_batch(self, n_steps: int) -> bool:
        """Whether a batch is complete after so many steps of a plan."""
        return (n_steps - 1) % self.batch_size == 0


@dataclass(frozen=True)
class Columns:
    """All the designs whose results a plan follows, and where each kind is among them.

    Attributes:
        shortlist: the designs, for which a predictor makes its `Futures`.
        choices: `(B, 1 + M, P)`, where the P designs to choose among are: for the present subject, and then for each of
            M typical ones, who stand for those of later steps.
        pending: `(B, Q)`, where the pending designs are, oldest first.
    """

    shortlist: Shortlist
    choices: Tensor
    pending: Tensor

    @classmethod
    def of(cls, task: Brief, state: State, chosen: Shortlist, looks_ahead: bool) -> Self:
        """The columns for a choice among `chosen`. Only a plan that `looks_ahead` meets later subjects.

        If the problems differ in their number of pending designs, each one's newest are followed, as many as all have.
        """
        pending = _newest_pending(state)
        if not (task.layout.continuous or task.layout.covariate_dim):
            return cls._of_distinct_rows(state, chosen, pending)
        n_problems, n_designs = chosen.rows.shape
        states = [state]
        if looks_ahead and task.layout.covariate_dim:
            n_subjects = clamped(_SUBJECT_COLUMNS // n_designs, _MIN_SUBJECTS, _MAX_SUBJECTS)
            subjects = task.typical_subjects(n_subjects).to(state.covariates)
            states += [state.but(covariates=subject.expand(n_problems, -1)) for subject in subjects]
        designs = torch.cat([*(each.for_subject(chosen.designs) for each in states), pending.designs], 1)
        rows = torch.cat([chosen.rows.repeat(1, len(states)), pending.rows], 1)
        places = torch.arange(rows.shape[1], device=rows.device).expand_as(rows)
        choices, pending_places = places.tensor_split([len(states) * n_designs], 1)
        return cls(Shortlist(designs, rows), choices.unflatten(1, (len(states), n_designs)), pending_places)

    @classmethod
    def _of_distinct_rows(cls, state: State, chosen: Shortlist, pending: Shortlist) -> Self:
        """List each row of a pool once, or a ranking would count it twice. Other rows fill the places left over."""
        wanted = torch.cat([chosen.rows, pending.rows], 1)
        is_wanted = torch.zeros_like(state.action_mask).scatter(1, wanted, True)
        order = is_wanted.byte().argsort(dim=1, descending=True, stable=True)
        places = order.argsort(dim=1)
        shortlist = Shortlist.of_rows(state, order[:, : wanted.shape[1]])
        return cls(shortlist, places.gather(1, chosen.rows)[:, None], places.gather(1, pending.rows))


def has_pending(state: State) -> bool:
    """Whether every problem has a pending design."""
    return bool(state.pending_mask.shape[1]) and bool(state.n_pending().all())


def _newest_pending(state: State) -> Shortlist:
    if not has_pending(state):
        return Shortlist(state.history_x[:, :0], state.history_row[:, :0])
    state = state.with_pending_packed().with_pending_slots(int(state.n_pending().min()))
    return Shortlist(state.pending_x, state.pending_row)
