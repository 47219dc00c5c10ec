"""The GPU path, as far as a CPU can check it, and the fast paths against the plain ones."""

import shutil
from functools import partial

import gymnasium as gym
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bed_agents import TNDP
from bed_agents.tndp.parts import make_trainer
from bed_agents.tndp.presets import make_settings
from bed_agents.tndp.training.memory import fitting_batch, token_bytes
from bed_envs import BedError, ModelTask, make_task
from bed_envs.support.seeding import stream
from bed_eval import compare

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def trainer(env, **settings):
    agent = TNDP("TNDPPolicy", env, **{"seed": 0, "batch_size": 4, "device": "cpu"} | settings)
    return make_trainer(env.unwrapped.task, agent.policy.network, agent.policy.optimizer, agent.settings)


def gradient(trainer):
    trainer.update(stream(0, "test"), 0.9, lambda _: True)
    return torch.cat(
        [parameter.grad.flatten() for parameter in trainer.network.parameters() if parameter.grad is not None]
    )


def test_no_tensor_is_made_on_the_default_device(env):
    learner = trainer(env, algo="ppo")
    with torch.device("meta"):  # a tensor made without device= now has no data, and fails when it meets the others
        figures = [learner.update(stream(0, "test"), progress, lambda _: True) for progress in (0.0, 0.9)]
    assert all(each["train/loss"].isfinite() for each in figures)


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

    task = env.unwrapped.task
    if isinstance(task, ModelTask) or task.layout.budget is not None:
        pytest.skip("a user's likelihood is checked at each call, and a CPU asks whether the budget is spent")
    if env.spec.id == "Search-v0":
        pytest.skip("the hints ask a CPU which episodes have ended")
    if env.spec.id == "Exam-v0":
        pytest.skip("its posterior asks a CPU whether any target is an item")
    learner, problem = trainer(env), task.sample_training(4, stream(0, "test"), 20)
    monkeypatch.setattr(task, "sample_training", lambda *_: problem)
    with Watch():
        rollout = learner.collect(stream(0, "test"), 0.9, lambda _: True)
    assert len(rollout.inputs) == 4


def test_kept_graphs_one_batched_pass_and_a_pass_for_each_step_are_equal():
    env = gym.make("DecisionAL-v0", horizon=4)
    kept = gradient(trainer(env, gp_features=False))
    for kept_bytes, tokens in [(5e6, 6000), (0, 6000), (0, 1)]:  # the first keeps some steps
        learner = trainer(env, gp_features=False)
        learner.passes.kept_bytes, learner.passes.chunk_tokens = kept_bytes, tokens
        torch.testing.assert_close(gradient(learner), kept, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("name", "options"), [("Trial-v0", {"price": (0.001, 0.01)}), ("Dosing-v0", {})])
def test_following_a_sum_equals_reading_every_state_afresh(name, options):
    env = gym.make(name, horizon=4, **options)
    fast, plain = (
        trainer(env, n_minibatches=1, n_epochs=1, muon=False),
        trainer(env, n_minibatches=1, n_epochs=1, muon=False),
    )
    plain.network.encoder.shares_history = False
    torch.testing.assert_close(gradient(fast), gradient(plain), atol=1e-5, rtol=1e-3)


def test_training_that_would_not_fit_is_refused_at_once():
    with pytest.raises(BedError, match="above the limit"):
        trainer(gym.make("DecisionAL-v0", n_initial=500), batch_size=1024, gp_features=True)


@pytest.mark.parametrize(("gigabytes", "size"), [(80, 1024), (7, 1024), (1, 128)])
def test_the_gpu_preset_s_batch_fits_the_free_memory(gigabytes, size, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gigabytes * 10**9, 0))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    task = make_task("DecisionAL-v0")
    assert fitting_batch(task.layout, make_settings(task, "gpu", gp_features=True), torch.device("cuda")) == size


def test_the_estimate_of_a_token_s_memory_is_an_upper_one():
    learner, saved = trainer(gym.make("DecisionAL-v0"), preset="gpu", compile=False, bf16=False), {}
    inputs = learner.collect(stream(0, "test"), 0.0, lambda _: True).inputs[-1]

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        assert learner.network(inputs).prediction.mean.requires_grad
    estimate = len(inputs) * (inputs.queries.shape[1] + 21) * token_bytes(learner.settings, 20)
    assert estimate / 2 < sum(saved.values()) < estimate


def test_bf16_is_close_to_full_precision():
    env = gym.make("DecisionAL-v0", horizon=2)
    assert (
        torch.cosine_similarity(
            *(gradient(trainer(env, bf16=on, policy_coef=0, gp_features=False)) for on in (True, False)), dim=0
        )
        > 0.98
    )


@pytest.mark.skipif(shutil.which("g++") is None, reason="there is no C++ compiler")
def test_compiled_equals_eager(monkeypatch):
    if not torch.cuda.is_available():  # the captured graphs are run as they are, since building C++ takes minutes
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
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
def test_the_gpu_preset_learns_on_cuda():
    agent = TNDP("TNDPPolicy", gym.make("DecisionAL-v0"), "gpu", seed=0, device="cuda").learn(3_000_000)
    assert compare("DecisionAL-v0", {"tndp": agent}, 1000, device="cuda").curve("tndp").mean[-1] > 0.85


@cuda
def test_the_vector_env_stays_on_cuda():
    envs = gym.make_vec("Trial-v0", 8, device="cuda", tensors=True, autoreset_mode="SameStep")
    envs.reset(seed=0)
    obs, *arrays, info = envs.step(torch.arange(8, device="cuda") % 3)
    assert all(each.is_cuda for each in (*obs.values(), *arrays, info["utility"]))
