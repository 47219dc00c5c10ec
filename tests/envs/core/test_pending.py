"""`delay=`: an env with it is held to the same env without it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from torch.distributions import Normal

from bed_envs import BedError, ModelTask, Simulator, make_task, make_vec_env
from bed_envs.support.seeding import stream
from bed_eval import compare


def random_action(env, observation, may_stop):
    if "action_mask" not in observation:
        return env.action_space.sample()
    mask = observation["action_mask"].copy()
    if env.unwrapped.task.layout.can_stop:
        mask[:-1] *= not may_stop
        mask[-1] = may_stop
    return env.action_space.sample(mask)


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("Trial-v0", {}),
        ("Trial-v0", {"budget": 4}),
        ("Workup-v0", {}),
        ("TopK-v0", {"n_candidates": 20, "horizon": 5}),
        ("BayesOpt-v0", {"horizon": 4}),
        ("Diagnosis-v0", {}),
    ],
)
def test_results_are_the_prompt_ones_two_steps_late_and_all_come_at_the_end(env_id, options):
    prompt, late = gym.make(env_id, fast_path=False, **options), gym.make(env_id, delay=2, **options)
    (seen, first), prompt_infos = late.reset(seed=3), [prompt.reset(seed=3)[1]]
    late.action_space.seed(0)
    n_initial, total, done = seen["history_mask"].sum(), 0.0, False
    while not done:
        step = len(prompt_infos)
        action = random_action(late, seen, may_stop=step > 5)
        seen, reward, done, _, info = late.step(action)
        at_once, _, ended, _, prompt_info = prompt.step(action)
        prompt_infos.append(prompt_info)
        total += reward
        n_arrived = at_once["history_mask"].sum() if done else n_initial + max(step - 2, 0)
        assert seen in late.observation_space and done == ended and seen["history_mask"].sum() == n_arrived
        np.testing.assert_array_equal(seen["history_y"][:n_arrived], at_once["history_y"][:n_arrived])
        is_pending = seen["pending_mask"] > 0
        np.testing.assert_array_equal(
            seen["pending_x"][is_pending], at_once["history_x"][n_arrived:][: is_pending.sum()]
        )
        assert n_arrived + is_pending.sum() == at_once["history_mask"].sum()
        assert info.get("spent") == prompt_info.get("spent")
        informed = prompt_infos[-1 if done else max(step - 2, 0)]
        assert info["expected_utility"] == pytest.approx(informed["expected_utility"], abs=1e-4)
    price = (late.unwrapped.task.layout.price or 0.0) * info.get("spent", 0.0)
    assert total == pytest.approx(info["expected_utility"] - first["expected_utility"] - price, abs=1e-5)
    assert info["utility"] == pytest.approx(prompt_info["utility"])


def test_a_wasted_step_passes_time_and_a_pending_row_is_used():
    env = gym.make("Diagnosis-v0", delay=1, horizon=4)
    env.reset(seed=0)
    seen = env.step(2)[0]
    assert seen["pending_row"].tolist() == [2] and not seen["action_mask"][2]
    seen, _, _, _, info = env.step(2)
    assert info["repeated"] and seen["history_mask"].sum() == 1 and not seen["pending_mask"].any()


@pytest.mark.filterwarnings("ignore")
def test_vector_envs_restart_episodes_whose_results_are_out():
    check_env(gym.make("Trial-v0", delay=2).unwrapped)
    envs, rng = make_vec_env("Trial-v0", 5, seed=0, delay=2, horizon=5), np.random.default_rng(0)
    envs.reset()
    treated, totals = np.zeros(5), np.zeros(5)
    for _ in range(20):
        actions = rng.choice(3, 5, p=[0.42, 0.42, 0.16])
        seen, rewards, dones, infos = envs.step(actions)
        treated, totals = treated + (actions < 2), totals + rewards
        for place in dones.nonzero()[0]:
            assert infos[place]["terminal_observation"]["history_mask"].sum() == treated[place]
            assert totals[place] == pytest.approx(
                infos[place]["expected_utility"] - 0.5 - 0.002 * treated[place], abs=1e-6
            )
        treated[dones] = totals[dones] = 0
        np.testing.assert_array_equal(seen["pending_mask"].sum(1), treated.clip(0, 2))
        np.testing.assert_array_equal(seen["history_mask"].sum(1), (treated - 2).clip(0))


def test_a_rule_counts_pending_designs_but_waits_for_their_results():
    def allowed(history, designs):  # two patients a dose, and no dose more than one above those that were tried
        tried, dose = history.designs[:, None, :, 0] * history.mask[:, None], designs[..., :1]
        is_near = (dose[..., 0] == 1) | (tried >= dose - 1).any(2)
        return is_near & ((tried == dose).sum(2) < 2)

    def ladder():
        options = dict(candidates=[1, 2, 3], repeats=True, allowed=allowed, horizon=6, n_particles=32)
        return ModelTask(Normal(0.0, 1.0), lambda t, d: Normal(t * d[..., 0], 1.0), estimate=lambda t: t, **options)

    task = make_task("Ladder-v0", ladder, delay=3)
    simulator, masks = Simulator(task, task.sample(1, stream(0, "test"))), []
    for row in [0, 0, 1, 1, 2]:
        simulator.step(torch.tensor([row]))
        masks.append((simulator.state.action_mask[0].int().tolist(), int(simulator.state.n_pending())))
    assert masks == [([1, 0, 0], 1), ([0, 1, 0], 0), ([0, 1, 0], 1), ([0, 0, 1], 0), ([0, 0, 1], 1)]


def test_a_comparison_records_each_result_beside_its_design():
    prompt, late = (compare(gym.make("Trial-v0", delay=delay, budget=6), ["random"], 8) for delay in (0, 3))
    for now, then in zip(prompt.record("random")[:4], late.record("random")[:4], strict=True):
        np.testing.assert_array_equal(now, then)


@pytest.mark.parametrize("delay", [-1, 1.5, "2", True, 5000])
def test_a_bad_delay_is_refused(delay):
    with pytest.raises(BedError, match="delay"):
        gym.make("Trial-v0", delay=delay)
