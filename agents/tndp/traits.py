"""What a task offers a TNDP. The presets pick parts by these, and never by a task's id."""

from typing import Any

from bed_envs.core.mechanistic.task import Mechanistic
from bed_envs.core.protocols import ComparesArms, Labels
from bed_envs.core.task import Brief, Task
from bed_envs.predictors.gaussian.table.model import storable_gp
from bed_envs.support.seeding import stream

LARGEST_FIXED_POOL = 4096
_MANY_QUANTITIES = 10


def is_model(task: Brief) -> bool:
    """Whether the task is a mechanistic model, with a prior over parameters."""
    return isinstance(task, Mechanistic)


def has_likelihood(task: Brief) -> bool:
    """Whether the task is a model with a likelihood, and not only a simulator."""
    return isinstance(task, Mechanistic) and task.model.likelihood is not None


def learns_prior(task: Brief | None) -> bool:
    """Whether the task is a model whose prior is learned from a table."""
    return getattr(task, "learns_prior", False)


def has_targets(task: Brief) -> bool:
    """Whether the decision is about designs of its own, and not about the pool's rows."""
    return task.utility.needs_belief and not task.layout.ranks


def compares_treatments(task: Brief) -> bool:
    """Whether the decision names the treatment that is most likely to be best at a point, from a pool of cases."""
    layout = task.layout
    return isinstance(task.utility, ComparesArms) and layout.context_is_design and not layout.continuous


def picks_a_few_tests(task: Brief) -> bool:
    """Whether an episode runs a fixed number of a pool's rows, each once, so that all its skill is in which ones."""
    layout = task.layout
    return not (layout.actions.reusable or layout.costed)


def estimates_many_from_a_pool(task: Brief) -> bool:
    """Whether the decision estimates many quantities, from the results of a fixed pool."""
    return has_fixed_pool(task) and most_direct_prediction(task) == "estimates" and n_labels(task) >= _MANY_QUANTITIES


def has_fixed_pool(task: Brief) -> bool:
    """Whether a model's problems all show the same pool of modest size, whose rows give one number and do no harm."""
    layout = task.layout
    is_plain = not (
        layout.result_shape or layout.context_dim or layout.has_harm or layout.delay or layout.covariate_dim
    )
    return is_model(task) and 0 < layout.n_candidates <= LARGEST_FIXED_POOL and is_plain


def has_a_column_for_each_state(task: Brief) -> bool:
    """Whether each problem brings its own pool, whose columns line up with those of the context."""
    layout = task.layout
    lines_up = layout.context_dim == layout.design_dim - layout.n_arms > 1 and not layout.context_is_design
    return lines_up and not (is_model(task) or layout.continuous or layout.result_shape or layout.unknown_scale)


def n_labels(task: Any) -> int:
    """How many options have a payoff, or how many quantities are estimated."""
    truth = task.sample_training(1, stream(0, "sizes"), None).truth
    return task.utility.true_labels(truth).shape[1]


def has_endless_problems(task: Brief) -> bool:
    """Whether training draws new problems for ever, and doesn't go round the few of a table."""
    return isinstance(task, Task) and task.n_cases is None


def has_gp(task: Brief) -> bool:
    """Whether a GP that can be stored with weights models the decision."""
    return storable_gp(task.predictor) is not None and (task.layout.ranks or task.layout.context_is_design)


def has_exact_posterior(task: Brief) -> bool:
    """Whether the task's own predictor is exact, and cheap enough to label every state."""
    return not is_model(task) and getattr(task.predictor, "exact", False)


def draws_smaller_pools(task: Brief) -> bool:
    """Whether the task can cut its pools for training."""
    sample = getattr(type(task), "sample_training", Task.sample_training)
    return sample is not Task.sample_training and not is_model(task)


def most_general_prediction(task: Brief) -> str:
    """The kind of head from which any decision of the task can be made."""
    return "parameters" if is_model(task) else "outcomes"


def most_direct_prediction(task: Brief) -> str:
    """The kind of head that predicts no more than the decision needs."""
    if isinstance(task.utility, Labels):
        return "payoffs" if task.utility.picks else "estimates"
    return "treatments" if compares_treatments(task) else most_general_prediction(task)
