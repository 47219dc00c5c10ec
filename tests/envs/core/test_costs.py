"""Costs, budgets, stopping and repeats, through the env and both vector adapters."""

import copy
import warnings
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as sb3_check_env

import bed_envs
from bed_envs import BedError, Problem, Simulator, make_task
from bed_envs.adapters.env import BEDEnv
from bed_envs.support.seeding import stream
from bed_envs.tasks.top_k import TopK

COSTS = [0.1, 0.5, 2.0, 0.1, 0.3, 0.7]


class Priced(TopK):
    def __init__(self, costs=COSTS):
        super().__init__(k=1, n_candidates=6, n_initial=0, horizon=6)
        self.layout, self.costs = replace(self.layout, has_costs=True), torch.tensor(costs)
        self.cheapest = 0.1

    def sample_training(self, size, rng, pool):
        state, truth = super().sample_training(size, rng, pool)
        return Problem(replace(state, costs=self.costs.expand(size, -1)), truth)


def priced(**options):
    return BEDEnv("Priced-v0", factory=Priced, **options)


def test_every_task_takes_a_price_and_can_stop(env_id, options):
    env = gym.make(env_id, **options(env_id), price=0.01)
    obs, first = env.reset(seed=0)
    box = isinstance(env.action_space, gym.spaces.Box)
    design = np.float32([0.1] * (env.action_space.shape[0] - 1) + [-1]) if box else obs["action_mask"].argmax()
    cost = 1 if box else obs["costs"][design]
    obs, reward, done, _, info = env.step(design)
    gain = info["expected_utility"] - first["expected_utility"]
    assert not done and info["cost"] == info["spent"] == cost and reward == pytest.approx(gain - 0.01 * cost, abs=1e-5)
    assert info["net_utility"] == pytest.approx(info["utility"] - 0.01 * cost) and obs in env.observation_space
    assert box or (obs["action_mask"][-1] and env.action_space.n == len(obs["costs"]) + 1)
    _, reward, done, truncated, last = env.step(np.abs(design) if box else env.action_space.n - 1)
    assert (reward, done, truncated, last["cost"], last["spent"], last["repeated"]) == (0, True, False, 0, cost, False)
    assert np.array_equal(last["decision"], info["decision"])
    with pytest.raises(gym.error.ResetNeeded):
        env.step(design)


@pytest.mark.parametrize("name", ["DecisionAL-v0", "BayesOpt-v0"])
def test_both_checkers_pass_with_a_price(name):
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", ".*unconventional shape")
        env = gym.make(name, horizon=3, price=0.01, budget=2).unwrapped
        check_env(env)
        sb3_check_env(env)


def test_a_price_changes_neither_the_problem_nor_the_gain():
    free, paid = gym.make("DecisionAL-v0"), gym.make("DecisionAL-v0", price=0.005)
    for env in (free, paid):
        env.reset(seed=3)
    for row in (5, 17, 40):
        assert paid.step(row)[1] == pytest.approx(free.step(row)[1] - 0.005, abs=1e-6)


def test_the_budget_masks_what_is_too_dear_and_ends_the_episode():
    env = priced(budget=1.0)
    obs, _ = env.reset(seed=0)
    assert obs["action_mask"].tolist() == [1, 1, 0, 1, 1, 1] and obs["costs"].tolist() == pytest.approx(COSTS)
    obs, reward, done, _, info = env.step(2)
    assert (reward, done, info["repeated"], info["spent"], obs["steps_left"]) == (0, False, True, 0, 5)
    obs = env.step(1)[0]
    assert obs["action_mask"].tolist() == [1, 0, 0, 1, 1, 0] and obs["budget_left"] == pytest.approx(0.5)
    steps = [env.step(row) for row in (4, 0, 3)]  # the last 0.1 fits exactly, in spite of rounding
    assert [step[2] for step in steps] == [False, False, True] and steps[-1][4]["spent"] == pytest.approx(1)


def test_a_row_that_is_too_dear_to_measure_can_still_be_named():
    poor, rich = (make_task("Priced-v0", Priced, budget=budget) for budget in (0.2, 99))
    ends = [Simulator(task, task.sample(64, stream(0, "test"))) for task in (poor, rich)]
    for simulator in ends:
        simulator.step(torch.zeros(64, dtype=torch.long))
    assert torch.equal(ends[0].decision, ends[1].decision) and (ends[0].decision == 2).any()
    assert torch.equal(ends[0].scores()["regret"], ends[1].scores()["regret"])


def test_the_nth_repeat_is_the_same_whatever_came_between():
    env, seen = gym.make("Trial-v0"), []
    for plan in ([0] * 12 + [1] * 12, [1, 0] * 12):
        env.reset(seed=7)
        obs = [env.step(arm)[0] for arm in plan][-1]
        seen.append([obs["history_y"][obs["history_row"] == arm].tolist() for arm in (0, 1)])
    assert seen[0] == seen[1] and 0 < np.sum(seen[0]) < 24


def test_an_ended_episode_stands_still():
    task = make_task("DecisionAL-v0", price=0.01, n_candidates=20)
    simulator = Simulator(task, task.sample(2, stream(0, "test")))
    simulator.step(torch.tensor([3, 3]))
    simulator.step(torch.tensor([20, 4]))
    before = copy.deepcopy(simulator)
    assert simulator.step(torch.tensor([5, 5]))[0] == 0 and simulator.ended.tolist() == [True, False]
    assert all(torch.equal(value[0], before.scores()[name][0]) for name, value in simulator.scores().items())
    assert torch.equal(simulator.state.action_mask[0], before.state.action_mask[0]) and not simulator.repeated.any()


def test_stopping_in_a_box_never_calls_the_function():
    calls = []
    env = gym.make("BayesOpt-v0", function=lambda x: calls.append(x) or 0.0, bounds=[(0, 1)], price=0.1)
    env.reset(seed=0)
    assert env.step(np.float32([0.3, 0.5]))[2] and len(calls) == 2  # the initial points


@pytest.mark.parametrize(
    ("name", "options"), [("Trial-v0", {"horizon": 6}), ("TopK-v0", {"price": 0.01, "n_candidates": 9, "horizon": 5})]
)
@pytest.mark.parametrize("library", ["gymnasium", "sb3"])
def test_vector_envs_reset_each_episode_alone(name, options, library):
    """Over many staggered episodes, each one's rewards sum to its own change in expected utility less its price."""
    size, rng, ends = 5, np.random.default_rng(0), 0
    envs = (
        gym.make_vec(name, size, **options)
        if library == "gymnasium"
        else bed_envs.make_vec_env(name, size, seed=0, **options).venv
    )
    layout, returns, waiting = envs.task.layout, np.zeros(size), np.zeros(size, bool)

    def column(infos, key):
        return infos[key] if library == "gymnasium" else np.array([each[key] for each in infos])

    infos = envs.reset(seed=0)[1] if library == "gymnasium" else (envs.reset(), envs.reset_infos)[1]
    start = column(infos, "expected_utility").copy()
    for _ in range(40):
        obs, reward, done, *_, infos = envs.step(rng.integers(layout.n_candidates + 1, size=size))
        returns += reward
        net = column(infos, "expected_utility") - layout.price * column(infos, "spent")
        assert returns[done] == pytest.approx((net - start)[done], abs=1e-5)
        fresh = waiting if library == "gymnasium" else done
        assert (obs["steps_left"][fresh] == layout.horizon).all() and not (done & waiting).any()
        assert (obs["history_mask"][fresh].sum(1) == layout.n_initial).all()
        if library == "sb3":
            assert [("terminal_observation" in each) for each in infos] == done.tolist()
        start[fresh] = column(infos if library == "gymnasium" else envs.reset_infos, "expected_utility")[fresh]
        returns[done], waiting, ends = 0, done & (library == "gymnasium"), ends + (0 < done.sum() < size)
    assert ends > 10


class Fixed(TopK):
    can_stop = False


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: priced(costs=[1, 1, -2, 1, 1, 1.0]).reset(), "Design 2 costs -2"),
        (lambda: priced(costs=[1, np.nan, 1, 1, 1, 1]).reset(), "Design 1 costs nan"),
        (lambda: priced(costs=[5.0] * 6, budget=1).reset(), "below the cheapest"),
        (lambda: gym.make("TopK-v0", budget=0.5), "below the cheapest design, which costs 1"),
        (lambda: gym.make("Screening-v0", budget=0.01), "below the cheapest"),
        (lambda: gym.make("Screening-v0", cheap_cost=-1), "cheap_cost"),
        (lambda: gym.make("Trial-v0", price=-1), "price must be from 0"),
        (lambda: gym.make("TopK-v0", price="high"), "price must be a finite number"),
        (lambda: make_task("Fixed-v0", Fixed, price=0.1), "can't stop early"),
    ],
)
def test_bad_terms_are_named(build, message):
    with pytest.raises(BedError, match=message):
        build()
