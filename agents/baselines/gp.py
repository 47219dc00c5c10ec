"""The myopic GP baselines on pools (TNDP paper, Appendices F.2 and G.2)."""

import torch
from torch import Tensor

from bed_agents.acquisition.improvement import log_expected_improvement
from bed_agents.acquisition.lookahead import (
    Lookahead,
    log_improvement,
    shortlist,
    spread_over_pool,
    squared_correlations,
)
from bed_agents.core.agent import Agent, PoolAgent
from bed_agents.core.needs import BEST_ARM, HAS_GP, POOL, TARGET, Need
from bed_envs.core.state import Belief, State
from bed_envs.core.task import Brief
from bed_envs.core.utility import with_each_arm
from bed_envs.predictors.gp.model import GP, Surrogate
from bed_envs.predictors.gp.posterior import Posterior
from bed_envs.support.errors import check_choice, check_number
from bed_envs.support.memory import LastCall
from bed_envs.utilities.best_arm import probability_best


class _Remembering(Surrogate):
    """Keeps the last fit, since a state is fitted once for the decision and again for the next design."""

    def __init__(self, surrogate: Surrogate) -> None:
        self._fit, self.label = LastCall(surrogate.fit), surrogate.label

    def fit(self, state: State) -> Posterior:
        return self._fit(state)


class GPAgent(Agent):
    """An agent with a GP: the task's own (`surrogate="default"`), or one fitted by marginal likelihood ("ard")."""

    needs: tuple[Need, ...] = (POOL, HAS_GP)
    default_surrogate = "default"
    predictor: Surrogate

    def __init__(self, task: Brief, surrogate: str | None = None) -> None:
        assert isinstance(task.predictor, Surrogate)
        check_choice("surrogate", surrogate := surrogate or self.default_surrogate, ["default", "ard"])
        model: Surrogate = task.predictor
        if surrogate == "ard":
            from bed_envs.predictors.gp.ard import FittedGP

            model = FittedGP(model.plain() or GP(n_arms=task.layout.n_arms))
        self.predictor, self.utility, self.layout = _Remembering(model), task.utility, task.layout


class Pointwise(GPAgent, PoolAgent):
    """A rule that scores a design by its own belief alone. It carries over to boxes."""

    def rule(self, belief: Belief, best: Tensor, scale: Tensor) -> Tensor:
        """Scores `(B, P)`, given the best result `(B, 1)` and the outcomes' scale `(B, 1)`."""
        raise NotImplementedError

    def pointwise(self, state: State, designs: Tensor) -> Tensor:
        """The rule at `designs (B, P, D)`."""
        posterior = self.predictor.fit(state)
        return self.rule(posterior.marginals(designs.double()), state.kth_best(1), posterior.scale)

    def score(self, state: State) -> Tensor:
        """The rule over the pool, `(B, N)`."""
        return self.pointwise(state, state.candidates)


class Uncertainty(Pointwise):
    """GP-US: the largest predictive variance."""

    def rule(self, belief: Belief, best: Tensor, scale: Tensor) -> Tensor:
        """The variance of a measurement."""
        return belief.var + belief.noise


class UCB(Pointwise):
    """The upper confidence bound."""

    def __init__(self, task: Brief, kappa: float = 2.0, surrogate: str | None = None) -> None:
        super().__init__(task, surrogate)
        self.kappa = check_number("kappa", kappa, 0)

    def rule(self, belief: Belief, best: Tensor, scale: Tensor) -> Tensor:
        """mean + kappa sd."""
        return belief.mean + self.kappa * belief.var.sqrt()


class EI(Pointwise):
    """Expected improvement on the best result."""

    def rule(self, belief: Belief, best: Tensor, scale: Tensor) -> Tensor:
        """log E[max(f - best, 0)]."""
        return log_expected_improvement(belief.mean - best, belief.var.sqrt())


class PI(Pointwise):
    """The probability of improving on the best result by `omega` times the outcomes' scale."""

    def __init__(self, task: Brief, omega: float = 0.01, surrogate: str | None = None) -> None:
        super().__init__(task, surrogate)
        self.omega = check_number("omega", omega)

    def rule(self, belief: Belief, best: Tensor, scale: Tensor) -> Tensor:
        """The z-score whose normal cdf is that probability."""
        return (belief.mean - best - self.omega * scale) / belief.var.sqrt()


def best_arm_entropy(belief: Belief) -> Tensor:
    """The entropy `(B,)` of which arm is best, from a belief `(B, K)`."""
    return torch.special.entr(probability_best(belief.mean, belief.var)).sum(-1)


class DecisionUncertainty(GPAgent, PoolAgent):
    """GP-DUS: the row whose own best treatment is most uncertain."""

    needs = (POOL, HAS_GP, BEST_ARM)

    def score(self, state: State) -> Tensor:
        """The entropy of the best arm at each row's covariates, `(B, N)`."""
        posterior, arms = self.predictor.fit(state), self.layout.n_arms
        parts = []
        for covariates in state.candidates[..., :-arms].split(max(1024 // len(state), 1), 1):
            belief = posterior.marginals(with_each_arm(covariates, arms).flatten(1, 2))
            parts.append(best_arm_entropy(belief.map(lambda part: part.reshape(-1, arms))).view(len(state), -1))
        return torch.cat(parts, 1)


class TargetedInformation(GPAgent, PoolAgent):
    """GP-TEIG: the information that a result gives about the outcomes at x*."""

    needs = (POOL, HAS_GP, TARGET)

    def score(self, state: State) -> Tensor:
        """-log(1 - correlation^2) / 2, summed over the targets, `(B, N)`."""
        share = squared_correlations(self.predictor.fit(state), self.utility.targets(state), state.candidates)
        return -0.5 * (-share).log1p().sum(1)


class EDUG(GPAgent, PoolAgent):
    """The one-step optimum: the largest expected Decision Utility Gain (Eq. 6)."""

    def score(self, state: State) -> Tensor:
        """The expected gain `(B, N)` of the shortlisted rows; its logarithm where it is expected improvement."""
        posterior = self.predictor.fit(state)
        if not self.utility.needs_belief:
            return log_improvement(posterior, state, self.layout.k)
        rows = shortlist(self.utility, posterior, state)
        return spread_over_pool(self.gains(state, rows), rows, state)

    def gains(self, state: State, rows: Tensor) -> Tensor:
        """The expected gain `(B, P)` of each of `rows (B, P)`."""
        return Lookahead(self.utility, self.predictor.fit(state), state, rows).gains()


class DecisionInformation(EDUG):
    """GP-DEIG: the expected fall in the entropy of which treatment is best at x*."""

    needs = (POOL, HAS_GP, BEST_ARM)

    def gains(self, state: State, rows: Tensor) -> Tensor:
        """The expected fall `(B, P)` for each of `rows (B, P)`."""
        return Lookahead(self.utility, self.predictor.fit(state), state, rows, lambda b: -best_arm_entropy(b)).gains()
