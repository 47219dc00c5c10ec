"""A policy from outside Stable-Baselines3: the tensor env that trains it, and the batches that judge it."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from bed_envs import BedError
from bed_eval import Comparison, compare

TASKS = [("TopK-v0", {"n_candidates": 12}), ("Trial-v0", {}), ("BayesOpt-v0", {})]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(("name", "options"), TASKS)
def test_tensors_hold_what_arrays_do(name, options, mode):
    arrays, tensors = (gym.make_vec(name, 4, horizon=3, autoreset_mode=mode, tensors=on, **options) for on in (0, 1))
    arrays.action_space.seed(0)
    steps = [(arrays.reset(seed=0), tensors.reset(seed=0))]
    for _ in range(7):
        action = arrays.action_space.sample()
        steps.append((arrays.step(action), tensors.step(torch.tensor(action))))

    def check(array, tensor):
        if isinstance(array, tuple | dict) or getattr(array, "dtype", None) == np.dtype(object):
            for key in array if isinstance(array, dict) else range(len(array)):
                check(array[key], tensor[key])
        elif array is not None:
            assert isinstance(tensor, torch.Tensor) and np.allclose(array, tensor)

    for pair in steps:
        check(*pair)
    assert tensors.observation_space.contains({key: value.numpy() for key, value in steps[-1][1][0].items()})


def test_same_step_autoreset_has_gymnasium_s_form():
    modes = [{"vector_kwargs": {"autoreset_mode": AutoresetMode.SAME_STEP}, "vectorization_mode": "sync"}]
    modes.append({"autoreset_mode": AutoresetMode.SAME_STEP})
    infos = []
    for envs in (gym.make_vec("Trial-v0", 2, **mode) for mode in modes):
        assert envs.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
        envs.reset(seed=0)
        envs.step(np.array([0, 0]))
        obs, _, done, _, info = envs.step(np.array([2, 1]))  # the first stops
        assert done.tolist() == [True, False] and obs["history_mask"].sum(1).tolist() == [0, 2]
        assert info["final_obs"][0]["history_mask"].sum() == 1 and info["final_obs"][1] is None
        assert info["final_info"]["spent"][0] == 1 and info["spent"].tolist() == [0, 2]
        infos.append({key: value.tolist() for key, value in (info["final_info"] | info).items() if key[0] == "_"})
    assert infos[0] == infos[1]
    assert gym.make_vec("Trial-v0", 2).metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP


class UntilSuccess:
    """Treats with arm 1 and then arm 0 in turn, from its memory, and stops at the first success."""

    def __init__(self, batched):
        self.batched, self.calls = batched, 0

    def predict(self, obs, state):
        self.calls += 1
        arm = np.ones_like(obs["steps_left"][..., 0], int) if state is None else 1 - state
        return np.where(obs["history_y"].sum(-1) > 0, 2, arm), arm


def test_a_batched_policy_plays_the_same_in_few_calls_and_its_designs_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("bed_eval.figures.write_figures", lambda *_: None)
    agents = {"single": UntilSuccess(False), "batched": UntilSuccess(True)}
    result = compare(gym.make("Trial-v0", horizon=4), agents, 30, out=tmp_path)
    assert (result.values("single") == result.values("batched")).all() and agents["batched"].calls <= 8
    for record in (result.record("single"), Comparison.load(tmp_path).record("batched")):
        ran = record.rows >= 0
        assert (ran.sum(1) == result.values("single", "spent")[:, -1]).all() and not ran.all()
        assert (record.rows == [1, 0, 1, 0])[ran].all() and (record.designs[ran].argmax(1) == record.rows[ran]).all()
        assert np.isnan(record.outcomes[~ran]).all() and (np.nansum(record.outcomes, 1) <= 1).all()
        assert (record.decisions[record.outcomes[:, 0] == 1] == 1).all()
    (tmp_path / "designs.npz").write_bytes((tmp_path / "designs.npz").read_bytes()[:-1])
    with pytest.raises(BedError, match=r"designs\.npz"):
        Comparison.load(tmp_path)


def test_the_single_file_ppo_learns():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/cleanrl_ppo.py"))
    env = gym.make("DecisionAL-v0", n_candidates=48)
    agents = {"random": "random", "ppo": example["train"](env, steps=8000)}
    assert compare(env, agents, 400).difference("ppo", "random").low > 0.05
