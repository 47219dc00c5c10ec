"""The greedy rules for mechanistic models: the design with the largest expected gain under the particles."""

from collections.abc import Callable

import torch
from torch import Tensor

from bed_agents.acquisition.reweighting import expected_gains, net_of_costs
from bed_agents.core.agent import Agent, best_row
from bed_agents.core.needs import COSTS, MODEL, Need
from bed_envs.core.costs import or_stop
from bed_envs.core.model import Draws, chunk_size
from bed_envs.core.state import State, take
from bed_envs.support.errors import check_int
from bed_envs.support.seeding import normal, stream, uniform
from bed_envs.tasks.model_task import ModelTask
from bed_envs.utilities.parameters import Information, ParameterUtility

_PARENTS = 4  # the best designs so far, around which a round of the search looks


class GreedyDecision(Agent):
    """`edug`: the largest expected rise in the task's own utility.

    It values each design on `particles` draws of the posterior. In a box it starts from `candidates` of the task's
    proposals, and then looks around the best for some `rounds`; both grow with the design columns by default.
    """

    needs: tuple[Need, ...] = (MODEL,)

    def __init__(
        self, task: ModelTask, particles: int = 256, candidates: int | None = None, rounds: int | None = None
    ) -> None:
        dim = task.layout.design_dim
        self.task, self.particles = task, check_int("particles", particles, 16, 100_000)
        self.candidates = check_int("candidates", 24 * dim if candidates is None else candidates, _PARENTS, 100_000)
        self.rounds = check_int("rounds", (dim + 1) // 2 if rounds is None else rounds, 0, 100)

    def objective(self) -> ParameterUtility:
        """The utility whose rise is valued."""
        return self.task.utility

    def merit(self, net: Tensor, x: Tensor) -> Tensor:
        """What is maximised `(B, Q)`, from the `net` gains of `x (B, Q, D)`."""
        return net

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The best rows `(B,)` or points `(B, D)`; with a price, stop where none pays for itself."""
        draws = self.task.predictor(state)
        size = chunk_size(self.particles * 64, draws.points.device)
        parts = [self._best(state[at : at + size], draws[at : at + size]) for at in range(0, len(state), size)]
        return torch.cat(parts)

    def _best(self, state: State, draws: Draws) -> Tensor:
        task, objective, points = self.task, self.objective(), draws.thinned(self.particles)
        value, price = objective.valuation(points, draws), task.layout.price if objective is task.utility else None

        def merits(x: Tensor) -> Tensor:
            return self.merit(net_of_costs(task, state, x, expected_gains(task.model, points, value, x), price), x)

        if task.layout.continuous:
            x, found = self._search(merits, draws)
            best = found.argmax(1)
            design = take(x, best[:, None])[:, 0]
        else:
            found = merits(state.candidates)
            design = best = best_row(found, state)
        return design if price is None else or_stop(design, found.gather(1, best[:, None])[:, 0] > 0, state)

    def _search(self, merits: Callable[[Tensor], Tensor], draws: Draws) -> tuple[Tensor, Tensor]:
        """The points tried `(B, Q, D)`, and their merits. The random numbers are fixed, so the agent is too."""
        rng = stream(0, "search")
        x = self.task.propose(draws.thinned(self.candidates, 0.75), rng)
        if self.task.layout.has_costs:
            x = torch.cat([x, self.task.cheapest_design.to(x).expand(len(x), 1, -1)], 1)
        found = merits(x)
        for _ in range(self.rounds):
            nearby = _around(take(x, found.topk(_PARENTS).indices), max(self.candidates // (3 * _PARENTS), 1), rng)
            x, found = torch.cat([x, nearby], 1), torch.cat([found, merits(nearby)], 1)
        return x, found


class GreedyInformation(GreedyDecision):
    """`eig`: the largest expected information gain about all the parameters. It stops only if that is the utility."""

    def objective(self) -> ParameterUtility:
        """Information, whatever the decision is."""
        return self.task.utility if self.task.identity["utility"] == "information" else Information(self.task.model)


class GreedyPerCost(GreedyDecision):
    """`edug-per-cost`: the largest expected gain for each unit of cost."""

    needs = (MODEL, COSTS)

    def merit(self, net: Tensor, x: Tensor) -> Tensor:
        """The net gain over the cost."""
        return net / self.task.cost_of(x).clamp_min(1e-12)


def _around(parents: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """`count` points near each of `parents (B, R, D)`, at any scale from 0.001 to 0.3, as `(B, R count, D)`."""
    _, rows, dim = parents.shape
    steps = 10 ** uniform(rng, rows, count, 1, low=-3, high=-0.5) * normal(rng, rows, count, dim)
    return (parents[:, :, None] + steps.to(parents.device)).flatten(1, 2).clamp(-1, 1)
