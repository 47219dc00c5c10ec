"""The Beta-Bernoulli model: the exact posterior of each arm's success rate."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from bed_envs.core.futures import Futures, Shortlist, at, once
from bed_envs.core.protocols import Results, pays
from bed_envs.core.state import Belief, State
from bed_envs.core.utility import Utility
from bed_envs.core.vocabulary import JointDraws
from bed_envs.support.seeding import sobol


@dataclass(frozen=True)
class BetaRates:
    """Independent Beta(1 + successes, 1 + failures) posteriors of K arms' success rates. A design is one-hot."""

    label = "exact posterior"
    exact = True

    def counts(self, state: State) -> tuple[Tensor, Tensor]:
        """Each arm's successes `(B, K)` and failures `(B, K)`, in float64."""
        successes, patients = _successes_and_trials(state).double().unbind(1)
        return successes, patients - successes

    def means(self, state: State) -> Tensor:
        """Each arm's posterior mean, `(B, K)`."""
        successes, patients = _successes_and_trials(state).double().unbind(1)
        return (successes + 1) / (patients + 2)

    def __call__(self, state: State, targets: Tensor) -> Belief:
        """The belief about the rates of the arms `targets (B, M, K)`. The noise is that of one patient's outcome."""
        successes, patients = _successes_and_trials(state).bmm(targets.mT).double().unbind(1)
        total = patients + 2
        mean = (successes + 1) / total
        var = mean.addcmul(mean, mean, value=-1) / (total + 1)  # mean (1 - mean), in one operation
        return Belief(mean, var, total * var)

    def rate_draws(self, state: State) -> JointDraws:
        """Quasi-random draws `(S, K)` of the first problem's rates."""
        from scipy.special import betaincinv

        successes, failures = (counts[0].numpy(force=True) for counts in self.counts(state))
        levels = sobol(JointDraws.affordable(len(successes)), len(successes)).numpy()
        return JointDraws.equally_weighted(torch.from_numpy(betaincinv(1 + successes, 1 + failures, levels)))

    def imagine(self, state: State, designs: Tensor) -> Results:
        """The two possible results of each design, with their predictive probabilities."""
        return bernoulli_results(self(state, designs).mean)

    def foresee(self, utility: Utility, state: State, shortlist: Shortlist) -> "BetaFutures | None":
        """The Beta posteriors as `Futures`, if the utility is the chosen arm's rate; else None."""
        if not pays(utility):
            return None
        successes, failures = (count[:, None] + 1 for count in self.counts(state))
        return BetaFutures(shortlist, successes, successes + failures)


@dataclass(frozen=True)
class BetaFutures(Futures):
    """Independent Beta posteriors of K rates on each path. The decision is the arm with the largest mean."""

    successes: Tensor  # (B, W, K), the prior's included
    totals: Tensor  # (B, W, K)

    per_path = ("successes", "totals")
    work = 20.0

    def value(self) -> Tensor:
        """The largest posterior mean, `(B, W)`."""
        return self._means().amax(2)

    def results(self, picks: Tensor) -> Results:
        """The two possible results of `picks (B, W)`, with their predictive probabilities."""
        return bernoulli_results(at(self._means(), self.shortlist.rows.gather(1, picks)))

    def draw(self, picks: Tensor, levels: Tensor) -> Tensor:
        """A Bernoulli result `(B, W)` of each of `picks`, by inverting uniform `levels (B, W)`."""
        return (levels >= 1 - at(self._means(), self.shortlist.rows.gather(1, picks))).float()

    def told(self, picks: Tensor, outcomes: Tensor) -> Self:
        """The posterior after one more patient on each path."""
        return self._add_counts(picks, outcomes[..., None], 1)

    def draw_runs(self, picks: Tensor, levels: Tensor) -> Tensor:
        """The results `(B, W, n)` of n patients on one arm, drawn by Polya's urn."""
        arm = self.shortlist.rows.gather(1, picks)
        successes, total = at(self.successes, arm), at(self.totals, arm)
        outcomes = []
        for patient, level in enumerate(levels.unbind(2)):
            outcomes.append(level >= 1 - successes / (total + patient))
            successes = successes + outcomes[-1]
        return torch.stack(outcomes, 2).float()

    def told_runs(self, picks: Tensor, outcomes: Tensor) -> Self:
        """The posterior after n more patients on each path, with `outcomes (B, W, n)`."""
        return self._add_counts(picks, outcomes.sum(2, keepdim=True), outcomes.shape[2])

    def worlds(self, count: int) -> Self:
        """`count` copies of the path. No rates are drawn: each arm's own noise pairs its patients across plans."""
        return Futures.worlds(self.reduced(count), count)

    def reduced(self, draws: int) -> Self:
        """The same posterior in float32, which is cheaper to roll out."""
        return replace(self, successes=self.successes.float(), totals=self.totals.float())

    def gain_since(self, before: Self) -> Tensor:
        """How far the best mean `(B, W)` is now above that of the arm which led `before`."""
        return self.value() - at(self._means(), before._means().argmax(2))

    def gains(self) -> Tensor:
        """Each arm's expected Decision Utility Gain `(B, W, P)` in closed form: the knowledge gradient.

        It is positive only if a success would lift the arm above the leader, or a failure drop the leader to second.
        """
        mean = self._means()
        rival = max_of_others(mean)
        overtakes = mean * ((self.successes + 1) / (self.totals + 1) - rival)
        falls = (1 - mean) * (rival - self.successes / (self.totals + 1))
        return self._by_design(overtakes.minimum(falls).clamp_min(0))

    def informativeness(self) -> Tensor:
        """A smooth acquisition score `(B, W, P)`, which is positive even where one result can't change the leader.

        It is the variance of the change in the arm's mean, times the density with which its rate ties with its rival's.
        """
        mean = self._means()
        var = mean * (1 - mean) / (self.totals + 1)
        top, leader = mean.max(2, keepdim=True)
        gap_var = var + var.gather(2, leader)
        tie = (-0.5 * (top - mean).square() / gap_var).clamp_min(-60).exp() * gap_var.rsqrt()
        tie = tie.scatter(2, leader, 0.0)
        tie = tie.scatter(2, leader, tie.sum(2, keepdim=True))  # the leader has a tie with each of the others
        return self._by_design(tie * var / (self.totals + 1))

    @once
    def _means(self) -> Tensor:
        return self.successes / self.totals

    def _add_counts(self, picks: Tensor, new_successes: Tensor, patients: int) -> Self:
        arm, new_successes = self.shortlist.rows.gather(1, picks)[..., None], new_successes.to(self.totals)
        totals = self.totals.scatter_add(2, arm, torch.full_like(new_successes, patients))
        return replace(self, successes=self.successes.scatter_add(2, arm, new_successes), totals=totals)

    def _by_design(self, by_arm: Tensor) -> Tensor:
        """Values for each arm `(B, W, K)`, as values for each of the shortlist's designs `(B, W, P)`."""
        return by_arm.gather(2, self.shortlist.rows[:, None].expand(-1, by_arm.shape[1], -1))


def _successes_and_trials(state: State) -> Tensor:
    """Each arm's successes and its patients, `(B, 2, K)`."""
    return torch.stack([state.history_y, state.history_mask], 1).bmm(state.history_x)


def bernoulli_results(chance: Tensor) -> Results:
    """Bernoulli results: the outcomes 0 and 1 `(..., 2)`, where 1 has this `chance (...)`."""
    outcomes = torch.arange(2.0, device=chance.device).expand(*chance.shape, 2)
    return Results(outcomes, torch.stack([1 - chance, chance], -1))


def max_of_others(values: Tensor) -> Tensor:
    """For each of `values (..., K)`, the largest of the others."""
    if values.shape[-1] == 2:  # the usual trial, in a fifth of the time
        return values.flip(-1)
    top, leader = values.max(-1, keepdim=True)
    second = values.scatter(-1, leader, -torch.inf).amax(-1, keepdim=True)
    return top.expand_as(values).scatter(-1, leader, second)
