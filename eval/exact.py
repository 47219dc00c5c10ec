"""An agent's exact value on a panel of yes/no tests, with no sampling error."""

from dataclasses import replace
from itertools import product
from typing import Any

import torch

from bed_agents.core.agent import Unsupported
from bed_envs.adapters.registry import task_of
from bed_envs.core.protocols import Enumerates
from bed_envs.support.errors import check_int
from bed_envs.support.seeding import stream
from bed_eval.playing import Outsider, as_agent


@torch.no_grad()
def exact_value(env: Any, agent: Any) -> float:
    """The expected final utility of a deterministic agent, summed over all 2^T sequences of results."""
    task = task_of(env)
    if not isinstance(panel := task.predictor, Enumerates):
        raise Unsupported(f"An exact value needs a panel of yes/no tests, and {task.env_id} has none.")
    player, total = as_agent(agent, task), 0.0
    sequences = torch.tensor(list(product([0.0, 1.0], repeat=check_int("horizon", task.layout.horizon, 1, 16))))
    for results in sequences.split(1 if isinstance(player, Outsider) else 256):
        state, joint = task.sample(len(results), stream(0, "exact")).state, panel.prior
        for result in results.T[..., None]:
            test = player.act(state, deterministic=True)[:, None]
            p = torch.where(
                state.action_mask.gather(1, test), panel.p_positive[test[:, 0]], 0.5
            )  # a repeat tells nothing
            joint = joint * torch.where(result > 0, p, 1 - p)
            state = replace(state.with_rows(test, result.expand_as(state.action_mask)), steps_left=state.steps_left - 1)
        decision = task.utility.decide(state, task.utility.believe(state, player.predictor or panel))[0]
        total += float((joint * panel.utility.T[decision]).sum())
    return total
