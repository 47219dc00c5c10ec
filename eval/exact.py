"""An agent's exact value where every result is yes or no, with no sampling error."""

import warnings
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bed_agents.core.agent import Agent, Unsupported
from bed_agents.core.external import ExternalAgent, as_agent
from bed_agents.core.registry import make_agent
from bed_envs.adapters.belief import shows_belief
from bed_envs.adapters.registry import task_of
from bed_envs.core.batch import take
from bed_envs.core.protocols import CountsSuccesses, Enumerates
from bed_envs.core.simulator import Simulator
from bed_envs.core.state import State, Truth
from bed_envs.core.task import Task
from bed_envs.support.errors import check_int
from bed_envs.support.seeding import stream

MAX_COUNTS = 200_000  # at one step
MAX_HISTORIES = 20_000  # at one step, for an agent that depends on the order of its results
_ORDER_TOLERANCE = 0.01  # the chance of a change of action under another order, which near ties may explain


@torch.no_grad()
def exact_value(env: Any, agent: Any) -> float:
    """The expected final utility of a deterministic agent on Diagnosis-v0 or Trial-v0, net of any price.

    With costs or repeats, histories that have the same counts are merged, unless the agent depends on their order.
    """
    task = task_of(env)
    if not isinstance(task.predictor, Enumerates | CountsSuccesses):
        raise Unsupported(f"An exact value needs a panel or a trial of yes/no results, and {task.env_id} has none.")
    if task.layout.price_range:
        raise Unsupported(f"An exact value needs one price, not the range {task.layout.price}.")
    if task.layout.delay:
        raise Unsupported("An exact value needs results that come at once. With a delay, use compare.")
    if not task.well_specified:
        raise Unsupported(
            f"An exact value needs a predictor that knows the true prior, and this {task.env_id} hides it."
        )
    policy = as_agent(make_agent(agent, env) if isinstance(agent, str) else agent, task, shows_belief(env))
    if isinstance(task.predictor, Enumerates) and not task.layout.costed:
        return _sum_over_sequences(task, task.predictor, policy)
    try:
        return _sum_over_histories(task, policy, merge=True)
    except _OrderMatters:
        warnings.warn("This agent depends on the order of its results: listing every history is slow.", stacklevel=2)
        return _sum_over_histories(task, policy, merge=False)


class TooManyHistories(Unsupported):
    """An agent has no exact value within reach, though its task has one for other agents."""


class _OrderMatters(Exception):
    """The agent acts otherwise on the same results in another order."""


def _sum_over_sequences(task: Task, panel: Enumerates, policy: Agent) -> float:
    """A sum over all 2^T sequences of results, which suits an agent with a memory too."""
    total = 0.0
    sequences = torch.tensor(list(product([0.0, 1.0], repeat=check_int("horizon", task.layout.horizon, 1, 16))))
    for results in sequences.split(1 if isinstance(policy, ExternalAgent) else 256):
        state, joint = task.sample(len(results), stream(0, "exact")).state, panel.prior
        for result in results.T[..., None]:
            test = policy.act(state, deterministic=True)[:, None]
            p = panel.p_positive[test[:, 0]].where(state.action_mask.gather(1, test), 0.5)  # a repeat tells nothing
            joint = joint * torch.where(result > 0, p, 1 - p)
            state = replace(state.with_rows(test, result.expand_as(state.action_mask)), steps_left=state.steps_left - 1)
        decision = task.utility.decide(state, task.utility.believe(state, policy.predictor or panel))[0]
        total += float((joint * panel.utility.T[decision]).sum())
    return total


def _sum_over_histories(task: Task, policy: Agent, merge: bool) -> float:
    """Carry the chance of each history, or with `merge` each set of counts, forward, branching on both results."""
    simulator = Simulator(task, task.sample(1, stream(0, "exact")))
    chance = torch.ones(1).double()
    total, order_sensitivity = 0.0, 0.0
    while len(chance):
        check_int("the number of sets of counts that this agent reaches", len(chance), 1, MAX_COUNTS)
        state, action = simulator.state, _actions(policy, simulator.state)
        if merge:
            order_sensitivity += float(chance @ (action != _actions(policy, _reversed(state))).double())
        if order_sensitivity > _ORDER_TOLERANCE:
            raise _OrderMatters
        rows, _ = task.layout.actions.split_stop(action, state)
        design = take(state.candidates, rows[:, None])
        p_yes = task.predictor(state, design).mean[:, 0]
        parents, result = torch.arange(len(chance)).repeat(2), torch.arange(2.0).repeat_interleave(len(chance))
        simulator, chance = simulator[parents], torch.cat([chance * (1 - p_yes), chance * p_yes])
        simulator.truth = _truth_that_gives(simulator.truth, result)
        simulator.step(action[parents])
        ended = simulator.ended
        if ended.any():
            total += float(chance[ended] @ _net_value(task, policy, simulator[ended]))
        simulator, chance = simulator[~ended], chance[~ended]
        if merge:
            simulator, chance = _merge_equal_counts(simulator, chance)
        elif len(chance) > MAX_HISTORIES:
            raise TooManyHistories(
                f"This agent depends on the order of its results, and reaches over {MAX_HISTORIES:,} histories, "
                "which is too many for an exact value. Use compare."
            )
    return total


def _actions(policy: Agent, state: State) -> Tensor:
    step = 1 if isinstance(policy, ExternalAgent) else 4096
    return torch.cat([policy.act(state[start : start + step]) for start in range(0, len(state), step)])


def _reversed(state: State) -> State:
    return replace(state, **{name: part.flip(1) for name, part in vars(state).items() if name.startswith("history_")})


def _truth_that_gives(truth: Truth, result: Tensor) -> Truth:
    """A truth in which every design gives `result (B,)`."""
    outcomes = result[:, None].expand_as(truth.outcomes)
    return replace(truth, outcomes=outcomes, repeats=outcomes[..., None])


def _net_value(task: Task, policy: Agent, simulator: Simulator) -> Tensor:
    """The exact expected utility of the agent's own decision, less the price."""
    state = simulator.state
    decision = task.utility.decide(state, task.utility.believe(state, policy.predictor or task.predictor))[0]
    return simulator.belief.mean.gather(1, decision[:, None])[:, 0] - simulator.charge(simulator.spent)


def _merge_equal_counts(simulator: Simulator, chance: Tensor) -> tuple[Simulator, Tensor]:
    """One history for each set of counts, with the total probability of all that have it."""
    state = simulator.state
    counts = torch.stack([state.history_y, state.history_mask.float()], 1) @ state.history_x
    _, first, which = np.unique(counts.flatten(1).numpy(), axis=0, return_index=True, return_inverse=True)
    return simulator[torch.from_numpy(first)], torch.from_numpy(which.ravel()).bincount(chance)
