"""From a network's outputs to the action that it plays."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bed_agents.planning.ascent import ascend
from bed_agents.tndp.model.mixture import Mixture
from bed_agents.tndp.model.network import Network, Outputs
from bed_agents.tndp.model.rows import Rows
from bed_envs.core.costs import or_stop
from bed_envs.core.state import State, take
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import sobol, uniform

BOX_CANDIDATES, BOX_STARTS, BOX_STEPS = 512, 4, 15
_REDRAWS = 16  # of a mixture, for each point that a rule must allow


def act(network: Network, state: State, rng: torch.Generator | None) -> Tensor:
    """Rows `(B,)` or points `(B, D)`, or stop. With no `rng` the choice is deterministic."""
    is_open = torch.ones_like(state.steps_left, dtype=torch.bool)
    if network.free_head is None and not state.candidates.shape[1]:
        design, outputs = _search_box(network, state, rng)
    else:
        inputs, outputs = network.read(state)
        if isinstance(outputs.policy, Mixture):
            design, is_open = _draw_point(network, outputs.policy, state, rng)
        else:
            place = outputs.policy.logits.argmax(1, keepdim=True) if rng is None else outputs.policy.sample(rng, 1)
            design, is_open = inputs.rows.gather(1, place)[:, 0], inputs.available.any(1)
    if not network.reader.layout.can_stop:
        return design
    threshold = 0.0 if rng is None else uniform(rng, len(state)).logit().to(design.device)
    return or_stop(design, is_open & (outputs.stop <= threshold), state)


def permitted(network: Network, state: State, draw: Callable[[int], Tensor], count: int) -> Tensor:
    """The first `count` points `(B, count, D)` that the rule allows, of `draw(number)` and then of a fixed set."""
    if not network.reader.layout.restricted:
        return draw(count)
    points = torch.cat([draw(_REDRAWS * count), _fixed_points(state)], 1)
    allowed = network.reader.needed_task().allowed(state, points.clamp(-1, 1))
    return take(points, allowed.byte().argsort(dim=1, descending=True, stable=True)[:, :count])


def _draw_point(network: Network, policy: Mixture, state: State, rng: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """A point `(B, D)`, and whether it is allowed `(B,)`.

    The mixture's mode would measure one place again and again. So a deterministic choice is a draw too, with random
    numbers that are fixed for each step. A sharper mixture loses over 2 nats on location finding.
    """
    layout = network.reader.layout

    def draw(number: int) -> Tensor:
        if rng is not None:
            return policy.sample(rng, number)
        levels = sobol(number * layout.horizon, 1 + layout.design_dim).to(policy.mean).unflatten(0, (number, -1))
        return policy.quantiles(levels.transpose(0, 1)[state.history_mask.sum(1) % layout.horizon])

    point = permitted(network, state, draw, 1).clamp(-1, 1)
    if not layout.restricted:
        return point[:, 0], torch.ones_like(state.steps_left, dtype=torch.bool)
    allowed = network.reader.needed_task().allowed(state, point)[:, 0]
    if not (layout.can_stop or (allowed | (state.steps_left <= 0)).all()):
        raise BedError(f"The rule `allowed` allows none of the {_REDRAWS + BOX_CANDIDATES} designs that TNDP tried.")
    return point[:, 0], allowed


def _search_box(network: Network, state: State, rng: torch.Generator | None) -> tuple[Tensor, Outputs]:
    """The best of many candidates, refined by gradient ascent on its logit; and the outputs there."""
    reader: Any = network.reader
    posterior = None if reader.gp is None else reader.gp.fit(state)

    def read(points: Tensor) -> Outputs:
        inputs = reader.read_at(state, state.candidates, points, posterior)
        if reader.layout.restricted:
            inputs = inputs.but(available=reader.needed_task().allowed(state, points.detach()))
        return network.in_chunks(inputs)

    def logits(points: Tensor) -> Tensor:
        return vars(read(points).policy)["logits"]

    points = _fixed_points(state)
    if rng is None:
        point = ascend(logits, take(points, logits(points).topk(BOX_STARTS).indices), BOX_STEPS, 0.03)[0]
    else:
        point = take(points, Rows(logits(points)).sample(rng, 1))[:, 0]
    return point, read(point[:, None])


def _fixed_points(state: State) -> Tensor:
    """Points `(B, BOX_CANDIDATES, D)` that fill the box."""
    points = 2 * sobol(BOX_CANDIDATES, state.history_x.shape[2], seed=state.history_x.shape[1]) - 1
    return points.to(state.history_x).expand(len(state), -1, -1)
