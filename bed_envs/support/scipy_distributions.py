"""SciPy's frozen distributions as torch's: by torch's own class where there is one, and else by calling SciPy."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import Distribution, constraints

from bed_envs.support.densities import dtype_of, interval_between, nudged_inside
from bed_envs.support.errors import BedError

# Torch's classes, which are faster and have gradients, from SciPy's shapes and scale. Their `loc` must be 0.
_FROM_ZERO: dict[str, Callable[..., Distribution]] = {
    "lognorm": lambda sigma, scale: td.LogNormal(scale.log(), sigma),
    "halfnorm": td.HalfNormal,
    "halfcauchy": td.HalfCauchy,
    "expon": lambda scale: td.Exponential(1 / scale),
    "gamma": lambda shape, scale: td.Gamma(shape, 1 / scale),
    "weibull_min": lambda shape, scale: td.Weibull(scale, shape),
    "bernoulli": td.Bernoulli,
    "binom": td.Binomial,
    "poisson": td.Poisson,
}


class ScipyDistribution(Distribution):
    """A batch of one of SciPy's distributions of one number. Its draws follow torch's global generator.

    Args:
        family: such as `scipy.stats.truncnorm`.
        arguments: its shapes, its `loc` and, if it is continuous, its `scale`.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, family: Any, arguments: list[Tensor]) -> None:
        self.family, self.arguments = family, list(torch.broadcast_tensors(*arguments))
        super().__init__(self.arguments[0].shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        """The range of its draws. SciPy repeats von Mises's density along the whole line, but draws an angle."""
        if self.family.name == "vonmises":
            return constraints.interval(-math.pi, math.pi)
        ends = [self._as_tensor(end) for end in self.family.support(*self._arrays())]
        return constraints.integer_interval(*ends) if _is_discrete(self.family) else interval_between(*ends)

    @property
    def mean(self) -> Tensor:
        """The mean, which may be infinite or NaN."""
        return self._call("mean")

    @property
    def variance(self) -> Tensor:
        """The variance, which may be infinite or NaN."""
        return self._call("var")

    def expand(self, batch_shape: Any, _instance: Any = None) -> "ScipyDistribution":
        """This distribution over a larger batch."""
        return ScipyDistribution(self.family, [each.expand(batch_shape) for each in self.arguments])

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """SciPy's draws. Rounding never puts a continuous one at an end, where the density may be infinite."""
        shape, arrays = self._extended_shape(torch.Size(sample_shape)), self._arrays()
        if _is_discrete(self.family):  # some samplers take only integers for a number of trials
            arrays = [each.astype(int) if (each % 1 == 0).all() else each for each in arrays]
        draws = self._as_tensor(self.family.rvs(*arrays, size=shape, random_state=_numpy_generator()))
        return nudged_inside(draws, self.support)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log density, or the log chance."""
        return self._call("logpmf" if _is_discrete(self.family) else "logpdf", value)

    def cdf(self, value: Tensor) -> Tensor:
        """The distribution function."""
        return self._call("cdf", value)

    def icdf(self, value: Tensor) -> Tensor:
        """The quantile function."""
        return nudged_inside(self._call("ppf", value), self.support)

    def _call(self, method: str, *values: Tensor) -> Tensor:
        with np.errstate(all="ignore"):
            return self._as_tensor(getattr(self.family, method)(*map(_as_array, values), *self._arrays()))

    def _arrays(self) -> list[np.ndarray]:
        return [_as_array(each) for each in self.arguments]

    def _as_tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=dtype_of(self), device=self.arguments[0].device)


class _ScipyArray(Distribution):
    """One of SciPy's `frozen` distributions of a vector or a matrix of real numbers, whose centre is `loc`."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, frozen: Any, loc: Tensor) -> None:
        self.frozen, self.loc = frozen, loc
        super().__init__(event_shape=loc.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.loc.dim())

    def sample(self, sample_shape: Any = ()) -> Tensor:
        draws = self.frozen.rvs(size=math.prod(sample_shape), random_state=_numpy_generator())
        return torch.as_tensor(draws).to(self.loc).view(*sample_shape, *self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        log_densities = self.frozen.logpdf(_as_array(value).reshape(-1, *self.event_shape))
        return torch.as_tensor(log_densities).to(value).view(value.shape[: value.dim() - self.loc.dim()])


def is_from_scipy(given: Any) -> bool:
    """Whether it is an object of `scipy.stats`. This doesn't import that, which takes a while."""
    return any(kind.__module__.startswith("scipy.stats") for kind in type(given).__mro__)


def from_scipy(given: Any) -> Any:
    """A frozen SciPy distribution as torch's, in float64. Anything that is not SciPy's is returned as it is."""
    if not is_from_scipy(given):
        return given
    family = getattr(given, "dist", given)
    if hasattr(family, "numargs"):
        return _univariate(family, getattr(given, "args", ()), getattr(given, "kwds", {}))
    match type(given).__name__.removesuffix("_frozen"):
        case "multivariate_normal":
            return _multivariate_normal(given)
        case "dirichlet":
            return td.Dirichlet(_as_float64(given.alpha))
        case "multivariate_t":
            return _ScipyArray(given, _as_float64(given.loc))
        case "matrix_normal":
            return _ScipyArray(given, _as_float64(given.mean))
    raise BedError(
        f"SciPy's {type(given).__name__} can't be used here. Give a frozen distribution of one number, such as "
        "stats.beta(2, 3), or a multivariate_normal, multivariate_t, matrix_normal or dirichlet. As a prior, a table "
        "of its draws serves too."
    )


def _univariate(family: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Distribution:
    shapes = family.shapes.replace(",", " ").split() if family.numargs else []
    defaults = {"loc": 0.0} if _is_discrete(family) else {"loc": 0.0, "scale": 1.0}
    names = [*shapes, *defaults]
    given = defaults | dict(zip(names, arguments, strict=False)) | keywords
    if missing := [name for name in names if name not in given]:
        raise BedError(f"SciPy's {family.name} needs its parameters, as in stats.{family.name}({', '.join(missing)}).")
    values = {name: _as_float64(given[name]) for name in names}
    if np.isnan(family.support(*map(_as_array, values.values()))).any():
        raise BedError(f"SciPy's {family.name} is not defined for the parameters {given!r:.200}.")
    if hasattr(family, "xk"):
        return Listed(_as_float64(family.xk) + values["loc"], _as_float64(family.pk))
    return _torchs_own(family, dict(values)) or ScipyDistribution(family, list(values.values()))


def _torchs_own(family: Any, values: dict[str, Tensor]) -> Distribution | None:
    """The same distribution by one of torch's classes, if there is one."""
    name = family.name if type(family).__module__.startswith("scipy.") else None
    loc = values.pop("loc")
    if name == "norm":
        return td.Normal(loc, values["scale"])
    if name == "uniform":
        return td.Uniform(loc, loc + values["scale"])
    if loc.dim() or loc != 0:
        return None
    if name == "beta" and not values["scale"].dim() and values["scale"] == 1:
        return td.Beta(values["a"], values["b"])
    return _FROM_ZERO[name](*values.values()) if name in _FROM_ZERO else None


class Listed(Distribution):
    """A number that takes the rising `values (K,)` with these `chances (K,)`, as `rv_discrete(values=...)` does."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, values: Tensor, chances: Tensor) -> None:
        self.values, self.rows = values, td.Categorical(chances)
        super().__init__(validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Some of the values."""
        return self.values[self.rows.sample(sample_shape)]

    def log_prob(self, value: Tensor) -> Tensor:
        """The log chance, which is minus infinity for a value that is not listed."""
        return (self.rows.probs * (value[..., None].float() == self.values.float())).sum(-1).log()


def _multivariate_normal(frozen: Any) -> Distribution:
    root, failure = torch.linalg.cholesky_ex(_as_float64(frozen.cov))
    if failure:
        raise BedError("SciPy's multivariate_normal has a singular covariance. Leave out the parameters that it ties.")
    return td.MultivariateNormal(_as_float64(frozen.mean), scale_tril=root)


def _is_discrete(family: Any) -> bool:
    return hasattr(family, "logpmf")


def _numpy_generator() -> np.random.Generator:
    """A generator that is seeded from torch's global one."""
    return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))


def _as_array(values: Tensor) -> np.ndarray:
    return values.double().numpy(force=True)


def _as_float64(values: Any) -> Tensor:
    return torch.from_numpy(_as_array(values) if isinstance(values, Tensor) else np.array(values, float))
