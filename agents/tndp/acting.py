"""Playing: from a trained network's outputs to its next action."""

from collections.abc import Callable

import torch
from torch import Tensor

from bed_agents.planning.ascent import ascend
from bed_agents.tndp.encoders.base import Encoder
from bed_agents.tndp.heads.mixture import Mixture
from bed_agents.tndp.heads.rows import Softmax
from bed_agents.tndp.network import Network, Outputs
from bed_envs.core.batch import take
from bed_envs.core.state import State
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import sobol, uniform

BOX_CANDIDATES = 512
_ASCENT_STARTS, _ASCENT_STEPS, _ASCENT_RATE = 4, 15, 0.03
_REDRAWS = 16  # of a mixture, for each point that a rule must allow

# The design, whether it is allowed `(B,)`, and the network's outputs.
Proposal = tuple[Tensor, Tensor, Outputs]


def act(network: Network, state: State, rng: torch.Generator | None) -> Tensor:
    """Rows `(B,)` or points `(B, D)`, or stop. With no `rng` the choice is deterministic."""
    if state.candidates.shape[1]:
        design, is_allowed, outputs = _pick_row(network, state, rng)
    elif network.policy_head.scores_candidates:
        design, is_allowed, outputs = _search_box(network, state, rng)
    else:
        design, is_allowed, outputs = _draw_point(network, state, rng)
    if not network.encoder.layout.can_stop:
        return design
    threshold = 0.0 if rng is None else uniform(rng, len(state)).logit().to(design.device)
    return network.encoder.layout.actions.or_stop(design, is_allowed & (outputs.value.stop_logit <= threshold), state)


def allowed_draws(encoder: Encoder, state: State, draw: Callable[[int], Tensor], count: int) -> Tensor:
    """The first `count` points `(B, count, D)` that the task's rule allows, of `draw(number)` and then of a grid."""
    if not encoder.layout.restricted:
        return draw(count)
    points = torch.cat([draw(_REDRAWS * count), _space_filling_points(state)], 1)
    allowed = encoder.served_task().permits(state, points.clamp(-1, 1))
    allowed_first = allowed.byte().argsort(dim=1, descending=True, stable=True)
    return take(points, allowed_first[:, :count])


def _pick_row(network: Network, state: State, rng: torch.Generator | None) -> Proposal:
    """The row with the highest logit, or one drawn from the policy."""
    inputs, outputs = network.read(state)
    place = outputs.policy.logits.argmax(1, keepdim=True) if rng is None else outputs.policy.sample(rng, 1)
    return inputs.rows.gather(1, place)[:, 0], inputs.available.any(1), outputs


def _draw_point(network: Network, state: State, rng: torch.Generator | None) -> Proposal:
    """A point drawn from the policy's mixture.

    The mixture's mode would measure one place again and again. So a deterministic choice is a draw too, with random
    numbers that are fixed for each step. A sharper mixture loses over 2 nats on location finding.
    """
    layout, outputs = network.encoder.layout, network.read(state)[1]
    policy: Mixture = outputs.policy

    def draw(number: int) -> Tensor:
        if rng is not None:
            return policy.sample(rng, number)
        levels = sobol(number * layout.horizon, 1 + layout.design_dim).to(policy.mean)
        by_step = levels.unflatten(0, (number, -1)).transpose(0, 1)
        return policy.quantiles(by_step[state.history_mask.sum(1) % layout.horizon])

    point = allowed_draws(network.encoder, state, draw, 1).clamp(-1, 1)
    if not layout.restricted:
        return point[:, 0], _everywhere(state), outputs
    is_allowed = network.encoder.served_task().permits(state, point)[:, 0]
    if not (layout.can_stop or (is_allowed | (state.steps_left <= 0)).all()):
        raise BedError(f"The rule `allowed` allows none of the {_REDRAWS + BOX_CANDIDATES} designs that TNDP tried.")
    return point[:, 0], is_allowed, outputs


def _search_box(network: Network, state: State, rng: torch.Generator | None) -> Proposal:
    """The best of many candidate points, refined by gradient ascent on its logit; or one drawn from among them."""
    encoder, read = network.encoder, network.encoder.point_reader(state)

    def outputs_at(points: Tensor) -> Outputs:
        inputs = read(points)
        if encoder.layout.restricted:
            inputs = inputs.but(available=encoder.served_task().permits(state, points.detach()))
        return network.forward_in_chunks(inputs)

    def logits_at(points: Tensor) -> Tensor:
        return outputs_at(points).policy.logits

    points = _space_filling_points(state)
    if rng is None:
        starts = take(points, logits_at(points).topk(_ASCENT_STARTS).indices)
        point = ascend(logits_at, starts, _ASCENT_STEPS, _ASCENT_RATE)[0]
    else:
        point = take(points, Softmax(logits_at(points)).sample(rng, 1))[:, 0]
    return point, _everywhere(state), outputs_at(point[:, None])


def _space_filling_points(state: State) -> Tensor:
    """Sobol points `(B, BOX_CANDIDATES, D)` of the box, which differ from step to step."""
    points = 2 * sobol(BOX_CANDIDATES, state.design_dim, seed=state.history_x.shape[1]) - 1
    return points.to(state.history_x).expand(len(state), -1, -1)


def _everywhere(state: State) -> Tensor:
    return torch.ones_like(state.steps_left, dtype=torch.bool)
