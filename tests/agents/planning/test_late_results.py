"""Planning with pending designs, batches and covariates, against dynamic programmes and closed forms."""

from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import torch

from bed_agents import TNDP, Live, Unsupported, make_agent
from bed_agents.planning.counts import CountSearch
from bed_envs import Course, Simulator, make_task
from bed_envs.support.seeding import stream
from results.two_arms import START, Position, TwoArms, course_at
from tests.marker import expected_utility, marker_task
from tests.pretend_gpu import pretend_gpu


@pytest.mark.parametrize(
    "trial", [TwoArms(12, delay=3), TwoArms(20, 0.0005, batch=5), TwoArms(15, 0.001, delay=2, batch=3)], ids=repr
)
def test_lookahead_plays_optimally_and_edug_myopically(trial):
    best, myopic = trial.optimum(), trial.value(trial.myopic)
    assert best > myopic + 1e-5
    assert trial.value(trial.policy_of("lookahead")) == pytest.approx(best, abs=1e-9)
    assert trial.value(trial.policy_of("edug")) == pytest.approx(myopic, abs=1e-9)


def test_rollouts_alone_go_most_of_the_way_and_know_what_going_on_is_worth(monkeypatch):
    monkeypatch.setattr(CountSearch, "of", lambda *_: None)
    trial = TwoArms(10, delay=3)
    best, myopic = trial.optimum(), trial.value(trial.myopic)
    assert trial.value(trial.policy_of("lookahead")) > myopic + 0.9 * (best - myopic)
    for delay, batch in (3, 1), (0, 5):
        trial, task = TwoArms(16, delay=delay, batch=batch), make_task("Trial-v0", horizon=16, delay=delay)
        position = Position(START.counts, (0, 1, 0, 1)[: delay + batch - 1])
        agent = make_agent("lookahead", task).in_batches_of(batch)
        found, exact = agent.appraise(course_at(task, [position]).state), trial.worth_of_one_more(position)
        assert exact - 0.002 - 3 * found.error < found.worth < exact + 3 * found.error


@pytest.mark.parametrize("pending", [(0,), (0, 0, 1), (1, 0) * 6])
def test_a_design_is_worth_what_it_adds_to_the_pending_ones(pending):
    trial, position = TwoArms(price=0.0), Position((1, 2, 0, 1), pending)
    task = make_task("Trial-v0", price=0.0)
    exact = [
        trial.stop_value(Position(position.counts, (*pending, arm))) - trial.stop_value(position) for arm in (0, 1)
    ]
    found = make_agent("edug", task).score(course_at(task, [position]).state)[0]
    assert found.tolist() == pytest.approx(exact, abs=1e-9 if len(pending) < 9 else 0.6 * max(exact))


def test_a_batch_for_known_subjects_is_the_best_by_the_closed_form():
    markers = [0.55, 0.6, 0.9, 0.65]
    values = {doses: expected_utility(list(zip(doses, markers, strict=True))) for doses in product([0, 1], repeat=4)}
    chosen = tuple(Live(marker_task(n_particles=2000), "edug").ask(4, covariates=markers))
    assert values[0, 0, 0, 0] < 1.3 * max(values.values())  # though alone, each of them would get dose 0
    assert values[chosen] == pytest.approx(max(values.values()), rel=0.02)


def test_a_plan_on_particles_is_worth_what_the_closed_form_gives():
    task = make_task("Marker-v0", marker_task, covariates=[0.0, 1.0], horizon=3, delay=1, price=0.01)
    course = Course(task, task.sample(1, stream(0, "test")).state).with_subject(torch.ones(1, 1))
    state = course.with_pending(torch.tensor([0])).with_subject(torch.zeros(1, 1)).state
    stop, runs = expected_utility([(0, 1)]), [(0, 1), (1, 0)]
    one_step = make_agent("edug", task).appraise(state)
    assert one_step.design == 1 and one_step.worth == pytest.approx(expected_utility(runs) - stop - 0.01, rel=0.1)
    two_steps = np.mean([expected_utility([*runs, last]) for last in runs]) - stop - 0.02
    assert make_agent("lookahead", task).worth(state) == pytest.approx(two_steps, rel=0.1)


def test_an_agent_that_knows_only_results_does_not_repeat_a_pending_point():
    env = gym.make("BayesOpt-v0", delay=2, horizon=3)
    agent, seen = make_agent("ei", env), env.reset(seed=0)[0]
    for _ in range(2):
        seen = env.step(agent.predict(seen)[0])[0]
    assert np.linalg.norm(seen["pending_x"][0] - seen["pending_x"][1]) > 0.02


def test_agents_that_cannot_allow_for_it_say_so():
    with pytest.raises(Unsupported, match="no delay"):
        make_agent("bellman", gym.make("Trial-v0", delay=1))
    with pytest.raises(Unsupported, match="no covariates"):
        make_agent("static", marker_task(n_particles=16))


def test_planning_and_training_keep_to_one_device(marker_id):
    functions = dict(cost=lambda d: 1 + d[..., 1], allowed=lambda _, d: d[..., 1] > 0.1, n_particles=32)
    envs = gym.make("Trial-v0", delay=1, horizon=4), gym.make(marker_id, box=True, delay=1, horizon=3, **functions)
    with pretend_gpu():
        for env in envs:
            task = env.unwrapped.task
            simulator = Simulator(task, task.sample(2, stream(0, "test", device="cuda")))
            for name in ("random", "lookahead", "edug"):
                assert simulator.step(make_agent(name, env).act(simulator.state)).is_cuda
            learner = TNDP("TNDPPolicy", env, batch_size=2, seed=0, device="cuda").learn(2)
            assert all(weights.is_cuda and weights.isfinite().all() for weights in learner.policy.parameters())
