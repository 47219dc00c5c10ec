"""Every task, the planners and TNDP's training on a GPU, real or pretend, with float64 as torch's default type."""

import runpy
from contextlib import contextmanager, nullcontext, suppress
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.distributions import Normal

from bed_agents import TNDP, Agent, Live, Unsupported, make_agent
from bed_agents.core import registry
from bed_envs import Censored, ModelTask, Simulator
from bed_envs.support.seeding import stream
from bed_eval import compare, value_of_information
from bed_train.ranks import joined
from tests.pretend_gpu import WrongDevice, pretend_gpu

PLANNERS = "random", "edug", "binoculars", "lookahead"
EXAMPLES = {
    "own_model": ("Heating-v0", {"horizon": 2, "price": 0.1}, PLANNERS),
    "own_task": ("DoseFinding-v0", {}, ["edug"]),
    "escalation": ("Escalation-v0", {"price": 0}, ["edug", "3+3", "boin"]),
    "epidemic": ("Epidemic-v0", {"horizon": 2}, []),
}


@contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def awkward_machine():
    """A fault of either kind shows, and one run costs half as much as two."""
    is_real = torch.cuda.is_available()
    with float64_by_default(), nullcontext() if is_real else pretend_gpu(), joined("cuda"):
        torch.use_deterministic_algorithms(True, warn_only=is_real)
        yield


def plan_and_train(env_id, options, agents=PLANNERS):
    envs = gym.make_vec(env_id, 2, device="cuda", tensors=True, **options)
    envs.action_space.seed(0)
    for name in agents:
        try:
            agent = make_agent(name, envs, device="cuda")
        except Unsupported:
            continue
        envs.reset(seed=0)
        if name in PLANNERS:
            envs.step(np.minimum(envs.action_space.sample(), 0))  # the first row, or a point that doesn't stop
        action = agent.act(envs.episodes.simulator.state)
        goes_on = torch.ones(2, dtype=torch.bool, device="cuda")
        lacks_stop = action.dim() == 2 and action.shape[1] < envs.single_action_space.shape[0]
        if lacks_stop:
            action = envs.episodes.task.layout.actions.or_stop(action, goes_on, envs.episodes.simulator.state)
        reward = envs.step(action)[1]
        assert action.is_cuda and reward.is_cuda and reward.isfinite().all()
    learner = TNDP("TNDPPolicy", gym.make(env_id, **options), batch_size=2, seed=0).learn(2)
    for weights in learner.policy.parameters():
        assert weights.is_cuda and weights.dtype == torch.float32 and weights.isfinite().all()


def test_every_task_is_planned_and_learned(env_id, options):
    with awkward_machine():
        plan_and_train(env_id, options(env_id))


@pytest.mark.parametrize("example", EXAMPLES)
def test_every_example_is_planned_and_learned(example, root):
    env_id, options, agents = EXAMPLES[example]
    with patch.dict(gym.registry), patch.dict(registry._AGENTS), awkward_machine():
        gym.registry.pop(env_id, None)
        runpy.run_path(root / f"examples/{example}.py")
        plan_and_train(env_id, options, agents)


def test_a_comparison_runs_there_with_an_agents_own_decisions(root):
    with patch.dict(gym.registry), patch.dict(registry._AGENTS), awkward_machine():
        gym.registry.pop("Escalation-v0", None)
        runpy.run_path(root / "examples/escalation.py")
        assert not compare(gym.make("Escalation-v0", price=0), ["boin", "3+3"], 2, device="cuda").failures


def test_a_seed_gives_the_same_episode_under_either_default(env_id, options):
    def episode():
        env = gym.make(env_id, **options(env_id))
        env.action_space.seed(0)
        env.reset(seed=1)
        observation, reward, *_ = env.step(env.action_space.sample())
        return {name: array.tolist() for name, array in observation.items()}, reward

    with float64_by_default():
        theirs = episode()
    assert theirs == episode()


def test_a_users_code_keeps_the_users_default():
    seen = []

    class Own(Agent):
        def act(self, state, deterministic=True):
            seen.append(torch.get_default_dtype())
            return torch.zeros(len(state), 1)

    def function(x):
        seen.append(torch.get_default_dtype())
        return x[0]

    with float64_by_default():
        observation, _ = gym.make("BayesOpt-v0", function=function, bounds=[(0, 1)]).reset(seed=0)
        Own().predict(observation)
    assert seen == [torch.float64] * 3


def test_a_live_study_and_the_value_of_information_run_with_float64_as_the_default():
    with float64_by_default():
        weights = torch.tensor([1.0, 2.0])
        terms = {"bounds": [(0, 1), (0, 1)], "decisions": [0, 1], "utility": lambda d, theta: d * theta}
        task = ModelTask(Normal(0.0, 1.0), lambda theta, x: Normal(theta * (x @ weights), 1.0), **terms)
        live = Live(task, "edug")
        live.tell(live.ask(), 3.0)
        mean = live.posterior()["mean"].iloc[0]
        value = value_of_information(task, [1], [[1, 1]], studies=500).table["value"][0]
    assert (mean, value) == pytest.approx((0.9, np.sqrt(0.9 / (2 * np.pi))), rel=0.06)


def test_numbers_of_the_cpu_serve_a_likelihood_on_the_gpu():
    def reading(theta, x):
        return Censored(Normal(theta * x[..., 0], torch.tensor(0.5)), torch.tensor(-1.0))

    task = ModelTask(Normal(0.0, 1.0), reading, candidates=[1.0], horizon=1, estimate=abs, n_particles=64)
    with pretend_gpu():
        simulator = Simulator(task, task.sample(30, stream(0, "test", device="cuda")))
        simulator.step(torch.zeros(30, dtype=torch.long, device="cuda"))
        assert simulator.state.history_y.min() == -1


def test_training_is_repeatable_and_leaves_torchs_settings(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with pretend_gpu():
        with suppress(KeyboardInterrupt), joined("cuda"):
            assert torch.are_deterministic_algorithms_enabled()
            raise KeyboardInterrupt
        assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda here, there: here + there,
        lambda here, there: here[there.long()],
        lambda here, there: here.add_(there[0]),
        lambda here, there: torch.stack([here[0], there[0]]),
        lambda here, there: there[1:].exp().numpy(),
        lambda here, there: there.long() @ there.long(),
        lambda here, there: there.median(0),
        lambda here, there: torch.rand(2, generator=torch.Generator(), device=there.device),
        lambda here, there: torch.nn.Linear(2, 2).cuda()(here),
    ],
)
def test_the_pretend_gpu_refuses_what_cuda_does(mistake):
    with awkward_machine():
        here, there = torch.ones(2), torch.ones(2, device="cuda")
        assert (there * here[0]).is_cuda and there.cpu().is_cpu
        with pytest.raises(WrongDevice):
            mistake(here, there)
