"""A phase I trial: find the dose that is toxic in a quarter of patients, in twelve cohorts of three.

The problem is RLescalation's (Matsuura et al. 2023). 3+3 and BOIN stand beside it as agents.
`python examples/escalation.py TRIALS` prints their operating characteristics, and those of the myopic rule.
"""

import sys

import gymnasium as gym
import pandas as pd
import torch
from scipy.stats import beta
from torch.distributions import Binomial
from torch.nn.functional import one_hot, pad

from bed_agents import Agent, Unsupported, register_agent
from bed_envs import Belief, ModelTask, register_task
from bed_eval import compare

DOSES, TARGET, COHORT = torch.arange(1, 7), 0.25, 3
SCENARIOS = {  # the published ones
    "safe": {"toxicity": [0.04, 0.05, 0.09, 0.14, 0.15, 0.24], "best": 6},
    "middle": {"toxicity": [0.07, 0.16, 0.23, 0.27, 0.34, 0.55], "best": 3},
    "toxic": {"toxicity": [0.34, 0.42, 0.46, 0.49, 0.58, 0.62], "best": 0},
    "cliff": {"toxicity": [0.05, 0.08, 0.11, 0.15, 0.60, 0.72], "best": 4},
}


def curve(best, at_best, step, at_neighbour):
    """Each dose's chance of toxicity, on a logistic curve through the best dose and its neighbour one `step` away."""
    here, there = torch.tensor([at_best, at_neighbour]).logit()
    return (here + (there - here) * (DOSES - best) / step).sigmoid().clamp(0.1, 0.8)


def toxicities(theta, dose):
    """How many of a cohort have a toxicity."""
    return Binomial(COHORT, (theta["toxicity"] * (dose == DOSES.to(dose.device))).sum(-1))


def one_step(history, doses):
    """Start at dose 1, and then move by at most one dose."""
    given = pad(history.designs[..., 0], (1, 0))
    last = given.gather(1, history.mask.sum(1, keepdim=True))
    return (doses[..., 0] - last).abs() <= 1


def escalation(harm=0.01):
    """Naming the best dose, or 0 for none, earns 1. Each patient who gets a higher one loses `harm`."""
    shapes = [(best, at_best, 1, 0.35) for at_best in (0.25, 0.21) for best in range(7)]
    shapes += [(best, 0.29, -1, 0.15) for best in range(1, 7)]
    prior = {
        "toxicity": torch.stack([curve(*shape) for shape in shapes]),
        "best": torch.tensor([shape[0] for shape in shapes]),
    }
    return ModelTask(
        prior,
        toxicities,
        candidates=pd.DataFrame({"dose": DOSES}),
        decisions=range(7),
        utility=lambda dose, theta: dose == theta["best"],
        allowed=one_step,
        harm=lambda theta, dose: harm * COHORT * (dose[..., 0] > theta["best"]),
        repeats=True,
        horizon=12,
    )


class Protocol(Agent):
    """A rule on each dose's patients and toxicities, `(B, 6)` each. It may stop, so its env needs a price, such as 0.

    It is also its own predictor, which forecasts that the dose it selects is the right one.
    """

    gives_forecast = True

    def __init__(self, task):
        if not task.layout.can_stop:
            raise Unsupported("This rule may end a trial early. Make the env with price=0.")
        self.predictor = self

    def act(self, state, deterministic=True):
        """The next dose's row. Row 6 is stop."""
        cohorts = state.history_mask.sum(1, keepdim=True)
        last = pad(state.history_row + 1, (1, 0), value=1).gather(1, cohorts)
        dose = self.next_dose(*counts(state), last).where(cohorts > 0, 1)[:, 0]
        return torch.where(dose > 0, dose - 1, len(DOSES))

    def __call__(self, state, targets):
        """Each decision's payoff."""
        payoffs = one_hot(self.select(*counts(state)), 7).float()
        return Belief(payoffs, torch.zeros_like(payoffs), torch.zeros_like(payoffs))


def counts(state):
    """Each dose's patients and toxicities."""
    given = state.history_row[..., None] + 1 == DOSES.to(state.history_row.device)
    return COHORT * given.sum(1), (given * state.history_y[..., None]).sum(1)


def highest_open(too_toxic):
    """The dose `(B, 1)` below the first that is `too_toxic`."""
    return (too_toxic.cumsum(1) == 0).sum(1, keepdim=True)


def isotonic(rates, weights):
    """The rising rates that fit best: at dose i, the most over j <= i of the least over k >= i of j to k pooled."""
    from_j_on = (DOSES[:, None] <= DOSES).to(rates.device)
    totals, masses = ((part[:, None] * from_j_on).cumsum(2) for part in (weights * rates, weights))
    pooled = (totals / masses).where(from_j_on, torch.inf)  # (B, j, k)
    least = pooled.flip(2).cummin(2).values.flip(2)  # (B, j, i)
    return least.where(from_j_on, -torch.inf).amax(1)


class ThreePlusThree(Protocol):
    """Go up after 0 of 3 or 1 of 6. Two toxicities close a dose, and the highest open one needs 6 patients."""

    def next_dose(self, patients, toxic, last):
        """The dose `(B, 1)` after the `last`, or 0 to stop."""
        cleared = ((toxic == 0) | (patients >= 6)).gather(1, last - 1)
        dose = torch.minimum(last + cleared, highest_open(toxic >= 2))
        return dose * (pad(patients, (1, 0)).gather(1, dose) < 6)

    def select(self, patients, toxic):
        """The highest dose that was tried and is open."""
        return highest_open((toxic >= 2) | (patients == 0))[:, 0]


class BOIN(Protocol):
    """Liu and Yuan's interval design: move by the last dose's rate, and close a dose that is surely too high."""

    def next_dose(self, patients, toxic, last):
        """The dose `(B, 1)` after the `last`, or 0 to stop. The two bounds are those for a target of 0.25."""
        rate = (toxic / patients).gather(1, last - 1)
        dose = (last + (rate <= 0.197).long() - (rate >= 0.298).long()).clamp_min(1)
        return torch.minimum(dose, highest_open(self.too_toxic(patients, toxic)))

    def select(self, patients, toxic):
        """The open dose whose rate is nearest to the target, after an isotonic regression."""
        top = highest_open(self.too_toxic(patients, toxic) | (patients == 0))
        doses = DOSES.to(top.device)
        rates, is_open = (toxic.double() + 0.05) / (patients + 0.1), top >= doses
        precisions = (patients + 1.1) / (rates * (1 - rates))
        fitted = isotonic(rates, precisions * is_open + 1e-9) + 1e-7 * doses  # ties go towards the target
        nearest = (fitted - TARGET).abs().where(is_open, torch.inf).argmin(1)
        return (nearest + 1) * is_open[:, 0]

    def too_toxic(self, patients, toxic):
        """Which doses are over 95% sure to be above the target."""
        chances = beta.sf(TARGET, 1 + toxic.cpu(), 1 + (patients - toxic).cpu())
        return torch.tensor(chances > 0.95, device=toxic.device) & (patients > 0)


def characteristics(agent, trials, harm=0.01, price=None):
    """How often an agent names the right dose, and at what cost to patients."""
    env = gym.make("Escalation-v0", harm=harm, price=price)
    result = compare(env, [agent], trials, scenarios={"prior": None, **SCENARIOS})
    totals = result.totals(agent)
    right = totals["utility"].copy()
    right["middle"] += result.decisions(agent).loc["middle", 4]  # dose 4 is as near to the target as dose 3
    patients = {"patients": COHORT * totals.at["prior", "experiments"], "too high": totals.at["prior", "harm"] / harm}
    return pd.Series({**right, "mean of four": right[list(SCENARIOS)].mean(), **patients})


register_task("Escalation-v0", escalation)
register_agent("3+3", ThreePlusThree)
register_agent("boin", BOIN)

if __name__ == "__main__":
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    rows = {name: characteristics(name, trials, price=0) for name in ("3+3", "boin")}
    rows |= {f"edug, harm {harm}": characteristics("edug", trials, harm) for harm in (0.005, 0.01, 0.02)}
    print(pd.DataFrame(rows).T.round(3).to_string())
