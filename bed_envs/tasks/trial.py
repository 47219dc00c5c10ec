"""Trial-v0."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributions import Beta

from bed_envs.core.layout import Layout
from bed_envs.core.state import Problem, State, Truth
from bed_envs.core.task import Task
from bed_envs.predictors.beta import BetaRates
from bed_envs.support.errors import check_int
from bed_envs.support.figures import COLOURS
from bed_envs.support.seeding import uniform
from bed_envs.utilities import BestPayoff

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Trial(Task):
    """Adopt the best of `n_arms` treatments, after a trial of up to `horizon` patients who each have a `price`.

    Each arm's success rate is drawn from U(0, 1). An action treats one patient with one arm, or stops. The decision is
    the arm with the highest posterior mean, and it earns that arm's true rate.
    """

    predictor: BetaRates

    def __init__(self, n_arms: int = 2, price: float | None = 0.002, horizon: int = 30) -> None:
        arms = check_int("n_arms", n_arms, 2, 32)
        self.layout = Layout(
            design_dim=arms, n_arms=arms, n_candidates=arms, horizon=horizon, repeats=True, price=price
        )
        self.utility, self.predictor = BestPayoff(arms), BetaRates()

    def sample(self, size: int, rng: torch.Generator) -> Problem:
        """Draw the rates, and how the n-th patient of each arm would fare."""
        arms, horizon = self.layout.n_arms, self.layout.horizon
        rates = uniform(rng, size, arms)
        patients = (uniform(rng, size, arms, horizon) < rates[..., None]).float()
        designs = torch.eye(arms, device=rng.device).expand(size, -1, -1)
        return Problem(State.start(designs, horizon), Truth.of(patients[..., 0], rates, repeats=patients))

    def metrics(self, decision: Tensor, state: State, truth: Truth) -> dict[str, Tensor]:
        """`lead`: by how much the best posterior mean is above the next."""
        first, second = self.predictor(state, state.candidates).mean.topk(2).values.unbind(1)
        return {"lead": first - second}

    def draw(self, axes: Axes, state: State, truth: Truth) -> None:
        """Each arm's posterior, and its true rate."""
        rate = torch.linspace(0.002, 0.998, 200, dtype=torch.float64)
        for arm, (successes, failures) in enumerate(torch.stack(self.predictor.counts(state), 2)[0]):
            colour, label = COLOURS[arm % len(COLOURS)], f"arm {arm}: {successes:.0f} of {successes + failures:.0f}"
            axes.plot(rate, Beta(1 + successes, 1 + failures).log_prob(rate).exp(), color=colour, label=label)
            axes.axvline(float(truth.values[0, arm]), color=colour, linestyle=":")
        axes.set(xlabel="success rate (dotted: the truth)", ylabel="posterior density", xlim=(0, 1), ylim=(0, None))
        axes.legend(fontsize=8, ncols=1 + self.layout.n_arms // 12)
