"""`HistoryGP`, the table GP of a campaign that has past ones to learn from, and its posterior.

Shapes: B problems, S hypotheses, C results, K past campaigns, D design columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from bed_envs.core.state import Belief, State
from bed_envs.predictors.gaussian.history.family import Family, PastCampaign
from bed_envs.predictors.gaussian.history.hypotheses import (
    UNRELATED,
    Embedding,
    HistoryKernel,
    coefficients,
    evidence_and_scale,
    whitened,
)
from bed_envs.predictors.gaussian.history.trust import hypothesis_probabilities
from bed_envs.predictors.gaussian.posterior import CholeskyFactor, _Projected
from bed_envs.predictors.gaussian.table import Forecast, TableGP, TablePosterior
from bed_envs.predictors.gaussian.table.outcomes import UNBOUNDED
from bed_envs.support.devices import cpu_by_default

MAX_RESULTS = 1000  # of the new campaign. With more, the past has nothing to add, and the table GP serves alone.
_INFLATION_OF_FEW = 4.0  # variances are multiplied by 1 + this / results, since the scale was fitted to those


@dataclass(frozen=True)
class HistoryPosterior(TablePosterior):
    """A mixture of the S hypotheses' posteriors. `marginals` and `covariance` match its moments."""

    history_kernel: HistoryKernel
    amplitude: Tensor  # (B, S, 1), each hypothesis's slope times its scale
    centre: Tensor  # (B, 1, 1), the past's mean over the designs with a result, whose own mean is 0

    def trust(self) -> tuple[Tensor, Tensor]:
        """The probabilities `(B,)` that the campaign follows the past, and that it follows the past's reverse."""
        weight = self.weight[..., 0]
        slopes = coefficients("slope", weight)
        return (weight * (slopes > 0)).sum(1), (weight * (slopes < 0)).sum(1)

    def similarity(self) -> dict[str, float]:
        """Each past campaign's correlation with the first problem's results, at the designs that were run."""
        kernel, is_fitted = self.history_kernel, self.training.history_mask[0]
        x, y = self.training.history_x[0, is_fitted].double().cpu(), self.training.history_y[0, is_fitted].cpu()
        means = kernel.family.member_means(kernel.embedding(x) if kernel.embedding else x)
        correlations = torch.cosine_similarity(means - means.mean(1, keepdim=True), y[None])
        return {member.name: float(each) for member, each in zip(kernel.family.members, correlations, strict=True)}

    def components(self, designs: Tensor) -> list[tuple[Tensor, Belief]]:
        """Each hypothesis's probability `(B, 1)`, and its own belief about `designs (B, P, D)`."""
        chunks = [self._component_moments(part) for part in designs.split(self._chunk(designs), 1)]
        means, variances = (torch.cat(moments, 2) for moments in zip(*chunks, strict=True))
        noises = (self.variance * self.history_kernel.nugget).expand_as(variances)
        square = self.scale.square()
        beliefs = [
            Belief(self.shift + self.scale * means[:, each], square * variances[:, each], square * noises[:, each])
            for each in range(means.shape[1])
        ]
        return list(zip(self.weight.unbind(1), beliefs, strict=True))

    def heteroscedastic_factor(self, mean: Tensor) -> Tensor:
        """The table GP's heteroscedastic factor `(B, P)`, as far as the past is unrelated.

        Runs that the past chose are all good, so a prediction below them is no sign of a dead region.
        """
        return super().heteroscedastic_factor(mean) ** self.weight[:, UNRELATED]

    def leave_one_out(self, bounds: tuple[float, float] = UNBOUNDED) -> Forecast:
        """Each result's forecast `(B, C)` from the past and the other results, under the weights that all gave."""
        y, is_fitted = self.training.history_y[:, None], self.training.history_mask
        residuals = (y - self._prior_mean(self.factor.x)) * is_fitted[:, None]
        precision = torch.cholesky_inverse(self.factor.root)
        diagonal = precision.diagonal(dim1=2, dim2=3)
        means = y - (precision @ residuals[..., None])[..., 0] / diagonal
        mean = (self.weight * means).sum(1)
        var = (self.weight * (self.variance / diagonal + (means - mean[:, None]).square())).sum(1)
        mean = self.shift + self.scale * mean
        sd = self.scale * var.sqrt() * self.heteroscedastic_factor(mean)

        outliers = self.forecast(self.training.history_x)  # they were left out of the fit already
        mean = mean.where(is_fitted, outliers.warped_mean)
        return Forecast(mean, sd.where(is_fitted, outliers.warped_sd), self.warp, bounds)

    def with_pending(self, designs: Tensor) -> Self:
        """The kriging believer: `designs (B, P, D)` have returned their means. The hypotheses keep their weights."""
        fantasies = (self.marginals(designs.double()).mean - self.shift) / self.scale
        training = self.training.with_results(designs, fantasies)
        return replace(
            self, factor=CholeskyFactor(self.history_kernel, 0, training, training.history_y), training=training
        )

    def _prior_mean(self, points: Tensor) -> Tensor:
        """Each hypothesis's prior mean `(B, S, P)` at the kernel's points."""
        return self.amplitude * (self.history_kernel.past_mean(points) - self.centre)

    @cached_property
    def _whitened_prior_mean(self) -> Tensor:
        return whitened(self.factor, self._prior_mean(self.factor.x))

    def _project(self, designs: Tensor) -> _Projected:
        """The zero-mean GPs' predictions, plus the part of the prior mean that the results don't stand in for."""
        points = super()._project(designs)
        explained = (self._whitened_prior_mean[:, :, None] @ points.projection)[:, :, 0]
        return replace(points, means=points.means + self._prior_mean(points.x) - explained)

    def _component_moments(self, designs: Tensor) -> tuple[Tensor, Tensor]:
        """Each hypothesis's standardised mean and variance, `(B, S, P)`."""
        points = self._project(designs)
        unexplained = self.history_kernel.at(points.x) - points.projection.square().sum(2)
        return points.means, points.variance * unexplained.clamp_min(1e-12)


@dataclass(frozen=True, kw_only=True, eq=False)
class HistoryGP(TableGP):
    """The table GP, averaged with GPs whose mean and covariance were learned from past campaigns. Build it by `of`.

    The past campaigns give each hypothesis its prior probability, by how well they predict each other, and the new
    results update that. The units of no campaign matter. docs/history.md describes it.

    Attributes:
        family: the model of the past campaigns.
        probabilities: of the hypotheses before any result, `(S,)`.
        embedding: from the new campaign's designs to the past's, if their columns differ.
    """

    family: Family
    probabilities: Tensor
    embedding: Embedding | None = None
    label = "table GP with past campaigns"

    __eq__, __hash__ = object.__eq__, object.__hash__  # a `TableGP`'s would overlook the past

    @classmethod
    def of(cls, campaigns: Sequence[PastCampaign], widths: Sequence[int] = ()) -> Self:
        """The model that learns from these `campaigns`. `widths` are as in `TableGP`."""
        widths = tuple(widths) or (1,) * campaigns[0].x.shape[1]
        with torch.no_grad(), cpu_by_default():
            family = Family.fit(campaigns, widths)
            return cls(widths=widths, family=family, probabilities=hypothesis_probabilities(family))

    def fit(self, state: State) -> TablePosterior:
        """The posterior given the past campaigns and the state's history, which may be empty."""
        alone = super().fit(state)
        if state.history_y.shape[1] > MAX_RESULTS:
            return alone
        kernel = HistoryKernel.of(alone.kernel, self.family, self.embedding)
        factor = CholeskyFactor(kernel, 0, alone.training, alone.training.history_y)
        past_mean, mask = kernel.past_mean(factor.x), factor.mask[:, None]
        evidence, scale = evidence_and_scale(factor, past_mean)

        count = mask.sum(2, keepdim=True)
        variance = scale[..., None].square() * (1 + _INFLATION_OF_FEW / count).where(count > 0, 1.0)
        variance[:, UNRELATED] = alone.variance[:, 0]
        weight = (self.probabilities.to(evidence).log() + evidence).softmax(1)
        return HistoryPosterior(
            factor=factor,
            variance=variance,
            weight=weight[..., None],
            shift=alone.shift,
            scale=alone.scale,
            kernel=alone.kernel,
            warp=alone.warp,
            training=alone.training,
            history_kernel=kernel,
            amplitude=(coefficients("slope", scale) * scale)[..., None],
            centre=(past_mean * mask).sum(2, keepdim=True) / count.clamp_min(1),
        )
