"""`ModelTask`: a task from a prior, a likelihood and a utility."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from bed_envs.core.layout import Layout
from bed_envs.core.model import Likelihood, Model, checked, name_of
from bed_envs.core.prior import Prior
from bed_envs.core.state import Problem, State, Truth, take
from bed_envs.core.task import Task
from bed_envs.predictors.particles import Particles
from bed_envs.support.errors import BedError, check_choice, check_flag, check_int
from bed_envs.support.figures import COLOURS
from bed_envs.support.seeding import integers, sobol, stream, uniform
from bed_envs.tasks.box import check_bounds
from bed_envs.utilities.parameters import Choice, Estimate, Information, ParameterUtility

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_DECISIONS, MAX_RUNS = 10_000, 200_000


class ModelTask(Task):
    """Learn about a mechanistic model's parameters, in order to decide. The predictor is a particle posterior.

    The functions get tensors with leading axes that broadcast, so they index from the end, as in `design[..., 0]`.

    Args:
        prior: a continuous torch distribution, or a dict of independent ones. `parameters` then has the same form.
        likelihood: `(parameters, design)` to the distribution of one number: real, `Censored`, a count or yes/no.
        bounds: a (low, high) pair for each design column. An action in [-1, 1] maps linearly to them.
        candidates: in place of `bounds`, a pool of designs `(N, D)`.
        utility: `(decision, parameters)` to a payoff, for each of `decisions`; or "information".
        decisions: the options to choose among, `(K,)` or `(K, A)`.
        estimate: in place of those two, `parameters` to the numbers to estimate, under squared error.
        cost: `design` to its cost, which is 1 otherwise. `gym.make` takes a `budget` and a `price`.
        repeats: a row of the pool can be run again, with fresh noise.
        horizon: the number of experiments.
        n_particles: the size of the posterior.
        exchangeable: the prior's first axis lists parts, such as sources, whose order changes nothing.
    """

    utility: ParameterUtility
    predictor: Particles

    def __init__(
        self,
        prior: Distribution | Mapping[str, Distribution],
        likelihood: Likelihood,
        *,
        bounds: Any = None,
        candidates: Any = None,
        utility: Callable[[Tensor, Any], Tensor] | str = "decision",
        decisions: Any = None,
        estimate: Callable[[Any], Tensor] | None = None,
        cost: Callable[[Tensor], Tensor] | None = None,
        repeats: bool = False,
        horizon: int = 10,
        n_particles: int = 1000,
        exchangeable: bool = False,
    ) -> None:
        if (bounds is None) == (candidates is None):
            raise BedError("Give either bounds, for a box of designs, or candidates, for a pool.")
        box = None if bounds is None else check_bounds(bounds, None)
        rows = _numbers("candidates", candidates).float() if box is None else torch.empty(0, len(box), device="cpu")
        self.candidates, self.cost = rows[:, None] if rows.dim() == 1 else rows, cost
        self.layout = Layout(
            design_dim=self.candidates.shape[1],
            n_candidates=len(rows),
            horizon=horizon,
            repeats=check_flag("repeats", repeats) and box is None,
            has_costs=cost is not None,
        )
        self._runs = horizon if self.layout.repeats or box is not None else 1
        check_int("candidates x horizon, with repeats,", len(rows) * self._runs, 0, MAX_RUNS)
        self.model = Model(Prior(prior, check_flag("exchangeable", exchangeable)), likelihood, box)
        self.predictor = Particles(self.model, n_particles)
        if callable(utility):
            if decisions is None or estimate is not None:
                raise BedError("A utility function needs decisions=, the options to choose among, and no estimate=.")
            options = _numbers("decisions", decisions)
            check_int("the number of decisions", len(options), 2, MAX_DECISIONS)
            self.utility = Choice(self.model, utility, options)
        elif decisions is not None:
            raise BedError("decisions= needs a utility function of (decision, parameters).")
        else:
            check_choice("utility", utility, ["decision", "information"])
            self.utility = Information(self.model) if utility == "information" else self.decision(estimate)
        self.identity = {"utility": "information" if utility == "information" else "decision"}
        self._try_out()

    def decision(self, estimate: Callable[[Any], Tensor] | None) -> ParameterUtility:
        """The utility behind `utility="decision"`. A subclass may give its own."""
        if estimate is None:
            raise BedError(
                'Say what is decided: utility=FUNCTION with decisions=, estimate=, or utility="information".'
            )
        return Estimate(self.model, estimate)

    def sample(self, size: int, rng: torch.Generator) -> Problem:
        """Draw parameters, and the noise of every experiment: a uniform level for each step, or each run of a row."""
        points = self.model.prior.sample(size, rng).contiguous()
        noise = uniform(rng, size, max(self.layout.n_candidates, 1) * self._runs)
        state = State.start(self.candidates.to(rng.device).expand(size, -1, -1), self.layout.horizon)
        return Problem(state, Truth.of(noise[:, :0], points, parameters=noise))

    def observe(self, state: State, truth: Truth, action: Tensor) -> State:
        """Run the rows `action (B,)`, or the points `action (B, D)`."""
        chosen = action[:, None]
        if self.layout.continuous:
            run = state.history_mask.sum(1, keepdim=True).clamp_max(self._runs - 1)
            return state.with_results(
                chosen, self.model.simulate(truth.values, chosen, truth.parameters.gather(1, run))
            )
        run = (state.history_row == chosen).sum(1, keepdim=True).clamp_max(self._runs - 1)
        noise = truth.parameters.gather(1, chosen * self._runs + run)
        result = self.model.simulate(truth.values, take(state.candidates, chosen), noise)
        return state.with_rows(chosen, result.expand_as(state.action_mask), again=self.layout.repeats)

    def cost_of(self, designs: Tensor) -> Tensor:
        """The costs `(B, P)` of `designs (B, P, D)`."""
        if self.cost is None:
            return super().cost_of(designs)
        costs = checked(self.cost, designs.shape[:2], self.model.design(designs))
        if (costs < 0).any():
            raise BedError(f"{name_of(self.cost)} returned {float(costs.amin()):g}. A cost must be at least 0.")
        return costs

    def random_designs(self, size: int, rng: torch.Generator) -> Tensor:
        """The `random` agent's points `(size, D)` of the action box: uniform, unless a subclass says otherwise."""
        return uniform(rng, size, self.layout.design_dim, low=-1)

    def propose(self, points: Tensor, rng: torch.Generator) -> Tensor:
        """Where a search of the box starts: an action `(B, S, D)` for each of the posterior's `points (B, S, P)`.

        By default they are uniform, with a share on the faces. Override it if the good designs are hard to find.
        """
        x = uniform(rng, points.shape[1], self.layout.design_dim, low=-1.1, high=1.1).clamp(-1, 1)
        return x.to(points.device).expand(len(points), -1, -1)

    def draw(self, axes: Axes, state: State, truth: Truth) -> None:
        """The results against the first design column."""
        designs = self.model.design(state.history_x[state.history_mask])
        axes.scatter(designs[:, 0], state.history_y[state.history_mask], c=COLOURS[0], edgecolors="black", s=50)
        axes.set(xlabel="first design column", ylabel="outcome")

    def glimpse(self, state: State, truth: Truth, count: int) -> tuple[Any, Any]:
        """For pictures: `count` posterior draws of the first problem's parameters, and the true ones as one draw."""
        draws = self.predictor(state[:1])
        return self.model.prior.constrain(draws.thinned(count)[0]), self.model.prior.constrain(truth.values[:1])

    def _try_out(self) -> None:
        """Call the user's functions on axes of unlike sizes, so that a fault in them shows when the task is made."""
        rng, model, designs = stream(0, "trial"), self.model, self.candidates
        if self.layout.continuous:
            designs = (2.4 * sobol(1024, self.layout.design_dim).float() - 1.2).clamp(-1, 1)
        cheapest, row = self.cost_of(designs[None])[0].min(0)
        self.cheapest, self.cheapest_design = float(cheapest), designs[row]
        points, x = model.prior.sample(7 * 11, rng).view(7, 11, -1), designs[integers(rng, len(designs), 7, 13)]
        model.outcomes(points, x, validate=True)
        y = model.simulate(points[:, 0], x, uniform(rng, 7, 13))
        each = [points[..., order] for order in model.prior.relabellings]
        first, *others = (model.log_likelihood(part, x, y) + model.prior.log_density(part) for part in each)
        if not all(torch.allclose(first, other, rtol=1e-3, atol=1e-3) for other in others):
            raise model.fault("or the prior changes when the parts are swapped. Leave out exchangeable=True.")
        self.utility.choose(self.predictor(State.start(x, 1)))


def _numbers(name: str, values: Any) -> Tensor:
    """A user's array of one or two axes, in float32 unless it holds whole numbers."""
    advice = f"{name} must be a list of finite numbers, or of equally long rows of them"
    try:
        array = torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise BedError(f"{advice}, not {values!r:.200}.") from error
    array = array.float() if array.is_floating_point() else array
    if array.dim() not in (1, 2) or not array.numel() or not array.isfinite().all():
        raise BedError(f"{advice}, not {values!r:.200}.")
    return array.clone()
