"""Exact agents for a trial with yes/no outcomes."""

import math

import torch
from torch import Tensor

from bed_agents.acquisition.runs import chance_of, posterior_mean, run_gains
from bed_agents.core.agent import Agent, PoolAgent, Unsupported
from bed_agents.core.needs import TRIAL
from bed_envs.core.costs import or_stop
from bed_envs.core.protocols import CountsSuccesses
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.errors import check_choice, check_int
from bed_envs.support.seeding import categorical

MAX_STATES = 5_000_000  # sets of counts that the dynamic programme holds
_DIGITS = 12  # values are rounded, so that a tie goes to the first arm and not to rounding error


class TrialAgent(Agent):
    """An agent that knows the counts. It treats the arm with the largest margin, and stops if that is not above 0."""

    needs = (TRIAL,)

    def __init__(self, task: Brief) -> None:
        assert isinstance(task.predictor, CountsSuccesses)
        self.rates = self.predictor = task.predictor
        self.layout, self.price = task.layout, task.layout.price or 0.0
        budget = math.inf if task.layout.budget is None else task.layout.budget
        self.most = int(min(task.layout.horizon, budget))

    def margins(self, successes: Tensor, failures: Tensor, left: Tensor) -> Tensor:
        """Each arm's worth net of the price, `(B, K)`, with `left (B,)` patients to go."""
        raise NotImplementedError

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """An arm or stop, `(B,)`."""
        successes, failures = self.rates.counts(state)
        left = (self.most - (successes + failures).sum(1)).long().clamp_min(1)
        margin, arm = self.margins(successes, failures, left).round(decimals=_DIGITS).max(1)
        return or_stop(arm, margin > 0, state) if self.layout.can_stop else arm


class TrialEDUG(TrialAgent, PoolAgent):
    """The one-step optimum."""

    def score(self, state: State) -> Tensor:
        """One patient's expected Decision Utility Gain, `(B, K)`."""
        return run_gains(*self.rates.counts(state), 1)[..., 0]

    def margins(self, successes: Tensor, failures: Tensor, left: Tensor) -> Tensor:
        """One patient's gain, less the price."""
        return run_gains(successes, failures, 1)[..., 0] - self.price


class KGStar(TrialAgent):
    """KG* (Frazier and Powell, 2010): the best gain per patient over runs of any length on one arm."""

    def margins(self, successes: Tensor, failures: Tensor, left: Tensor) -> Tensor:
        """That gain, less the price."""
        length = torch.arange(1, int(left.max()) + 1, device=left.device)
        per_patient = run_gains(successes, failures, len(length)) / length
        return (per_patient * (length <= left[:, None, None])).amax(2) - self.price


class TrialBinoculars(TrialAgent):
    """BINOCULARS over every batch of up to `q` patients that is shared between the leading arm and one other."""

    def __init__(self, task: Brief, q: int = 4, pick: str = "best") -> None:
        super().__init__(task)
        check_choice("pick", pick, ["best", "sample"])
        self.q, self.pick = check_int("q", q, 1, 32), pick

    def margins(self, successes: Tensor, failures: Tensor, left: Tensor) -> Tensor:
        """The best batch's net gain at the member to run, and minus infinity at the other arms."""
        distinct, which = torch.cat([successes, failures, left.clamp_max(self.q)[:, None]], 1).unique(
            dim=0, return_inverse=True
        )
        arms, step = successes.shape[1], max(2**21 // (successes.shape[1] * (self.q + 1) ** 3), 1)
        plans = [self._plan(*part.split([arms, arms, 1], 1)) for part in distinct.split(step)]
        margin, shares = (torch.cat(parts)[which] for parts in zip(*plans, strict=True))
        gain = run_gains(successes, failures, 1)[..., 0] + 1e-9 * shares  # a tie goes to the larger share
        merit = gain.log().masked_fill(shares == 0, -torch.inf)
        member = merit.argmax(1) if self.pick == "best" else categorical(self.rng, merit.cpu()).to(merit.device)
        return torch.full_like(gain, -torch.inf).scatter(1, member[:, None], margin[:, None])

    def _plan(self, successes: Tensor, failures: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
        """The best batch's net gain `(B,)`, and its patients on each arm `(B, K)`."""
        mean, size = posterior_mean(successes, failures), torch.arange(self.q + 1, device=left.device).double()
        order = mean.argsort(dim=1, descending=True, stable=True)
        counts = [part.gather(1, order)[..., None, None] for part in (successes, failures)]
        chance = chance_of(size, size[:, None], *counts)  # (B, K, patients, wins), the leader first
        after = (counts[0] + 1 + size) / (counts[0] + counts[1] + 2 + size[:, None])
        ranked = torch.nn.functional.pad(mean.gather(1, order), (0, 1))
        rest = torch.cat([ranked[:, 2:3], ranked[:, 1:2].expand(-1, mean.shape[1] - 2)], 1)  # beside each challenger
        challenger = after[:, 1:].maximum(rest[..., None, None])
        net = torch.full_like(chance[:, 1:], -torch.inf)  # (B, K - 1, the leader's patients, the challenger's)
        for own in range(self.q + 1):
            other, wins = slice(self.q + 1 - own), slice(own + 1)
            best = challenger[:, :, other, other, None].maximum(after[:, :1, own, None, None, wins])
            value = torch.einsum("bkmjw,bkmj,bw->bkm", best, chance[:, 1:, other, other], chance[:, 0, own, wins])
            net[:, :, own, other] = value - ranked[:, :1, None] - self.price * (own + size[other])
        total = size[:, None] + size
        net = net.masked_fill((total == 0) | (total > left[..., None, None]), -torch.inf)
        margin, place = net.flatten(1).round(decimals=_DIGITS).max(1)
        rank, own_share, other_share = torch.unravel_index(place, net.shape[1:])
        pair = torch.cat([order[:, :1], order.gather(1, rank[:, None] + 1)], 1)
        return margin, torch.zeros_like(order).scatter(1, pair, torch.stack([own_share, other_share], 1))


class TrialBellman(TrialAgent):
    """The optimal policy, by dynamic programming over the counts. `value` is its expected net utility."""

    def __init__(self, task: Brief) -> None:
        super().__init__(task)
        arms = task.layout.n_arms
        states = math.comb(self.most + 2 * arms, 2 * arms)
        if states * arms > 2 * MAX_STATES or (self.most + 1) ** (2 * arms) >= 2**62:
            raise Unsupported(
                f"{self.most} patients on {arms} arms is too much to solve exactly: 10^{math.log10(states):.1f} "
                "sets of counts. It needs a lower horizon or fewer arms; otherwise use kg-star."
            )
        self._digits = (self.most + 1) ** torch.arange(2 * arms)  # a set of counts is one whole number in this base
        levels = [self._digits.new_zeros(1)]
        for _ in range(self.most):
            levels.append((levels[-1][:, None] + self._digits).unique())
        values, margins = self._means(levels[-1]).amax(1), []
        for keys, later in zip(levels[-2::-1], levels[:0:-1], strict=True):
            mean = self._means(keys)
            after_win, after_loss = values[torch.searchsorted(later, keys[:, None] + self._digits)].chunk(2, 1)
            going_on, stopping = torch.lerp(after_loss, after_win, mean) - self.price, mean.amax(1)
            margins.append(going_on - stopping[:, None])
            values = going_on.amax(1).maximum(stopping)
        self._keys, order = torch.cat(levels[-2::-1]).sort()
        self._margins, self.value = torch.cat(margins)[order], float(values)

    def margins(self, successes: Tensor, failures: Tensor, left: Tensor) -> Tensor:
        """The value of each arm followed by optimal play, less the value of stopping."""
        keys = torch.cat([successes, failures], 1).long().cpu() @ self._digits
        return self._margins[torch.searchsorted(self._keys, keys).clamp_max(len(self._keys) - 1)].to(left.device)

    def _means(self, keys: Tensor) -> Tensor:
        return posterior_mean(*(keys[:, None] // self._digits % (self.most + 1)).double().chunk(2, 1))


class ArmsInTurn(TrialAgent):
    """`fixed-size`: the arms in turn for `size` patients; by default the size with the best exact net value."""

    def __init__(self, task: Brief, size: int | None = None) -> None:
        super().__init__(task)
        self.size = max(range(self.most + 1), key=self._value) if size is None else check_int("size", size, 0)

    def margins(self, successes: Tensor, failures: Tensor, left: Tensor) -> Tensor:
        """Largest at the arm with the fewest patients, and above 0 until the trial is full."""
        patients = successes + failures
        return (patients.sum(1, keepdim=True) < self.size).double() - patients / (self.most + 1)

    def _value(self, size: int) -> float:
        """Under a uniform prior, n patients leave the posterior mean uniform on 1 / (n + 2) ... (n + 1) / (n + 2)."""
        arms = self.layout.n_arms
        patients = (size + torch.arange(arms)).double() // arms
        levels = torch.cat([torch.arange(1, n + 2).double() / (n + 2) for n in patients.unique().tolist()]).unique()
        at_or_below = (levels[:, None] * (patients + 2) + 1e-9).floor().minimum(patients + 1)
        cdf_of_best = (at_or_below / (patients + 1)).prod(1)
        return round(float(levels @ cdf_of_best.diff(prepend=levels.new_zeros(1))) - self.price * size, _DIGITS)
