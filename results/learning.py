"""What the default recipes reach. It trains every run of the table, which takes about 40 CPU minutes."""

import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import torch
from torch.distributions import Bernoulli, Beta, Normal

from bed_agents import TNDP
from bed_envs import ModelTask, make_task, register_task
from bed_envs.tasks.dosing import Dosing, assay
from bed_eval import compare, exact_value
from bed_eval.statistics import estimate
from results.cards import NO_AIDS, aids
from results.myopia import FOUR_ARMS, FUNNEL
from results.page import table
from results.stored import Scores, stored, to_its_error

PRICES = (0.001, 0.002, 0.003, 0.005, 0.01)


def own_trial() -> ModelTask:
    """Trial-v0 as a user would write it."""
    return ModelTask(
        Beta(torch.ones(2), torch.ones(2)),
        lambda rates, arm: Bernoulli((rates * arm).sum(-1)),
        candidates=torch.eye(2),
        repeats=True,
        utility=lambda arm, rates: (arm * rates).sum(-1),
        decisions=torch.eye(2),
        horizon=30,
    )


def hidden_dosing() -> ModelTask:
    """Dosing-v0 with its likelihood hidden."""

    def run(logs: torch.Tensor, hours: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
        sample = assay(logs, hours)
        return sample.loc + sample.scale * torch.randn(sample.loc.shape, generator=rng)

    prior = Normal(torch.tensor([1, 0.1, 20]).log(), 0.05**0.5)
    return ModelTask(prior, simulate=run, bounds=[(0, 24)], estimate=Dosing().log_dose, horizon=10)


register_task("OwnTrial-v0", own_trial)
register_task("HiddenDosing-v0", hidden_dosing)


class Run(NamedTuple):
    """A row of the table. With no `episodes`, its score is exact. `rival` is a simple rule for the task."""

    label: str
    env_id: str
    steps: int
    options: dict[str, Any] = {}  # noqa: RUF012
    episodes: int = 0
    metric: str = "utility"
    seeds: int = 3
    rival: str | None = None
    settings: dict[str, Any] = {}  # noqa: RUF012


WITH_AIDS = {"aids": True}
PRICE_RANGE = {"price": (PRICES[0], PRICES[-1])}
RUNS = {
    "trial": Run("Trial-v0", "Trial-v0", 800_000, rival="kg-star"),
    "trial-aided": Run("the same with `aids=True`", "Trial-v0", 800_000, seeds=1, settings=WITH_AIDS),
    "own-trial": Run("the same as a `ModelTask`", "OwnTrial-v0", 800_000, {"price": 0.002}),
    "prices": Run("prices 0.001 to 0.01: the largest shortfall", "Trial-v0", 1_000_000, PRICE_RANGE, rival="kg-star"),
    "four-arms": Run("four arms", "Trial-v0", 3_000_000, FOUR_ARMS, 16_000, "net_utility", rival="kg-star"),
    "diagnosis": Run("Diagnosis-v0", "Diagnosis-v0", 100_000, rival="edug"),
    "diagnosis-unaided": Run("the same with `aids=False`", "Diagnosis-v0", 1_000_000, settings=NO_AIDS),
    "panels": Run("Panels-v0", "Panels-v0", 200_000, {}, 10_000, seeds=1, rival="edug"),
    "panels-unaided": Run("the same with `aids=False`", "Panels-v0", 2_000_000, {}, 10_000, settings=NO_AIDS),
    "screening": Run("Screening-v0, regret", "Screening-v0", 200_000, {}, 1000, "regret", seeds=1, rival=FUNNEL),
    "gp-features": Run(
        "DecisionAL-v0 with `gp_features=true`",
        "DecisionAL-v0",
        20_000,
        episodes=1000,
        rival="gp-deig",
        settings={"gp_features": True},
    ),
    "dosing": Run("Dosing-v0", "Dosing-v0", 400_000, {}, 2000, rival="static"),
    "hidden-dosing": Run("the same with `simulate=`", "HiddenDosing-v0", 400_000, {}, 2000, seeds=1),
    "epidemic": Run("Epidemic-v0", "examples.epidemic:Epidemic-v0", 300_000, {}, 2000, seeds=1),
    "ces": Run("CES-v0", "CES-v0", 500_000, {}, 2000, seeds=1, rival="static"),
}


def score(run: Run, agent: TNDP | str) -> str:
    """An agent's score on held-out problems, as text. A TNDP's own head decides; a rule is given by its name."""
    if run.episodes:
        comparison = compare(gym.make(run.env_id, **run.options), {"tndp": agent}, run.episodes, batch=250)
        return to_its_error(estimate(comparison.values("tndp", run.metric)[:, -1]))
    if run.env_id == "OwnTrial-v0" and isinstance(agent, TNDP):  # its states and decisions are those of Trial-v0
        agent.policy.predictor = agent.predictor
        return f"{exact_value(make_task('Trial-v0'), agent.policy):.4f}"
    if "price" not in run.options:
        return f"{exact_value(make_task(run.env_id), agent):.4f}"
    trials = [make_task("Trial-v0", price=price) for price in PRICES]
    return f"{max(exact_value(trial, 'bellman') - exact_value(trial, agent) for trial in trials):.4f}"


def new_tndp(run: Run, seed: int) -> TNDP:
    """The network from which a seed of the run starts."""
    return TNDP("TNDPPolicy", gym.make(run.env_id, **run.options), seed=seed, device="cpu", **run.settings)


def run_cells(run: Run) -> Scores:
    """Train and score each seed, and then the first one's untrained start and the rival."""
    started = time.process_time()
    agents = [new_tndp(run, seed).learn(run.steps) for seed in range(run.seeds)]
    seconds = (time.process_time() - started) / run.seeds
    return {
        "CPU s": f"{seconds:.0f}",
        "Each seed": ", ".join(score(run, each) for each in agents),
        "Aids": aids(agents[0].card),
        "Untrained": score(run, new_tndp(run, 0)),
        "Simple rule": f"`{run.rival}` {score(run, run.rival)}" if run.rival else "",
    }


def cells(name: str) -> Scores:
    """The row of one of the `RUNS`, by column."""
    run = RUNS[name]
    return {"Task": run.label, "Steps": f"{run.steps:,}"} | stored(f"learning-{name}", partial(run_cells, run))


def redraw(data: Path) -> None:
    """Rewrite the table of docs/training.md."""
    rows = [cells(name) for name in RUNS]
    table("learning", list(rows[0]), [list(row.values()) for row in rows])
