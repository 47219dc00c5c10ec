"""The exact worth of more patients in a trial with yes/no outcomes. Counts are `(B, K)`, in float64."""

import torch
from torch import Tensor


def posterior_mean(successes: Tensor, failures: Tensor) -> Tensor:
    """Of a rate with a uniform prior."""
    return (successes + 1) / (successes + failures + 2)


def best_other(values: Tensor) -> Tensor:
    """For each of `values (B, K)`, the largest of the others."""
    first, second = values.topk(2).values.split(1, 1)
    return torch.where(values == first, second, first)


def chance_of(wins: Tensor, patients: Tensor, successes: Tensor, failures: Tensor) -> Tensor:
    """The beta-binomial probability of `wins` among the next `patients`; 0 where there can't be so many."""

    def log_beta(a: Tensor, b: Tensor) -> Tensor:
        return a.lgamma() + b.lgamma() - (a + b).lgamma()

    possible = (wins >= 0) & (wins <= patients)
    wins, losses = wins * possible, (patients - wins) * possible
    ways = -log_beta(wins + 1, losses + 1) - (wins + losses + 1).log()
    log_chance = ways + log_beta(successes + 1 + wins, failures + 1 + losses) - log_beta(successes + 1, failures + 1)
    return log_chance.exp() * possible


def run_gains(successes: Tensor, failures: Tensor, longest: int) -> Tensor:
    """The expected gain `(B, K, longest)` from 1, 2, ... more patients on one arm alone.

    After m patients, only one count of wins leaves the arm so near its rival that the next patient can change the
    decision. So each length adds one term: the chance of that count, times the gain of the next patient there.
    """
    rival = best_other(posterior_mean(successes, failures))[..., None]
    successes, failures = successes[..., None], failures[..., None]
    patients = torch.arange(longest, device=rival.device).double()
    total = successes + failures + 2 + patients
    wins = (rival * (total + 1)).floor() - successes - 1
    mean = (successes + 1 + wins) / total
    after_a_win = (successes + 2 + wins) / (total + 1)
    next_gain = mean * (after_a_win - rival).relu() - (mean - rival).relu()
    return (chance_of(wins, patients, successes, failures) * next_gain.relu()).cumsum(2)
