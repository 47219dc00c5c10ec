"""Exam-v0, Workup-v0 and Search-v0, on their synthetic priors and on real data."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from sklearn.tree import DecisionTreeClassifier

from bed_agents import TNDP, make_agent
from bed_agents.core.agent import Agent
from bed_envs.core.state import State
from bed_envs.data.citeseer import read_citeseer
from bed_envs.data.uci import read_heart, read_thyroid
from bed_envs.predictors.conjugate.neighbours import Graph, index_in
from bed_envs.support.errors import MissingFile
from bed_eval import Comparison
from bed_eval.statistics import estimate
from results.page import final, run, score_card, table

Column = dict[str, np.ndarray]  # each agent's score in each problem
SEEDS, FOLDS = (0, 1, 2), 5
TRAINING = {
    "exam": (400_000, {"aids": True}),
    "thyroid": (2_000_000, {"aids": True}),
    "search": (60_000, {"batch_size": 16}),
}
WORKUP_RULES = ["edug", "no-tests", "all-tests", "fixed-set", "threshold"]
TREE, LEAVES = "tree", (2, 3, 4, 6, 8, 12, 16, 32)
SEARCH_RULES = ["edug", "ens", "ens:floor=0.8"]


class Binned(Agent):
    """`lookahead` on a Workup-v0, many times faster: patients whose results fall in the same bins are planned once."""

    def __init__(self, env: gym.Env) -> None:
        task = copy(env.unwrapped.task)
        task.predictor = replace(task.predictor, exact=True)
        self.tables, self.planner = task.predictor.tables, make_agent("lookahead", task)

    def act(self, state: State, deterministic: bool = True) -> torch.Tensor:
        """The rows `(B,)` that `lookahead` picks, with each result replaced by the typical score of its bin."""
        bins = (state.history_y[..., None] > self.tables.cuts[state.history_row]).sum(2)
        return self.planner.act(state.but(history_y=self.tables.typical[state.history_row, bins] * state.history_mask))


def redraw(data: Path) -> None:
    """Rewrite the shipped models' cards, and then the tables of docs/myopia.md."""
    for env_id, episodes in (("Exam-v0", 4000), ("Workup-v0", 4000), ("Search-v0", 64)):
        score_card(env_id[:-3].lower(), final(run(env_id, env_id, ["tndp"], episodes), "tndp", _metric(env_id)))
    if not (data / "adaptive-test").is_dir():
        raise MissingFile(f"{data} lacks the real problems' data.")
    publish("real-exam", {"Net utility": exam(data)}, "threshold", 4)
    publish("real-workup", thyroid(data) | {"Heart, $1,000": heart(data)}, "edug", 3)
    publish("real-search", {"CiteSeer": citeseer(data), "Antibiotics": antibiotics(data)}, "edug", 1)


def trained(name: str, env: gym.Env, seeds: Sequence[int] = SEEDS) -> dict[str, TNDP]:
    """A TNDP for each seed, and an untrained control."""
    steps, settings = TRAINING[name]
    agents = {f"tndp {seed}": TNDP("TNDPPolicy", env, seed=seed, **settings).learn(steps) for seed in seeds}
    print(f"{name}: {[round(agent.seconds) for agent in agents.values()]} s of training")
    return agents | {"tndp-untrained": TNDP("TNDPPolicy", env, seed=0)}


def exam(data: Path) -> Column:
    """Each agent's net utility on the TCALS item bank.

    A decision is scored by its exact chance of being right, which has the mean of the outcome and less noise.
    """
    env = gym.make("Exam-v0", data=data / "adaptive-test" / "tcals.txt")
    agents = _named(["edug", "threshold", "sprt", "lookahead"]) | trained("exam", env)
    comparison, task = run("exam", env, agents, 5000, batch=5000), env.unwrapped.task
    start, scores = task.sample(5000, torch.Generator()).state, {}
    for name in agents:
        rows, designs, answers, decisions = map(torch.from_numpy, comparison.record(name)[:4])
        state = start.with_results(designs.nan_to_num(), answers.nan_to_num(), rows >= 0)
        right = task.utility.believe(state, task.predictor).mean.gather(1, decisions[:, None])[:, 0]
        scores[name] = (right - task.layout.price * (rows >= 0).sum(1)).numpy()
    return scores


def thyroid(data: Path) -> dict[str, Column]:
    """Each agent's net utility on the 3,428 thyroid test patients, at two costs of an error.

    Each TNDP is trained once, for the range between them.
    """
    options, columns = read_thyroid(data / "workup"), {}
    learners = trained("thyroid", gym.make("Workup-v0", **options, price=(1 / 3000, 1 / 1000)))
    for cost in (1000, 3000):
        env = gym.make("Workup-v0", **options, price=1 / cost)
        agents = _named(WORKUP_RULES) | {"lookahead": Binned(env)} | learners
        played = run(f"thyroid-{cost}", env, agents, batch=env.unwrapped.task.n_cases)
        columns[f"Thyroid, ${cost:,}"] = _final_scores(played) | {TREE: decision_tree(env.unwrapped.task)}
    return columns


def heart(data: Path) -> Column:
    """Each agent's net utility on the heart patients, by cross-validation: each of the 303 is tested once."""
    options, folds = read_heart(data / "workup"), []
    patients = options.pop("data")
    for fold in range(FOLDS):
        tested = patients.index % FOLDS == fold
        env = gym.make("Workup-v0", data=patients[~tested], held_out=patients[tested], **options)
        played = run(f"heart-{fold}", env, _named(WORKUP_RULES) | {"lookahead": Binned(env)})
        folds.append(_final_scores(played) | {TREE: decision_tree(env.unwrapped.task)})
    return {name: np.concatenate([fold[name] for fold in folds]) for name in folds[0]}


def decision_tree(task: Any) -> np.ndarray:
    """Each test case's net utility under a classification tree, which orders only the tests on the case's path.

    It is grown on the training cases. The validation cases choose its leaves, and how dear a test it may use.
    """
    scores, diagnoses = task.splits["train"]
    prices = task.costs_after(torch.zeros(scores.shape[1], dtype=torch.bool))

    def earned(allowed: torch.Tensor, tree: DecisionTreeClassifier, split: str) -> np.ndarray:
        results, truth = task.splits[split]
        asks = torch.from_numpy(tree.tree_.feature)[:, None] == torch.arange(results.shape[1])  # (nodes, tests)
        visits = torch.from_numpy(tree.decision_path(results * allowed).toarray()).float()
        ordered = (visits @ asks.float() > 0) & ~results.isnan()
        paid = task.layout.price * task.tariff.total(ordered)
        return (tree.predict(results * allowed) == truth.numpy()) - paid.numpy()

    trees = [
        (allowed, DecisionTreeClassifier(max_leaf_nodes=leaves, random_state=0).fit(scores * allowed, diagnoses))
        for allowed in prices <= prices.unique()[:, None]
        for leaves in LEAVES
    ]
    return earned(*max(trees, key=lambda each: earned(*each, "validation").mean()), "test")


def citeseer(data: Path) -> Column:
    """Each agent's hits on CiteSeer, where venue 3 is a hit. TNDP is trained on the synthetic pool alone."""
    papers, learners = read_citeseer(data / "search"), trained("search", gym.make("Search-v0"), [0])
    options = {"data": papers.assign(venue=papers["venue"] == 3), "outcome": "venue", "scale": False}
    print(run("citeseer-200", gym.make("Search-v0", horizon=100, **options), ["edug", "ens"], 200, batch=10))
    return search("citeseer", {"tndp 0": learners["tndp 0"]}, **options)


def antibiotics(data: Path) -> Column:
    """Each agent's hits among the antibiotics. Also prints how the rate of hits depends on close neighbours."""
    options = {"data": data / "search" / "s_aureus.csv.gz", "outcome": "ACTIVITY"}
    task = gym.make("Search-v0", **options).unwrapped.task
    hits, is_close = task.sample(1, torch.Generator()).truth.outcomes[0], _in_a_close_family(task.predictor.graph)
    rates = f"{hits[is_close].mean():.2%} are hits, against {hits[~is_close].mean():.2%} of the others"
    print(f"{is_close.float().mean():.0%} of the molecules are in close families; {rates}")
    return search("antibiotics", {}, **options)


def search(name: str, learners: Mapping[str, TNDP], **options: Any) -> Column:
    """Each agent's hits in 100 queries from each of 50 seed hits. Also prints how many the model expected."""
    scores = {}
    for prior, suffix, agents in (
        (0.05, "", {**_named(SEARCH_RULES), **learners}),
        (None, ", fitted", ["edug", "ens"]),
    ):
        env = gym.make("Search-v0", horizon=100, prior=prior, **options)
        comparison, model = run(f"{name}-{prior}", env, agents, 50), env.unwrapped.task.predictor
        starts = env.unwrapped.task.cases(0, 50, torch.Generator()).state.history_row
        for agent, found in _final_scores(comparison).items():
            scores[agent + suffix], record = found, comparison.record(agent)
            rows = torch.cat([starts, torch.from_numpy(record.rows)], 1)
            expected = [
                np.mean([*map(_expected_hits, [replace(model, prior=each)] * 50, rows, record.outcomes)])
                for each in (0.05, None)
            ]
            print(
                f"{name}, {agent}{suffix}: found {found.mean():.1f}; the chances, fixed and fitted, summed to "
                f"{np.round(expected, 1)}; {_in_a_close_family(model.graph)[rows].float().mean():.0%} of the queries "
                f"in close families; {1e3 * comparison.agents[agent].design_seconds:.1f} ms a design"
            )
    return scores


def publish(name: str, columns: Mapping[str, Column], against: str, digits: int) -> None:
    """Write a table of each agent's mean, with the 95% interval of its paired difference from one agent."""

    def cell(column: Column, agent: str) -> str:
        seeds = [values for each, values in column.items() if each.startswith("tndp ")]
        if agent == "tndp, each seed":
            return ", ".join(f"{values.mean():.{digits}f}" for values in seeds if len(seeds) > 1)
        if (values := np.mean(seeds, 0) if agent == "tndp" and seeds else column.get(agent)) is None:
            return ""
        gap = estimate(values - column[against])
        interval = "" if agent == against else f" [{gap.low:+.{digits}f}, {gap.high:+.{digits}f}]"
        return f"{values.mean():.{digits}f}{interval}"

    def label(agent: str) -> str:
        name, comma, remark = agent.partition(",")
        return f"`{name}`{comma}{remark}"

    rules = [agent for agent in next(iter(columns.values())) if not agent.startswith("tndp")]
    rows = [
        [label(agent), *(cell(each, agent) for each in columns.values())]
        for agent in [*rules, "tndp", "tndp, each seed", "tndp-untrained"]
    ]
    table(name, ["Agent", *columns], [row for row in rows if any(row[1:])])


def _expected_hits(model: Any, rows: torch.Tensor, results: np.ndarray) -> float:
    """The sum of the chances that `model` gave the queries `rows (1 + T,)` before their `results (T,)`."""
    graph, count = model.graph, len(rows)
    places, own = index_in(rows[None], graph.nearest[rows][None], len(graph.first))[0], torch.arange(count)[:, None]
    among = Graph.of(places.where(places < count, own), graph.similarity[rows] * (places < count))
    known, slots = torch.ones(count - 1, count).tril().bool(), own.T.expand(count - 1, -1)
    y, pool = torch.from_numpy(np.append(1, results)).float().expand_as(known), torch.zeros(count - 1, count, 1)
    state = State.start(pool, 1).with_results(pool, y, known, slots)
    return float(replace(model, graph=among).tally(state).chances.diagonal(1).sum())


def _in_a_close_family(graph: Graph) -> torch.Tensor:
    return graph.similarity.mean(1) > 0.6


def _metric(env_id: str) -> str:
    return "utility" if env_id == "Search-v0" else "net_utility"


def _named(agents: Sequence[str]) -> dict[str, Any]:
    return {name: name for name in agents}


def _final_scores(comparison: Comparison) -> Column:
    return {name: comparison.values(name)[:, -1] for name in comparison.agents}
