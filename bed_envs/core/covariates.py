"""Subjects in a simulated episode: each step has one, whose covariates are seen before the design is chosen.

They are drawn with the problem, so all agents meet the same subjects. One for whom the rule or the budget leaves no
design is passed over for a spare, as a patient who is not eligible would be.
"""

from collections.abc import Callable

from torch import Tensor

from bed_envs.core.batch import take
from bed_envs.core.layout import Layout
from bed_envs.core.state import State, Truth

_SUBJECTS_TRIED = 32  # in one step, after which the study is taken to have no design left


def subjects_per_step(layout: Layout) -> int:
    """K, how many subjects `Truth.subjects` needs for each step."""
    may_be_closed = layout.restricted or (layout.has_costs and layout.budget is not None)
    return _SUBJECTS_TRIED if may_be_closed else 1


def with_eligible_subject(state: State, subjects: Tensor, is_eligible: Callable[[State], Tensor]) -> State:
    """The state with the first of each problem's `subjects (B, K, V)` that `is_eligible`, or else with the last."""
    chosen, *spares = subjects.unbind(1)
    for spare in spares:
        is_settled = is_eligible(state.with_subject(chosen))
        if is_settled.all():
            break
        chosen = chosen.where(is_settled[:, None], spare)
    return state.with_subject(chosen)


def with_next_subject(
    layout: Layout, state: State, truth: Truth, goes_on: Tensor | None, count_step: Callable[[State], State]
) -> State:
    """The state, whose present step is not counted yet, with the subject of the next.

    `count_step` counts that step, and ends the episodes that then have no design. `goes_on (B,)` is false after a stop.
    """
    if not layout.covariate_dim:
        return state
    next_step = (layout.horizon + 1 - state.steps_left).clamp_max(layout.horizon - 1)
    ends = state.steps_left <= 1 if goes_on is None else (state.steps_left <= 1) | ~goes_on
    subjects = take(truth.subjects, next_step[:, None])[:, 0]
    return with_eligible_subject(state, subjects, lambda tried: ends | (count_step(tried).steps_left > 0))
