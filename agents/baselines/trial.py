"""Exact agents for a trial with yes/no outcomes, whose K arms have uniform priors."""

import math

import numpy as np
import torch
from torch import Tensor

from bed_agents.core.agent import Agent, Unsupported
from bed_agents.core.needs import PROMPT_RESULTS, TRIAL, Need
from bed_agents.planning.stopping import design_or_stop
from bed_envs.core.charges import price_of
from bed_envs.core.protocols import CountsSuccesses
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.predictors.conjugate.beta import max_of_others
from bed_envs.support.errors import check_int

MAX_STATES = 5_000_000  # sets of counts that the dynamic programme holds
_PRICE_GRID = 65  # prices of a range that are solved for; the others are interpolated
_TIE_DECIMALS = 12  # values are rounded, so that a tie goes to the first arm and not to rounding error


class TrialAgent(Agent):
    """An agent that reads each arm's counts. It treats the arm with the largest margin, or stops if none is above 0."""

    needs: tuple[Need, ...] = (TRIAL,)

    def __init__(self, task: Brief) -> None:
        assert isinstance(task.predictor, CountsSuccesses)
        self.rates = self.predictor = task.predictor
        self.layout = task.layout
        self.max_patients = int(min(task.layout.horizon, task.layout.spending_limit))

    def margins(self, successes: Tensor, failures: Tensor, left: Tensor, price: Tensor) -> Tensor:
        """What treating each arm is worth over stopping, `(B, K)`, at a `price (B, 1)` with `left (B,)` patients."""
        raise NotImplementedError

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """An arm or stop, `(B,)`."""
        successes, failures = self.rates.counts(state)
        left = (self.max_patients - (successes + failures).sum(1)).long().clamp_min(1)
        margins = self.margins(successes, failures, left, price_of(self.layout, state))
        margin, arm = margins.round(decimals=_TIE_DECIMALS).max(1)
        return design_or_stop(self.layout, state, arm, margin)


class KGStar(TrialAgent):
    """KG* (Frazier and Powell, 2010): the best knowledge gradient per patient, over runs of any length on one arm."""

    def margins(self, successes: Tensor, failures: Tensor, left: Tensor, price: Tensor) -> Tensor:
        """Each arm's best gain per patient, less the price, `(B, K)`."""
        lengths = torch.arange(1, int(left.max()) + 1, device=left.device)
        per_patient = run_gains(successes, failures, len(lengths)) / lengths
        return (per_patient * (lengths <= left[:, None, None])).amax(2) - price


class TrialBellman(TrialAgent):
    """`bellman` on a trial: the optimal policy, by backward induction over the counts.

    A set of counts is stored as one key, whose digits in base `max_patients + 1` are the successes and the failures.
    """

    needs = (TRIAL, PROMPT_RESULTS)

    def __init__(self, task: Brief) -> None:
        super().__init__(task)
        n_arms, price_range = task.layout.n_arms, task.layout.price_range
        prices = [task.layout.price or 0.0] if price_range is None else np.geomspace(*price_range, _PRICE_GRID)
        self._prices = torch.tensor(prices, dtype=torch.float64)
        self._base = self.max_patients + 1
        n_states = math.comb(self.max_patients + 2 * n_arms, 2 * n_arms)
        if n_states * n_arms * len(prices) > 2 * MAX_STATES or self._base ** (2 * n_arms) >= 2**62:
            raise Unsupported(
                f"{self.max_patients} patients on {n_arms} arms is too much to solve exactly: "
                f"10^{math.log10(n_states):.1f} sets of counts. It needs a lower horizon or fewer arms; otherwise use "
                "lookahead."
            )
        self._place_values = self._base ** torch.arange(2 * n_arms)
        self._keys, self._margins = self._solve()

    def margins(self, successes: Tensor, failures: Tensor, left: Tensor, price: Tensor) -> Tensor:
        """The value of each arm followed by optimal play, less the value of stopping, `(B, K)`."""
        keys = torch.cat([successes, failures], 1).long().cpu() @ self._place_values
        by_price = self._margins[torch.searchsorted(self._keys, keys).clamp_max(len(self._keys) - 1)]  # (B, K, prices)
        grid = np.arange(len(self._prices))
        position = torch.from_numpy(np.interp(price.cpu(), self._prices, grid))
        interpolation_weights = (1 - (position - torch.from_numpy(grid)).abs()).clamp_min(0)
        return (by_price * interpolation_weights[:, None]).sum(2).to(left.device)

    def _solve(self) -> tuple[Tensor, Tensor]:
        """The sorted keys `(M,)` of every state with a patient left, and their margins `(M, K, prices)`."""
        levels = [self._place_values.new_zeros(1)]  # the keys after 0, 1, ... patients
        for _ in range(self.max_patients):
            levels.append((levels[-1][:, None] + self._place_values).unique())
        values, margins = self._means(levels[-1]).amax(1), []
        for keys, next_keys in zip(levels[-2::-1], levels[:0:-1], strict=True):
            means = self._means(keys)
            successors = torch.searchsorted(next_keys, keys[:, None] + self._place_values)
            after_success, after_failure = values[successors].chunk(2, 1)
            going_on = torch.lerp(after_failure, after_success, means) - self._prices
            stopping = means.amax(1)
            margins.append(going_on - stopping[:, None])
            values = going_on.amax(1).maximum(stopping)
        keys, order = torch.cat(levels[-2::-1]).sort()
        return keys, torch.cat(margins)[order]

    def _means(self, keys: Tensor) -> Tensor:
        """Each arm's posterior mean `(M, K, 1)` in the states with these `keys (M,)`."""
        counts = keys[:, None] // self._place_values % self._base
        return posterior_mean(*counts.double().chunk(2, 1))[..., None]


class ArmsInTurn(TrialAgent):
    """`fixed-size`: the arms in turn for `size` patients; by default the size with the best exact net value."""

    def __init__(self, task: Brief, size: int | None = None) -> None:
        super().__init__(task)
        sizes = range(self.max_patients + 1)
        self.size = max(sizes, key=self._net_value) if size is None else check_int("size", size, 0)

    def margins(self, successes: Tensor, failures: Tensor, left: Tensor, price: Tensor) -> Tensor:
        """Scores `(B, K)` that are largest at the arm with the fewest patients, and above 0 until the trial is full."""
        patients = successes + failures
        has_room = patients.sum(1, keepdim=True) < self.size
        return has_room.double() - patients / (self.max_patients + 1)

    def _net_value(self, size: int) -> float:
        """The expected best posterior mean after `size` patients, less their price.

        Under a uniform prior, n patients leave an arm's posterior mean uniform on 1 / (n + 2) ... (n + 1) / (n + 2).
        """
        n_arms, price_range = self.layout.n_arms, self.layout.price_range
        patients = (size + torch.arange(n_arms)).double() // n_arms
        means = torch.cat([torch.arange(1, n + 2).double() / (n + 2) for n in patients.unique().tolist()]).unique()
        n_at_or_below = (means[:, None] * (patients + 2) + 1e-9).floor().minimum(patients + 1)
        cdf_of_best = (n_at_or_below / (patients + 1)).prod(1)
        expected_best = means @ cdf_of_best.diff(prepend=means.new_zeros(1))
        price = (self.layout.price or 0.0) if price_range is None else np.geomspace(*price_range).mean()
        return round(float(expected_best - price * size), _TIE_DECIMALS)


def posterior_mean(successes: Tensor, failures: Tensor) -> Tensor:
    """The posterior mean of a rate whose prior is uniform."""
    return (successes + 1) / (successes + failures + 2)


def beta_binomial_pmf(wins: Tensor, patients: Tensor, successes: Tensor, failures: Tensor) -> Tensor:
    """The chance of `wins` among the next `patients`, after these counts; 0 where there can't be so many."""

    def log_beta(a: Tensor, b: Tensor) -> Tensor:
        return a.lgamma() + b.lgamma() - (a + b).lgamma()

    possible = (wins >= 0) & (wins <= patients)
    wins, losses = wins * possible, (patients - wins) * possible
    log_ways = -log_beta(wins + 1, losses + 1) - (wins + losses + 1).log()
    log_chance = (
        log_ways + log_beta(successes + 1 + wins, failures + 1 + losses) - log_beta(successes + 1, failures + 1)
    )
    return log_chance.exp() * possible


def run_gains(successes: Tensor, failures: Tensor, longest: int) -> Tensor:
    """The expected gain `(B, K, longest)` from 1, 2, ... more patients on one arm alone.

    After m patients, only one count of wins leaves the arm so near its rival that the next patient can change the
    decision. So each length adds one term: the chance of that count, times the gain of the next patient there.
    """
    rival = max_of_others(posterior_mean(successes, failures))[..., None]
    successes, failures = successes[..., None], failures[..., None]
    patients = torch.arange(longest, device=rival.device).double()
    total = successes + failures + 2 + patients
    wins = (rival * (total + 1)).floor() - successes - 1
    mean = (successes + 1 + wins) / total
    after_a_win = (successes + 2 + wins) / (total + 1)
    next_gain = mean * (after_a_win - rival).relu() - (mean - rival).relu()
    return (beta_binomial_pmf(wins, patients, successes, failures) * next_gain.relu()).cumsum(2)
