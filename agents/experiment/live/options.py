"""A live study's options side by side: what each decision is expected to earn, and its chance of being best."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from bed_agents.experiment.live.derived import label_of
from bed_agents.experiment.live.joint import gaussian_draws, target_draws
from bed_agents.experiment.live.marginals import Marginals
from bed_agents.experiment.live.progress import Progress
from bed_envs.core.draws import Draws
from bed_envs.core.mechanistic.prior import scalar_names
from bed_envs.core.protocols import ComparesArms, Ranks, pays
from bed_envs.core.state import Belief, Truth
from bed_envs.core.utility import EXCLUDED
from bed_envs.core.vocabulary import JointDraws, Unknowns
from bed_envs.support.errors import BedError
from bed_envs.utilities.parameters import Choice, DrawsWithLabels, Estimate, ParameterUtility
from bed_envs.utilities.positions import Positions


def options_table(progress: Progress, level: float) -> pd.DataFrame:
    """A row for each decision that can be named; or, if the decision is an estimate, for each quantity."""
    course, utility = progress.now, progress.codec.task.utility
    if isinstance(utility, ParameterUtility):
        return _of_a_model(progress, utility, level)
    if isinstance(utility, Ranks):
        return _of_a_ranking(progress, utility, level)
    if isinstance(utility, ComparesArms):
        return _of_arms(progress, utility.chances(course.belief)[0], level)
    if pays(utility):
        expected = course.belief.mean[0]
        return _table(_names(progress, torch.arange(len(expected))), target_draws(course), level, expected)
    if utility.needs_belief and course.decision.dim() == 1 and not course.decision.is_floating_point():
        return _of_any_pick(progress, level)
    return progress.marginals().summary(level)


def _of_a_model(progress: Progress, utility: ParameterUtility, level: float) -> pd.DataFrame:
    """The options of a `ModelTask`, on the draws that its decision rests on."""
    course, belief = progress.now, progress.now.belief
    draws = belief if isinstance(belief, Draws) else utility.believe(course.state, course.task.predictor)
    assert isinstance(draws, Draws)
    if isinstance(utility, Choice):
        expected = _predicted_labels(belief)
        expected = utility.expected_payoffs(draws)[0] if expected is None else expected
        return _table(_names(progress, utility.decisions), _payoffs(utility, draws), level, expected)
    if isinstance(utility, Estimate):
        quantities = utility.labels(draws.points)[0]
        names = scalar_names({label_of(utility.quantity, "estimate"): quantities[0].squeeze()})
        table = Marginals(Unknowns(names, quantities.T, draws.weights)).summary(level)
        predicted = _predicted_labels(belief)
        return table if predicted is None else table.assign(mean=predicted.double().numpy())
    if isinstance(utility, Positions):
        paired = utility.paired_with(course.decision, draws.points)[0]
        return Marginals(Unknowns(utility.model.prior.labels(), paired.T, draws.weights)).summary(level)
    return progress.marginals().summary(level)


def _payoffs(utility: Choice, draws: Draws) -> JointDraws:
    """Each decision's payoff `(S, K)` under the draws, which are thinned if that would be too many numbers."""
    n_draws = draws.points.shape[1]
    count = JointDraws.affordable(len(utility.decisions), most=n_draws)
    if count < n_draws:
        return JointDraws.equally_weighted(utility.labels(draws.thinned(count))[0])
    return JointDraws(utility.labels(draws.points)[0], draws.weights[0])


def _predicted_labels(belief: Belief) -> Tensor | None:
    """The means `(K,)` by which a network decides, if it predicts the payoffs or the quantities directly."""
    if isinstance(belief, DrawsWithLabels):
        return belief.label_mean[0]
    return None if isinstance(belief, Draws) else belief.mean[0]


def _of_a_ranking(progress: Progress, utility: Ranks, level: float) -> pd.DataFrame:
    """Each row or measured point that may be recommended. With k above 1, also its `chance_top` of the best k."""
    course, codec, state = progress.now, progress.codec, progress.now.state
    if codec.task.layout.continuous:
        x, y = (part[state.history_mask] for part in state.exact_history())
        return _table([codec.decode_design(point) for point in x], JointDraws.equally_weighted(y[None]), level, y)
    belief = utility.settle(state, course.belief)
    rows = (belief.mean[0] > EXCLUDED / 2).nonzero()[:, 0]
    values = gaussian_draws(course, belief, rows)
    table = _table([codec.decode_design(row) for row in rows], values, level, belief.mean[0, rows])
    if utility.k > 1:
        table["chance_top"] = _chances_among_best(values, utility.k).numpy()
    return table


def _of_arms(progress: Progress, chances: Tensor, level: float) -> pd.DataFrame:
    """Treatments that earn 1 if they are the best, which they are with these `chances (K,)`, and else 0."""
    best_arms = JointDraws(torch.eye(len(chances)), chances)
    return _table(_names(progress, torch.arange(len(chances))), best_arms, level, chances)


def _of_any_pick(progress: Progress, level: float) -> pd.DataFrame:
    """The options of a user's own `Utility` that picks a number: up to the highest that is best under any draw."""
    course, utility = progress.now, progress.codec.task.utility
    values, weights = target_draws(course)
    values = values.to(course.belief.mean)
    truth, state = Truth.of(values, values), course.state.map(lambda each: each.expand(len(values), *each.shape[1:]))
    try:
        picks, _ = utility.decide(state, Belief(values, torch.zeros_like(values), torch.zeros_like(values)))
        picks = torch.cat([picks, course.decision])
        decisions = torch.arange(min(int(picks.amin()), 0), int(picks.amax()) + 1)
        payoffs = torch.stack([utility.realised(each.expand(len(values)), state, truth) for each in decisions], 1)
    except (IndexError, RuntimeError) as error:
        raise BedError(
            f"The options of {type(utility).__name__} can't be listed: its `realised` must score a decision by the "
            f"targets' `truth.values` alone. It gave {error!r:.200}."
        ) from error
    expected = weights.double() @ payoffs.double()
    return _table(_names(progress, decisions), JointDraws(payoffs, weights), level, expected)


def _table(names: Sequence[Any], payoffs: JointDraws, level: float, expected: Tensor) -> pd.DataFrame:
    """The table of K decisions, from their `payoffs (S, K)`, and the `expected (K,)` payoffs that the study goes by."""
    index = pd.Index([_as_label(name) for name in names])
    table = Marginals(Unknowns(range(len(names)), payoffs.values.T, payoffs.weights[None])).summary(level)
    table = table.rename(columns={"mean": "expected_utility"}).set_index(index)
    return table.assign(expected_utility=expected.double().numpy(), chance_best=_chances_among_best(payoffs, 1).numpy())


def _chances_among_best(payoffs: JointDraws, count: int) -> Tensor:
    """Each decision's chance `(K,)` of being one of the best `count`. Those that tie share the places that are left."""
    values, weights = payoffs.values, payoffs.weights.double()
    if values.shape[1] <= count:
        return weights.new_ones(values.shape[1])
    last_place = values.topk(count).values[:, -1:]
    is_above, is_level = values > last_place, values == last_place
    shares = (count - is_above.sum(1)) / is_level.sum(1).double()
    return (weights @ is_above.double() + (weights * shares) @ is_level.double()) / weights.sum()


def _names(progress: Progress, decisions: Tensor) -> list[Any]:
    """The `decisions (K, ...)` as `Live.decide` names them."""
    name, task = progress.codec.vocabulary.decision, progress.codec.task
    return [name(decision) for decision in decisions] if name else task.report(decisions).tolist()


def _as_label(name: Any) -> Any:
    """A decision as a label of a DataFrame, which several numbers are as a tuple."""
    if isinstance(name, dict):
        return tuple(name.values())
    return tuple(name) if isinstance(name, list) else name
