"""Trial-v0: an adaptive trial with yes/no outcomes, a price for each patient, and optional stopping."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributions import Beta, Distribution

from bed_envs.core.layout import Layout, Price
from bed_envs.core.state import Belief, Problem, State, Truth, one_hot_start
from bed_envs.core.task import Task
from bed_envs.core.vocabulary import JointDraws, Unknowns, Vocabulary
from bed_envs.predictors.conjugate.beta import BetaRates
from bed_envs.support.distributions import seeded
from bed_envs.support.errors import BedError, check_int, check_number
from bed_envs.support.figures import COLOURS
from bed_envs.support.seeding import uniform
from bed_envs.utilities import BestPayoff

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Trial(Task):
    """Adopt the best of `n_arms` treatments, after a trial of up to `horizon` patients who each have a `price`.

    Each arm's success rate is drawn from U(0, 1). An action treats one patient with one arm, or stops. The decision is
    the arm with the highest posterior mean, and it earns that arm's true rate. With `skew`, the true rates are
    U(0, 1) ** skew while the predictor keeps its uniform prior: above 1, good arms are rarer than it believes.
    """

    predictor: BetaRates

    def __init__(self, n_arms: int = 2, price: Price = 0.002, horizon: int = 30, skew: float = 1.0) -> None:
        self.skew = check_number("skew", skew, 0.1, 10)
        self.well_specified = skew == 1
        arms = check_int("n_arms", n_arms, 2, 32)
        self.layout = Layout(
            design_dim=arms, n_arms=arms, n_candidates=arms, horizon=horizon, repeats=True, price=price
        )
        self.utility, self.predictor = BestPayoff(arms), BetaRates()

    def sample(self, size: int, rng: torch.Generator) -> Problem:
        """Draw the rates, and how the n-th patient of each arm would fare."""
        rates = uniform(rng, size, self.layout.n_arms).pow(self.skew)
        return Problem(one_hot_start(self.layout, size, rng.device), self._truth(rates, rng))

    def with_parameters(self, problem: Problem, parameters: Any, rng: torch.Generator) -> Problem:
        """Fix the arms' success rates `(K,)`, or draw them from a distribution, of all or of each alike."""
        size, arms = problem.truth.values.shape
        if isinstance(parameters, Distribution):
            one_rate = not parameters.batch_shape + parameters.event_shape
            with seeded(rng, torch.device("cpu")):
                rates = parameters.sample((size, arms) if one_rate else (size,))
        else:
            rates = _as_tensor_or_empty(parameters)[None].repeat_interleave(size, 0)
        if rates.shape != (size, arms) or not ((rates >= 0) & (rates <= 1)).all():
            raise BedError(f"The parameters of this trial are {arms} success rates from 0 to 1, not {parameters!r}.")
        return Problem(problem.state, self._truth(rates.to(problem.truth.values), rng))

    def parameters(self, truth: Truth) -> dict[str, Tensor]:
        """The arms' success rates `(B, K)`."""
        return {"rates": truth.values}

    def _truth(self, rates: Tensor, rng: torch.Generator) -> Truth:
        """Draw every patient's outcome under each arm, given the success `rates (B, K)`."""
        patients = (uniform(rng, *rates.shape, self.layout.horizon) < rates[..., None]).float()
        return Truth.of(patients[..., 0], rates, repeats=patients)

    def metrics(self, decision: Tensor, state: State, truth: Truth) -> dict[str, Tensor]:
        """`lead`: by how much the best posterior mean is above the next."""
        first, second = self.predictor.means(state).topk(2).values.unbind(1)
        return {"lead": first - second}

    def vocabulary(self) -> Vocabulary:
        """Arms by their numbers, successes as 1, and each arm's rate."""
        return Vocabulary(
            design=["arm"],
            result=["success"],
            outcomes=(0, 1),
            unknowns=self._rate_posteriors,
            joint=self._rate_draws,
        )

    def _rate_posteriors(self, state: State, belief: Belief) -> Unknowns:
        """The Beta posterior of each arm's success rate."""
        from scipy.stats import beta

        successes, failures = (counts[0, :, None].numpy(force=True) for counts in self.predictor.counts(state))
        names = [f"rate[{arm}]" for arm in range(self.layout.n_arms)]
        return Unknowns.of_quantiles(names, beta(1 + successes, 1 + failures).ppf)

    def _rate_draws(self, state: State, belief: Belief) -> JointDraws:
        return self.predictor.rate_draws(state)

    def draw(self, axes: Axes, state: State, truth: Truth) -> None:
        """Each arm's posterior, and its true rate."""
        rate = torch.linspace(0.002, 0.998, 200, dtype=torch.float64)
        for arm, (successes, failures) in enumerate(torch.stack(self.predictor.counts(state), 2)[0]):
            colour, label = COLOURS[arm % len(COLOURS)], f"arm {arm}: {successes:.0f} of {successes + failures:.0f}"
            axes.plot(rate, Beta(1 + successes, 1 + failures).log_prob(rate).exp(), color=colour, label=label)
            axes.axvline(float(truth.values[0, arm]), color=colour, linestyle=":")
        axes.set(xlabel="success rate (dotted: the truth)", ylabel="posterior density", xlim=(0, 1), ylim=(0, None))
        axes.legend(fontsize=8, ncols=1 + self.layout.n_arms // 12)


def _as_tensor_or_empty(values: Any) -> Tensor:
    """The values as a tensor, which is empty if they are not numbers."""
    try:
        return torch.as_tensor(values, dtype=torch.float32)
    except (TypeError, ValueError):
        return torch.empty(0)
