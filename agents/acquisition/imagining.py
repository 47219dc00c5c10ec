"""Looking ahead with any predictor: add an imagined result to the state, and ask the predictor again."""

from dataclasses import replace

import torch
from torch import Tensor

from bed_envs.core.protocols import Imagines, Predictor, Results
from bed_envs.core.state import State, take
from bed_envs.core.utility import Utility

_STATES = 2048  # imagined states in one call of the predictor


def possible_results(predictor: Predictor, state: State, designs: Tensor) -> Results:
    """The predictor's own list for `designs (B, P, D)`, or else an even grid over its Gaussian belief."""
    if isinstance(predictor, Imagines):
        return predictor.imagine(state, designs)
    belief, z = predictor(state, designs), torch.linspace(-3.5, 3.5, 15, device=designs.device)
    outcomes = belief.mean[..., None] + (belief.var + belief.noise).sqrt()[..., None] * z
    return Results(outcomes, (-0.5 * z.square()).softmax(0).expand_as(outcomes))


def told(state: State, rows: Tensor, outcomes: Tensor) -> State:
    """The B Z states in which `rows (B,)` gave each of `outcomes (B, Z)`."""
    count = outcomes.shape[1]
    copies, rows = state.map(lambda part: part.repeat_interleave(count, 0)), rows.repeat_interleave(count)[:, None]
    y = outcomes.reshape(-1, 1).to(state.history_y)
    after = copies.with_results(take(copies.candidates, rows), y, rows=rows)
    return replace(after, action_mask=copies.action_mask.scatter(1, rows, False))


def worth(utility: Utility, predictor: Predictor, state: State) -> Tensor:
    """The expected utility `(B,)` of deciding now."""
    return utility.decide(state, utility.believe(state, predictor))[1].double()


def worth_after(utility: Utility, predictor: Predictor, state: State, rows: Tensor) -> Tensor:
    """The expected utility `(B, P)` of deciding after each of `rows (B, P)`."""
    results = possible_results(predictor, state, take(state.candidates, rows))
    outcomes, values = results.outcomes.flatten(0, 1), []
    for pairs in torch.arange(rows.numel(), device=rows.device).split(max(_STATES // outcomes.shape[1], 1)):
        after = told(state[pairs // rows.shape[1]], rows.flatten()[pairs], outcomes[pairs])
        values.append(worth(utility, predictor, after))
    return (torch.cat(values).view_as(results.weights) * results.weights).sum(2)
