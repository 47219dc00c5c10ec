"""`TableGP`, the default surrogate model of real tables, and its posterior."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_envs.core.batch import mean_and_deviation
from bed_envs.core.state import Belief, State
from bed_envs.predictors.gaussian.model import GP, Surrogate, real_rows, stock_gp
from bed_envs.predictors.gaussian.posterior import CholeskyFactor, Posterior, split_arms
from bed_envs.predictors.gaussian.table.fitting import PRIOR_COUNT, HyperPosterior, fit_kernel
from bed_envs.predictors.gaussian.table.inputs import InputTransform
from bed_envs.predictors.gaussian.table.kernel import TableKernel
from bed_envs.predictors.gaussian.table.outcomes import UNBOUNDED, Forecast, TailWarp, results_to_fit
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.seeding import sobol

# Variances are multiplied by a + b / results, since the hyperparameters and the scale were fitted to those results.
_INFLATION, _INFLATION_OF_FEW = 1.05, 4.0
_HETEROSCEDASTICITY = 0.28  # the log of the factor on a forecast's sd, for each sd of the standardised prediction
_N_PROBES = 256  # pairs of pool rows that measure the inputs' importance, or points that stand for a box


@dataclass(frozen=True)
class TablePosterior(Posterior):
    """A Gaussian posterior in warped units. `forecast` gives distributions in the outcome's own."""

    kernel: TableKernel
    warp: TailWarp
    training: State  # the results that were fitted, warped and standardised

    def forecast(self, designs: Tensor, noisy: bool = True, bounds: tuple[float, float] = UNBOUNDED) -> Forecast:
        """The predictive distribution of a measurement at `designs (B, P, D)` or, unless `noisy`, of the true value."""
        belief = self.marginals(designs.double())
        sd = (belief.var + belief.noise * noisy).sqrt() * self.heteroscedastic_factor(belief.mean)
        return Forecast(belief.mean, sd, self.warp, bounds)

    def heteroscedastic_factor(self, mean: Tensor) -> Tensor:
        """The heteroscedastic factor `(B, P)` on the standard deviation where the GP predicts `mean`.

        In real tables, results vary more where they are good: a dead catalyst gives nothing at any temperature.
        With treatments the factor is 1.
        """
        z = ((mean - self.shift) / self.scale).clamp(-2, 2)
        return (_HETEROSCEDASTICITY * z * (self.factor.n_arms == 0)).exp()

    def unwarped(self, mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
        """The median and half the 68% interval `(B, P)` of warped Gaussians, in the outcome's own units."""
        width = self.warp.inverse(mean.double() + sd) - self.warp.inverse(mean.double() - sd)
        return self.warp.inverse(mean).to(mean), (width / 2).to(sd)

    def components(self, designs: Tensor) -> list[tuple[Tensor, Belief]]:
        """The posterior at `designs (B, P, D)` as a mixture of beliefs, with their weights `(B, 1)`. Here it is one."""
        return [(torch.ones_like(self.scale), self.marginals(designs))]

    def leave_one_out(self, bounds: tuple[float, float] = UNBOUNDED) -> Forecast:
        """Each result's forecast `(B, C)` from all the others, under the hyperparameters that all of them gave.

        With P the inverse of the kernel matrix, the i-th mean is y_i - (P y)_i / P_ii, and its variance is 1 / P_ii.
        """
        y, is_fitted = self.training.history_y, self.training.history_mask
        precision = torch.cholesky_inverse(self.factor.root[:, 0])
        diagonal = precision.diagonal(dim1=1, dim2=2)
        mean = self.shift + self.scale * (y - (precision @ y[..., None])[..., 0] / diagonal)
        sd = self.scale * (self.variance[:, 0] / diagonal).sqrt() * self.heteroscedastic_factor(mean)

        outliers = self.forecast(self.training.history_x)  # they were left out of the fit already
        mean = mean.where(is_fitted, outliers.warped_mean)
        sd = sd.where(is_fitted, outliers.warped_sd)
        return Forecast(mean, sd, self.warp, bounds)

    def with_pending(self, designs: Tensor) -> Self:
        """The kriging believer: the posterior if `designs (B, P, D)` returned their means, with less variance there."""
        fantasies = (self.marginals(designs.double()).mean - self.shift) / self.scale
        training = self.training.with_results(designs, fantasies)
        factor = CholeskyFactor(self.kernel, self.factor.n_arms, training, training.history_y)
        return replace(self, factor=factor, training=training)

    def input_importance(self) -> Tensor:
        """Each input's share `(B, I)` of the variation of the predictions over the pool: Sobol total effects, scaled.

        An input's effect is the mean squared change of the prediction when it takes another row's value.
        """
        pool, inputs = self.training.candidates.double(), self.kernel.inputs
        if pool.shape[1] == 0:
            raise BedError("The inputs' weights are measured over a pool, and this task has none.")
        pairs = (sobol(_N_PROBES, 2).to(pool.device) * pool.shape[1]).long()
        rows, donors = pool[:, pairs[:, 0]], pool[:, pairs[:, 1]]
        input_of = pad(inputs.input_of, (0, self.factor.n_arms), value=-1)

        before = self.marginals(rows).mean
        effects = []
        for index in range(inputs.n_inputs):
            after = self.marginals(donors.where(input_of == index, rows)).mean
            effects.append((after - before).square().mean(1))
        positive = torch.stack(effects, 1) + 1e-20 * self.scale**2
        return positive / positive.sum(1, keepdim=True)


@dataclass(frozen=True, kw_only=True)
class TableGP(Surrogate):
    """A GP for measured tables, with main effects, log scales, a compressed bad tail and a learned noise level.

    It is deterministic, and depends on neither the order of the results nor their units. See docs/campaigns.md.

    Attributes:
        n_arms: one-hot treatment columns at the end of a design. Each treatment has its own function. Treatments are
            compared by their means, so their outcomes are not warped.
        widths: the design columns of each input: 1 for a number, and the levels of a category. By default every
            column is a number.
    """

    n_arms: int = 0
    widths: tuple[int, ...] = ()
    label = "table GP"
    warp_strength = 0.7  # how strongly a long bad tail is compressed

    def __post_init__(self) -> None:
        check_int("n_arms", self.n_arms, 0)
        object.__setattr__(self, "widths", tuple(check_int("a width", width, 1) for width in self.widths))

    def fit(self, state: State) -> TablePosterior:
        """The posterior given the state's history."""
        mask = results_to_fit(state)
        warp = TailWarp.of(state.history_y.double(), mask, 0.0 if self.n_arms else self.warp_strength)
        warped = warp(state.history_y)
        shift, scale = (part.double() for part in mean_and_deviation(warped, mask))
        y = (warped - shift) / scale * mask
        training = replace(state, history_y=y, history_mask=mask)

        x, arm = split_arms(state.history_x, self.n_arms)
        kernel = fit_kernel(HyperPosterior(self._input_transform(state), x, arm, y, mask), self.n_arms)
        factor = CholeskyFactor(kernel, self.n_arms, training, y)

        count = mask.sum(1)[:, None, None].double()
        variance = (factor.whitened.square().sum(2) + PRIOR_COUNT) / (count + PRIOR_COUNT)
        variance = variance * (_INFLATION + _INFLATION_OF_FEW / count.clamp_min(1))
        return TablePosterior(factor, variance, torch.ones_like(variance), shift, scale, kernel, warp, training)

    def _input_transform(self, state: State) -> InputTransform:
        pool, _ = split_arms(state.candidates, self.n_arms)
        size, n_rows, dim = pool.shape
        if self.widths and sum(self.widths) != dim:
            raise BedError(f"widths={self.widths} make {sum(self.widths)} columns, but the designs have {dim}.")
        real = real_rows(state)
        if n_rows == 0:  # a box
            pool = (2 * sobol(_N_PROBES, dim) - 1).to(pool).expand(size, -1, -1)
            real = torch.ones_like(pool[..., 0], dtype=torch.bool)
        return InputTransform.of(pool, real, self.widths or (1,) * dim)


def table_model(predictor: object) -> TableGP:
    """A task's own predictor if it is a `TableGP`, since that knows the categories; or else one for numbers."""
    return predictor if isinstance(predictor, TableGP) else TableGP()


def storable_gp(predictor: Any) -> GP | TableGP | None:
    """The predictor as a plain `GP` or `TableGP`, whose fields a model's card can store; None if it is neither."""
    return predictor if isinstance(predictor, TableGP) else stock_gp(predictor)


def restored_gp(fields: Mapping[str, Any] | None) -> GP | TableGP | None:
    """The GP whose `fields` a model's card stored; None if it stored none."""
    if not fields:
        return None
    return TableGP(**fields) if "widths" in fields else GP(**fields)
