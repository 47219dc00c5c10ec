"""The table GP's kernel, and the prior of its hyperparameters."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from bed_envs.predictors.gaussian.posterior import Hyperparameters, correlation
from bed_envs.predictors.gaussian.table.inputs import InputTransform


class _LogNormal(NamedTuple):
    """The prior of a positive hyperparameter, by the mean and standard deviation of its logarithm."""

    mean: float
    sd: float

    def at(self, z: Tensor) -> Tensor:
        """The hyperparameter whose standard normal score is `z`."""
        return torch.exp(self.mean + self.sd * z)


# docs/campaigns.md says how the priors were chosen.
_LENGTHSCALE = _LogNormal(0.15, 0.7)
_EFFECT_VARIANCE = _LogNormal(-1.1, 0.75)  # of all the main effects
_INPUT_EFFECT = _LogNormal(0.0, 0.75)  # the factor on that variance for one input
_NUGGET = _LogNormal(-3.0, 1.5)
_INPUT_RELEVANCE_SD = 0.9  # of the logarithm
_LEVEL_RELEVANCE_SD = 0.55  # likewise, for one level of a category
_SLOPE_VARIANCE = 2.0  # over that of a category's offsets
_CONSTANT_VARIANCE = 1.0
_MIN_NUGGET = 1e-5

LENGTHSCALE_INDEX, NUGGET_INDEX = 0, 1  # among the whitened hyperparameters


def n_hyperparameters(inputs: InputTransform) -> int:
    """The number Z of the kernel's hyperparameters."""
    return sum(_group_sizes(inputs))


def _group_sizes(inputs: InputTransform) -> list[int]:
    """Lengthscale, nugget, main effects' variance; each input's relevance and main effect; each level's relevance."""
    return [1, 1, 1, inputs.n_inputs, inputs.n_inputs, len(inputs.input_of)]


@dataclass(frozen=True)
class TableKernel(Hyperparameters):
    """A Matern 5/2 over all inputs, plus a main effect of each input, plus a constant.

    A category's main effect is an offset for each level, and a number's is a slope and a few cosines. An input's
    relevance (ARD) scales both its distances and its main effect, so the evidence for either switches it on or off.
    """

    effect_sd: Tensor  # (B, S, 1, F), the prior standard deviation of each feature's coefficient
    inputs: InputTransform

    @classmethod
    def of(cls, inputs: InputTransform, z: Tensor) -> Self:
        """S kernels, from whitened hyperparameters `z (B, S, Z)`, which are standard normal under the prior."""
        z_length, z_nugget, z_effects, z_input, z_input_effect, z_level = z.split(_group_sizes(inputs), 2)
        z_level = z_level.index_fill(2, inputs.numeric, 0.0)  # a number has no levels
        log_relevance = _INPUT_RELEVANCE_SD * z_input[..., inputs.input_of] + _LEVEL_RELEVANCE_SD * z_level
        relevance = log_relevance.exp() / inputs.n_varying
        lengthscale = _LENGTHSCALE.at(z_length) * relevance.rsqrt()

        variance = _EFFECT_VARIANCE.at(z_effects) * relevance * _INPUT_EFFECT.at(z_input_effect[..., inputs.input_of])
        variance = variance.index_copy(2, inputs.numeric, _SLOPE_VARIANCE * variance[..., inputs.numeric])
        effect_sd = variance.sqrt()[..., inputs.column_of]
        nugget = _NUGGET.at(z_nugget) + _MIN_NUGGET
        return cls("matern", lengthscale[:, :, None], nugget, effect_sd[:, :, None], inputs)

    def place(self, x: Tensor, arm: Tensor) -> Tensor:
        """Covariates `(B, P, D)` as the kernel's points `(B, S, P, D + F)`, which are the same for all treatments."""
        return self.scale_features(self.inputs.features(x))

    def scale_features(self, features: Tensor) -> Tensor:
        """Features `(B, P, F)` as the kernel's points: the Matern's coordinates, and then the main effects' terms."""
        features = features[:, None]
        return torch.cat([features[..., : self._dim] / self.lengthscale, features * self.effect_sd], 3)

    def between(self, a: Tensor, b: Tensor) -> Tensor:
        """The prior covariance `(..., P, Q)` of two sets of the kernel's points, over the signal variance."""
        matern = correlation(self.kernel, a[..., : self._dim], b[..., : self._dim])
        main_effects = a[..., self._dim :] @ b[..., self._dim :].mT
        return matern + main_effects + _CONSTANT_VARIANCE

    def at(self, points: Tensor) -> Tensor:
        """The prior variance `(..., P)` of the kernel's points, over the signal variance."""
        return 1 + _CONSTANT_VARIANCE + points[..., self._dim :].square().sum(-1)

    @property
    def _dim(self) -> int:
        return self.lengthscale.shape[3]
