"""The transition's terms: price ranges, rules, harm, shared fees, vector results and a fixed truth."""

from copy import copy, deepcopy
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from scipy import stats
from torch.distributions import Beta, Categorical

import bed_envs
from bed_envs import BedError, Course, Simulator, make_task
from bed_envs.adapters.env import BEDEnv
from bed_envs.core.simulator import advance
from bed_envs.support.seeding import stream
from bed_envs.tasks.diagnosis import Diagnosis
from bed_envs.tasks.trial import Trial


class Ladder(Trial):
    """Arms open one after another, and a patient loses a tenth of the arm's rate."""

    def __init__(self, price=None, closes_after=99):
        super().__init__(n_arms=3, price=price, horizon=4)
        self.layout, self.closes_after = replace(self.layout, restricted=True, has_harm=True), closes_after

    def allowed(self, state, designs):
        highest = torch.nn.functional.pad(state.history_row, (0, 1), value=-1).amax(1, keepdim=True)
        return (designs.argmax(2) <= highest + 1) & (state.history_mask.sum(1, keepdim=True) < self.closes_after)

    def expected_harm(self, state, belief, designs):
        return 0.1 * (designs * belief.mean[:, None]).sum(2)

    def harm(self, truth, designs):
        return 0.1 * (designs * truth.values[:, None]).sum(2)


class OneFee(Diagnosis):
    """The first test costs 5, and every later one 1; the last test always costs 9."""

    def __init__(self):
        super().__init__()
        self.layout = replace(self.layout, has_costs=True, shares_costs=True)

    def costs_after(self, done):
        costs = torch.where(done.any(-1, keepdim=True), 1.0, 5.0).expand_as(done).clone()
        return costs.index_fill(-1, torch.tensor(11), 9.0)


def make(factory, **options):
    return BEDEnv("Own-v0", factory=factory, **options)


def test_a_rule_masks_rows_by_the_history_and_a_masked_row_wastes_its_step():
    env = make(Ladder)
    assert env.reset(seed=0)[0]["action_mask"].tolist() == [1, 0, 0]
    obs, reward, _, _, info = env.step(2)
    assert (reward, info["repeated"], info["harm"], obs["steps_left"][0]) == (0, True, 0, 3)
    assert env.step(0)[0]["action_mask"].tolist() == [1, 1, 0]
    assert env.step(1)[0]["action_mask"].tolist() == [1, 1, 1]


def test_the_reward_is_charged_the_expected_harm_and_the_score_the_true_one():
    env = make(Ladder)
    env.reset(seed=0, options={"parameters": [1.0, 0.0, 0.0]})
    _, reward, _, _, info = env.step(0)
    assert reward == pytest.approx(2 / 3 - 1 / 2 - 0.1 / 2)
    assert (info["harm"], info["net_utility"]) == pytest.approx((0.1, 0.9))


def test_a_rule_that_allows_nothing_ends_the_episode_and_is_an_error_only_at_its_start():
    with pytest.raises(BedError, match="no design for row 0"):
        make(Ladder, price=0.0, closes_after=0).reset(seed=0)
    env = make(Ladder, closes_after=1)
    env.reset(seed=0)
    obs, _, ended, *_ = env.step(0)
    assert ended and obs["steps_left"] == 0
    assert len(env.history()[1]) == 1
    env = make(Ladder, price=0.0, closes_after=1)
    env.reset(seed=0)
    assert env.step(0)[2]


def test_a_shared_fee_is_paid_once():
    env = make(OneFee, budget=7)
    assert env.reset(seed=0)[0]["action_mask"].tolist() == [1] * 11 + [0]
    obs, *_ = env.step(0)
    assert obs["costs"].tolist() == [1] * 11 + [9] and obs["action_mask"].tolist() == [0] + [1] * 10 + [0]
    assert [env.step(row)[4]["spent"] for row in (1, 2)] == [6, 7]


def test_a_range_gives_each_problem_a_log_uniform_price_that_the_reward_uses():
    envs, fixed = (gym.make_vec("Trial-v0", 2000, price=price) for price in ((0.001, 0.01), 0.0))
    prices = envs.reset(seed=0)[0]["price"][:, 0]
    fixed.reset(seed=0)
    assert stats.kstest(np.log10(prices), stats.uniform(-3, 1).cdf).pvalue > 0.01
    (_, reward, _, _, info), (_, gain, *_) = (each.step(np.zeros(2000, int)) for each in (envs, fixed))
    np.testing.assert_allclose(reward, gain - prices, atol=1e-7)
    np.testing.assert_allclose(info["net_utility"], info["utility"] - prices, atol=1e-7)
    check_env(deepcopy(gym.make("DecisionAL-v0", price=[0.001, 0.01]).unwrapped), skip_render_check=True)


@pytest.mark.parametrize("price", [(0.01, 0.001), (0, 1), (0.1,), (0.1, "a")])
def test_a_bad_range_is_refused(price):
    with pytest.raises(BedError, match="price"):
        gym.make("Trial-v0", price=price)


@pytest.mark.parametrize("env_id", ["Trial-v0", "Diagnosis-v0", "Screening-v0", "BayesOpt-v0"])
def test_a_course_that_is_told_an_episode_follows_it_and_so_does_advance(env_id):
    task = make_task(env_id)
    problem = task.sample(3, stream(0, "test"))
    simulator, course = Simulator(task, problem), Course(task, problem.state)
    first = copy(course)
    for step in range(2):
        action = (
            torch.full((3, task.layout.design_dim), 0.3 * step) if task.layout.continuous else torch.full((3,), step)
        )
        tried, cost = advance(task, simulator.state, simulator.truth, action)
        reward = simulator.step(action)
        torch.testing.assert_close(course.record(action, simulator.state.history_y[:, -1]), reward)
        torch.testing.assert_close(cost.double(), simulator.cost)
        for state in (course.state, tried):
            torch.testing.assert_close(vars(state), vars(simulator.state))
    assert first.state.history_y.shape == problem.state.history_y.shape


def test_a_course_counts_what_was_run_against_the_rule():
    task = Ladder()
    course = Course(task, task.sample(1, stream(0, "test")).state)
    course.record(torch.tensor([2]), torch.ones(1))
    assert course.decision.tolist() == [2] and course.state.action_mask.all()


def test_the_truth_can_be_fixed_or_drawn_from_another_prior():
    envs = gym.make_vec("Trial-v0", 4000)
    for parameters, mean in (([0.2, 0.9], 0.2), (Beta(3.0, 1.0), 0.75)):
        envs.reset(seed=0, options={"parameters": parameters})
        assert envs.step(np.zeros(4000, int))[0]["history_y"][:, 0].mean() == pytest.approx(mean, abs=0.025)
    env = gym.make("Diagnosis-v0")
    for parameters in (24, Categorical(torch.eye(64)[24])):  # both markers are positive
        env.reset(seed=0, options={"parameters": parameters})
        assert env.unwrapped.episodes.simulator.truth.values.tolist() == [[0, 0, 0, 1]]
    sb3 = bed_envs.make_vec_env("Trial-v0", 5, seed=0)
    sb3.set_options({"parameters": [1.0, 0.0]})
    sb3.reset()
    assert sb3.step(np.zeros(5, int))[0]["history_y"][:, 0].all()


@pytest.mark.parametrize(
    ("env_id", "options", "cause"),
    [
        ("Trial-v0", {"paramters": 1}, "paramters"),
        ("Trial-v0", {"parameters": [0.1]}, "2 success rates"),
        ("Trial-v0", {"parameters": "ab"}, "2 success rates"),
        ("Diagnosis-v0", {"parameters": 64}, "hidden state"),
        ("TopK-v0", {"parameters": 1}, "no parameters"),
    ],
)
def test_a_bad_reset_option_is_refused(env_id, options, cause):
    with pytest.raises(BedError, match=cause):
        gym.make(env_id).reset(options=options)


def test_the_action_of_an_ended_episode_may_be_anything():
    envs = gym.make_vec("Trial-v0", 2)
    envs.reset(seed=0)
    envs.step(np.array([2, 0]))
    assert envs.step(np.array([-1, 0]))[1][0] == 0
    with pytest.raises(BedError, match="action"):
        envs.step(np.array([-1, 0]))
