"""A user's own predictor gets the agents that look ahead. The exact panel agents give the right answers."""

import gymnasium as gym
import torch

from bed_agents import make_agent
from bed_envs import Results, Simulator, make_task
from bed_envs.support.seeding import stream
from bed_eval import compare


class YesOrNo:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, state, targets):
        return self.inner(state, targets)

    def imagine(self, state, designs):
        p = self(state, designs).mean
        return Results(torch.tensor([0.0, 1.0]).expand(*p.shape, 2), torch.stack([1 - p, p], 2))


def midway(task, size=3):
    simulator = Simulator(task, task.sample(size, stream(0, "test")))
    simulator.step(torch.arange(size))
    return simulator.state


def test_imagined_results_give_the_exact_gains_and_batch():
    task, own = make_task("Diagnosis-v0"), make_task("Diagnosis-v0")
    own.predictor, state = YesOrNo(task.predictor), midway(task)
    gains, exact = (make_agent("edug", each).score(state) * state.action_mask for each in (own, task))
    torch.testing.assert_close(gains, exact, atol=1e-9, rtol=0)
    for name in ("binoculars", "lookahead"):
        worth, exact = (make_agent(name, each).worth(state) for each in (own, task))
        torch.testing.assert_close(worth, exact, atol=1e-9, rtol=0)


def test_a_plain_callable_is_imagined_from_its_gaussian_belief():
    task, own = (make_task("TargetedRegression-v0", n_candidates=12, horizon=3) for _ in range(2))
    task.predictor = gp = type(task.predictor)(kernel="rbf", noise=0.1, draws=1, keep=1)
    own.predictor, state = lambda state, targets: gp(state, targets), midway(task)
    variance = make_agent("gp-us", task).score(state)
    torch.testing.assert_close(make_agent("eig", own).score(state), 0.5 * (variance / 0.01).log(), atol=1e-5, rtol=0)
    gains, exact = (make_agent("edug", each).score(state) for each in (own, task))
    best = exact.argmax(1, keepdim=True)
    torch.testing.assert_close(gains.gather(1, best), exact.gather(1, best), atol=1e-4, rtol=0)
    assert not compare(own, ["edug", "eig", "binoculars:samples=4", "lookahead:worlds=4"], 2).failures


def test_the_predictor_of_an_env_is_used():
    predictor = YesOrNo(make_task("Diagnosis-v0").predictor)
    assert make_agent("edug", gym.make("Diagnosis-v0", predictor=predictor)).predictor is predictor
