"""A suite's budget counts every step, wherever it is taken."""

import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import gymnasium as gym
import numpy as np
import pytest

from bed_agents import TNDP
from bed_envs import BedError
from bed_envs.adapters.meter import count_steps, step_budget


def step_70(duplicate=lambda envs: envs):
    envs = gym.make_vec("Trial-v0", 35)
    envs.reset(seed=0)
    envs = duplicate(envs)
    with suppress(BedError):
        for _ in range(2):
            envs.step(np.zeros(35, int))


def in_threads():
    with ThreadPoolExecutor(2) as pool:
        pool.submit(step_70)


def in_a_fork():
    process = multiprocessing.get_context("fork").Process(target=step_70)
    process.start()
    process.join()


def in_a_new_program():
    subprocess.run([sys.executable, "-c", "from bed_envs.adapters.meter import *; count_steps(70)"], check=False)


def by_tndp():
    TNDP("TNDPPolicy", gym.make("Trial-v0", horizon=2), batch_size=35, device="cpu").learn(70)


WAYS = [in_threads, in_a_fork, in_a_new_program, by_tndp]
WAYS += [lambda: step_70(copy.deepcopy), lambda: step_70(lambda envs: pickle.loads(pickle.dumps(envs)))]


@pytest.mark.parametrize("take_70", WAYS)
def test_steps_add_up_to_the_budget_and_its_allowance(take_70):
    with step_budget(134):  # which allows 140.7
        take_70()
        step_70()
    with pytest.raises(BedError, match="budget of 133"), step_budget(133):  # 139.65
        take_70()
        step_70()


def test_nothing_is_counted_or_left_behind_afterwards(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = dict(os.environ)
    with step_budget(1):
        inside = dict(os.environ)
    assert dict(os.environ) == before and not list(tmp_path.iterdir())
    monkeypatch.setattr(os, "environ", inside)  # as in a worker that outlives the run
    count_steps(70)
    assert not list(tmp_path.iterdir())
