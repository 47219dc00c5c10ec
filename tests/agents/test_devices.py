"""The GPU path, as far as a CPU can check it, and the fast paths against the plain ones."""

import shutil

import gymnasium as gym
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bed_agents import TNDP
from bed_agents.tndp.training.trainer import Trainer
from bed_envs import Simulator
from bed_envs.support.seeding import stream
from bed_eval import compare

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def trainer(env, **settings):
    agent = TNDP("TNDPPolicy", env, **{"seed": 0, "batch_size": 4, "device": "cpu"} | settings)
    return Trainer(env.unwrapped.task, agent.policy.network, agent.policy.optimizer)


def gradient(trainer):
    trainer.update(stream(0, "test"), 0.9, lambda: True)
    return torch.cat([parameter.grad.flatten() for parameter in trainer.network.parameters()])


def test_no_tensor_is_made_on_the_default_device(env):
    task, learner = env.unwrapped.task, trainer(env, algo="ppo")
    with torch.device("meta"):  # a tensor made without device= now has no data, and fails when it meets the others
        figures = [learner.update(stream(0, "test"), progress, lambda: True) for progress in (0.0, 0.9)]
        simulator = Simulator(task, task.sample_training(2, stream(0, "test"), 20))
        reward = simulator.step(torch.zeros(2, dtype=torch.long, device="cpu"))
    assert reward.isfinite().all() and all(each["train/loss"].isfinite() for each in figures)


def test_a_rollout_never_waits_for_the_host(env, monkeypatch):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name, indices = function.__name__.split(".")[0], args[1] if function.__name__.startswith("index") else ()
            by_mask = isinstance(indices, list) and any(
                index is not None and index.dtype == torch.bool for index in indices
            )
            assert not by_mask and name not in (
                "_local_scalar_dense",
                "nonzero",
                "masked_select",
                "_linalg_check_errors",
            )
            return function(*args, **kwargs or {})

    collector, task = trainer(env).collector, env.unwrapped.task
    problem = task.sample_training(4, stream(0, "test"), 20)
    monkeypatch.setattr(task, "sample_training", lambda *_: problem)
    with Watch():
        assert len(collector.episodes(stream(0, "test"), False, lambda: True).inputs) == 4


def test_one_batched_pass_equals_a_pass_for_each_step(monkeypatch):
    env = gym.make("DecisionAL-v0", horizon=4)
    batched = gradient(trainer(env))
    monkeypatch.setattr("bed_agents.tndp.training.trainer.TOKENS", 1)
    stepwise, dense = trainer(env), trainer(env)
    dense.network.dense = True
    for other in (stepwise, dense):
        torch.testing.assert_close(gradient(other), batched, atol=1e-5, rtol=1e-3)


def test_bf16_is_close_to_full_precision():
    env = gym.make("DecisionAL-v0", horizon=2)
    assert (
        torch.cosine_similarity(*(gradient(trainer(env, bf16=on, policy_coef=0)) for on in (True, False)), dim=0) > 0.98
    )


@pytest.mark.skipif(shutil.which("g++") is None, reason="there is no C++ compiler")
def test_compiled_equals_eager():
    env = gym.make("DecisionAL-v0", horizon=2)
    torch.testing.assert_close(
        *(gradient(trainer(env, compile=on, layers=1)) for on in (True, False)), atol=1e-5, rtol=1e-3
    )


def test_without_a_compiler_training_goes_on(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    env = gym.make("DecisionAL-v0", horizon=2)
    with pytest.warns(UserWarning, match="compile=False"):
        torch.testing.assert_close(gradient(trainer(env, compile=True)), gradient(trainer(env)), atol=1e-5, rtol=1e-3)


@cuda
def test_every_task_trains_on_cuda_and_checkpoints_move(env, tmp_path):
    TNDP("TNDPPolicy", env, batch_size=4, device="cuda").learn(60).save(tmp_path / "a")
    TNDP.load(tmp_path / "a", env, device="cpu").learn(20).save(tmp_path / "b")
    agent = TNDP.load(tmp_path / "b", env, device="cuda").learn(20)
    assert not compare(env, [agent, "random"], 4, device="cuda").failures


@cuda
def test_the_gpu_preset_learns():
    agent = TNDP("TNDPPolicy", gym.make("DecisionAL-v0"), "gpu", seed=0, device="cuda").learn(3_000_000)
    assert compare("DecisionAL-v0", {"tndp": agent}, 1000, device="cuda").curve("tndp").mean[-1] > 0.85
