"""What a predictor or a utility can do. Shared code asks for these, and never for a concrete class."""

from typing import NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from bed_envs.core.state import Belief, State, Truth


class Predictor(Protocol):
    """A predictive model. The GP and a TNDP's prediction head both are one."""

    def __call__(self, state: State, targets: Tensor) -> Belief:
        """The belief about the designs `targets (B, M, D)`, given the state's history."""


class Results(NamedTuple):
    """Z results that each of P designs may give, `(B, P, Z)` each. The weights sum to 1 over Z."""

    outcomes: Tensor
    weights: Tensor


@runtime_checkable
class Imagines(Predictor, Protocol):
    """A predictor whose results are not Gaussian, and which lists them for the agents that look ahead."""

    def imagine(self, state: State, designs: Tensor) -> Results:
        """What `designs (B, P, D)` may give."""


@runtime_checkable
class Follows(Protocol):
    """A predictor that is faster when it follows one batch of episodes from step to step."""

    def follower(self) -> Predictor:
        """A new predictor with the same answers, which may keep its work."""


def following(predictor: Predictor) -> Predictor:
    """The fastest form of `predictor` for one batch of episodes."""
    return predictor.follower() if isinstance(predictor, Follows) else predictor


@runtime_checkable
class Enumerates(Predictor, Protocol):
    """An exact posterior over H hidden states, given N yes/no tests, with the payoffs of K treatments."""

    prior: Tensor  # (H,)
    p_positive: Tensor  # (N, H)
    utility: Tensor  # (H, K)

    def to(self, device: torch.device) -> Self:
        """The same on `device`."""

    def results(self, state: State) -> tuple[Tensor, Tensor]:
        """Which tests came out positive `(B, N)`, and which negative."""

    def posterior(self, state: State) -> Tensor:
        """P(hidden state | results), `(B, H)`."""


@runtime_checkable
class CountsSuccesses(Predictor, Protocol):
    """An exact posterior of each arm's success rate, under a uniform prior. Row k of the pool is arm k."""

    def counts(self, state: State) -> tuple[Tensor, Tensor]:
        """Each arm's successes `(B, K)` and failures `(B, K)`, in float64."""


class Assays(NamedTuple):
    """A belief about both assays' results for M candidates."""

    dear: Belief
    cheap: Belief
    reach: Tensor  # (B, M), the deviation of the move that a candidate's cheap result gives its dear mean
    correlation: Tensor  # (B, 1), of the two assays


@runtime_checkable
class LinksAssays(Predictor, Protocol):
    """A model of two assays. The pool has each candidate's dear design and then, in that order, its cheap one."""

    def assays(self, state: State) -> Assays:
        """The belief about every candidate."""


@runtime_checkable
class Ranks(Protocol):
    """A utility that names the k best rows. If `exact`, a measured row stands at its result."""

    k: int
    exact: bool
    needs_belief: bool

    def settle(self, state: State, belief: Belief) -> Belief:
        """The belief about the pool as the decision sees it."""


@runtime_checkable
class ComparesArms(Protocol):
    """A utility that names the treatment most likely to be best."""

    def chances(self, belief: Belief) -> Tensor:
        """Each treatment's probability of being best, `(B, K)`."""


@runtime_checkable
class Labels(Protocol):
    """A utility whose decision rests on the means of some numbers, which a network can learn to predict."""

    @property
    def picks(self) -> bool:
        """Whether they are the payoffs of K decisions, of which one is picked. Otherwise they are to be estimated."""

    def true_labels(self, truth: Truth) -> Tensor:
        """Their true values, `(B, K)`."""


def pays(utility: object) -> bool:
    """Whether the utility picks the largest of some expected payoffs."""
    return isinstance(utility, Labels) and utility.picks
