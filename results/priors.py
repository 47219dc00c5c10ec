"""Priors that are learned from tables: intervals' coverage, time and memory, and perimetry on real eyes."""

import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import psutil
import torch
from torch import Tensor
from torch import distributions as td

from bed_agents import make_agent
from bed_envs import ModelTask, Problem, Simulator, learn_prior
from bed_envs.support.distributions import seeded
from bed_envs.support.errors import MissingFile
from bed_envs.support.seeding import integers, normal, stream
from examples.perimetry import PLACES, perimetry
from results.page import panels, publish, table

DRAWS, EYES, BATCH = 4000, 200, 20
SIZES = [(4000, 50), (40_000, 50), (4000, 500)]  # rows and unknowns
CPU = torch.device("cpu")


class Conjugate(NamedTuple):
    """A model whose design is the number of a row."""

    prior: td.Distribution
    likelihood: Callable[[Tensor, Tensor], td.Distribution]
    designs: int
    results: int
    studies: int


def redraw(data: Path) -> None:
    """Rewrite the tables and the figure of docs/priors.md.

    Memory is measured first, since a child process starts from its parent's peak.
    """
    torch.set_num_threads(1)
    scaling()
    picture()
    coverage()
    eyes(data / "eyes" / "fields.csv.gz")


def picture(steps: tuple[int, ...] = (0, 5, 15, 40)) -> None:
    """Draw a made-up eye's field as `edug` learns it. Of the first held-out eyes, it is the one with most loss."""
    task = perimetry()
    state, truth = task.cases(0, 8, stream(0, "picture"))
    worst = task.parameters(truth)["field"].mean(1).argmin()[None]
    simulator, agent = Simulator(task, Problem(state[worst], truth[worst])), make_agent("edug", task)
    figure, grid = panels(1, len(steps) + 1, 2.3, 1.7)
    true = task.parameters(simulator.truth)["field"][0]
    for step in range(steps[-1] + 1):
        if step in steps:
            axes, estimate = grid[0, steps.index(step)], simulator.decision[0]
            _draw_field(axes, estimate, f"{step} stimuli: error {(estimate - true).square().mean().sqrt():.1f} dB")
            tested = torch.tensor(PLACES)[simulator.state.history_x[0, :, 0].long()]
            axes.scatter(*tested.T, s=9, c="#D55E00", label="tested")
        if step < steps[-1]:
            simulator.step(agent.act(simulator.state))
    figure.colorbar(_draw_field(grid[0, -1], true, "The true field"), ax=grid[0, -1], label="dB")
    publish(figure, "perimetry")


def _draw_field(axes: Any, field: Tensor, title: str) -> Any:
    cells = torch.full((8, 9), torch.nan)
    x, y = torch.tensor(PLACES).T
    cells[(21 - y) // 6, (x + 27) // 6] = field.float()
    axes.set_title(title, fontsize=9)
    axes.set_axis_off()
    return axes.imshow(cells, cmap="cividis", vmin=0, vmax=35, extent=(-30, 24, -24, 24))


def _parameter_at(theta: Tensor, x: Tensor) -> Tensor:
    return theta.take_along_dim(x.long(), -1)[..., 0]


def _regression(dim: int, noise: float) -> Callable[[Tensor, Tensor], td.Normal]:
    matrix = normal(stream(0, "regression"), 2 * dim, dim) / dim**0.5
    return lambda theta, x: td.Normal(matrix.to(theta)[x[:, :, 0, 0].long()] @ theta[:, 0].mT, noise)


def coverage() -> None:
    """Write the table of how often a 90% interval holds the truth, which is drawn from the true prior."""
    related = td.MultivariateNormal(torch.zeros(10), 0.3 * torch.eye(10) + 0.7)
    models = {
        "A Beta chance; 100 results of 1,000 trials": Conjugate(
            td.Beta(torch.tensor([2.0]), 5.0), lambda p, x: td.Binomial(1000, _parameter_at(p, x)), 1, 100, 400
        ),
        "3 Gamma rates; 30 counts near 200": Conjugate(
            td.Gamma(torch.full((3,), 2.0), 1.0), lambda rate, x: td.Poisson(100 * _parameter_at(rate, x)), 3, 30, 200
        ),
        "5 Dirichlet shares; 100 classes seen": Conjugate(
            td.Dirichlet(torch.ones(5)), lambda shares, x: td.Categorical(shares + 0 * x), 1, 100, 140
        ),
        "10 correlated slopes; 40 results, noise 0.05": Conjugate(related, _regression(10, 0.05), 20, 40, 100),
        "50 slopes; 100 results, noise 0.1": Conjugate(
            td.Normal(torch.zeros(50), 1.0), _regression(50, 0.1), 100, 100, 40
        ),
    }
    rows = [
        [name, model.studies, _coverage_cell(model, False), _coverage_cell(model, True)]
        for name, model in models.items()
    ]
    table("prior-coverage", ["Model", "Studies", "Learned prior", "`enumerate_prior=True`"], rows)


def _coverage_cell(model: Conjugate, enumerate_prior: bool) -> str:
    with seeded(0, CPU):
        draws, truths = model.prior.sample((DRAWS,)), model.prior.sample((model.studies,))
    terms = {"candidates": list(range(model.designs)), "repeats": True, "horizon": model.results, "held_out": truths}
    task = ModelTask(draws, model.likelihood, estimate=torch.positive, enumerate_prior=enumerate_prior, **terms)
    shares = []
    for start in range(0, model.studies, BATCH):
        simulator = Simulator(task, task.cases(start, BATCH, rng := stream(0, "coverage", start)))
        for _ in range(model.results):
            simulator.step(integers(rng, model.designs, BATCH))
        is_below = task.model.prior.constrain(simulator.belief.points) < simulator.truth.parameters[:, None]
        ranks = (simulator.belief.weights[..., None] * is_below).sum(1)
        shares.append(((ranks > 0.05) & (ranks < 0.95)).double().mean(1))
    share = torch.cat(shares)
    return f"{100 * share.mean():.1f}% ± {100 * share.std() / len(share) ** 0.5:.1f}"


def scaling() -> None:
    """Write the table of time and memory. Each size runs in a process of its own, with an empty cache."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = list(pool.map(_time_and_memory, SIZES))
    table("prior-scaling", ["Rows", "Unknowns", "Learning, s", "From the cache, s", "A result, ms", "Memory, MB"], rows)


def _time_and_memory(size: tuple[int, int], results: int = 20) -> list[str]:
    """One size's row of the table.

    The draws are skewed columns with five common factors. A result measures one column, to a fifth of its deviation.
    """
    from bed_envs.predictors.learned import prior

    torch.set_num_threads(1)
    (count, dim), rng = size, stream(0, "scaling")
    with tempfile.TemporaryDirectory() as os.environ["BED_ENVS_CACHE"]:
        learn_prior(normal(rng, 100, 2))  # the imports
        held = psutil.Process().memory_info().rss
        draws = (0.1 * normal(rng, count, 5) @ normal(rng, 5, dim) + 0.2 * normal(rng, count, dim)).exp()
        seconds = []
        for _ in range(2):
            prior._recent.clear()
            start = time.process_time()
            learned = learn_prior(draws)
            seconds.append(time.process_time() - start)
    terms = {"candidates": list(range(dim)), "horizon": results, "estimate": torch.positive}
    task = ModelTask(learned, lambda theta, x: td.Normal(_parameter_at(theta, x), 0.06), **terms)
    simulator, start = Simulator(task, task.sample(1, rng)), time.process_time()
    for row in range(results):
        simulator.step(torch.tensor([row]))
    step = (time.process_time() - start) / results
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - held
    return [f"{count:,}", str(dim), *(f"{each:.1f}" for each in seconds), f"{1000 * step:.0f}", f"{memory / 1e6:.0f}"]


def real_eyes(path: Path, **options: Any) -> ModelTask:
    """Perimetry with a prior from real eyes. Every fifth patient is held out."""
    if not path.exists():
        raise MissingFile(f"{path} is not there.")
    frame = pd.read_csv(path)
    fields = frame.filter(regex=r"^s\d+$").dropna(axis=1, how="all").clip(0, 40)
    fields, is_new = torch.tensor(fields.to_numpy(), dtype=torch.float32), pd.factorize(frame.patient)[0] % 5 == 0
    return perimetry(fields[~is_new], fields[is_new], **options)


def eyes(path: Path) -> None:
    """Write the table of perimetry on real eyes, on which the agents are paired."""
    learned, listed = (real_eyes(path, enumerate_prior=each) for each in (False, True))
    agents = {
        "`edug`, learned prior": (learned, "edug"),
        "`edug`, `enumerate_prior=True`": (listed, "edug"),
        "`random`, learned prior": (learned, "random"),
    }
    rows = []
    for name, (task, agent) in agents.items():
        before, real, stated, seconds = _eye_errors(task, agent)
        error = real.std() / len(real) ** 0.5 / (2 * real.mean().sqrt())
        rows.append(
            [name, f"{real.mean().sqrt():.2f} ± {error:.2f}", f"{stated.mean().sqrt():.2f}", f"{1000 * seconds:.0f}"]
        )
    rows.append(["No stimulus", f"{before.mean().sqrt():.2f}", "", ""])
    table("real-eyes", ["Agent", "Real error, dB", "Stated error, dB", "ms a design"], rows)


def _eye_errors(task: ModelTask, name: str) -> tuple[Tensor, Tensor, Tensor, float]:
    """Each eye's squared error at first and at last, the one that is stated, and the CPU time of one step."""
    agent, found, start = make_agent(name, task), [], time.process_time()
    for eye in range(EYES):
        simulator = Simulator(task, task.cases(eye, 1, stream(0, "eyes", eye)))
        before = (simulator.decision - simulator.truth.parameters).square().mean()
        for _ in range(task.layout.horizon):
            simulator.step(agent.act(simulator.state))
        real = (simulator.decision - simulator.truth.parameters).square().mean()
        found.append([float(before), float(real), -float(task.utility.choose(simulator.belief)[1])])
    before, real, stated = torch.tensor(found).T
    return before, real, stated, (time.process_time() - start) / (EYES * task.layout.horizon)
