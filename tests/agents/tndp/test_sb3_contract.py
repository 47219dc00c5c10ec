"""What Stable-Baselines3's own tests ask of an algorithm's saving, callbacks and determinism, asked of TNDP."""

import io
import json
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor

from bed_agents import TNDP, MaskableTNDPPolicy, TNDPPolicy, TNDPQPolicy
from bed_envs import BedError

UPDATE = 12  # four problems of three steps
TINY = {"width": 8, "layers": 1, "heads": 2, "feedforward": 8}


def make_env(**options):
    return gym.make("DecisionAL-v0", **{"n_candidates": 16, "horizon": 3} | options)


def small(policy="TNDPPolicy", **options):
    return TNDP(policy, make_env(), **{"seed": 0, "device": "cpu", "batch_size": 4, "warmup": 0.0} | TINY | options)


def weights(agent):
    return getattr(agent, "policy", agent).parameters_to_vector()


def reloaded(agent, **options):
    agent.save(buffer := io.BytesIO())
    return TNDP.load(buffer, make_env(), device="cpu", **options)


class Rows(KVWriter):
    def __init__(self, agent):
        self.rows = []
        agent.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(dict(key_values))

    def rates(self):
        return [row["train/learning_rate"] for row in self.rows]


class Scaled(TNDPPolicy):
    def __init__(self, *arguments, scale=1.0, **options):
        super().__init__(*arguments, **options)
        self.scale, self.extra = scale, torch.nn.Linear(2, 2)


def test_an_open_file_is_written_read_and_left_open(tmp_path):
    agent = small().learn(UPDATE)
    with (tmp_path / "a").open("wb") as file:
        agent.save(file)
        assert not file.closed
    with (tmp_path / "a").open("rb") as file:
        assert (weights(TNDP.load(file)) == weights(agent)).all() and not file.closed


def test_a_subclass_and_its_optimiser_survive_saving():
    keywords = {"scale": 3.0, "optimizer_class": torch.optim.SGD, "optimizer_kwargs": {"momentum": 0.5}}
    agent = small(Scaled, policy_kwargs=keywords | {"embedder_depth": 3}).learn(UPDATE)
    loaded = reloaded(agent)
    assert (type(loaded.policy), loaded.policy.scale, loaded.embedder_depth) == (Scaled, 3.0, 3)
    assert type(loaded.policy.optimizer) is torch.optim.SGD and loaded.policy.optimizer.defaults["momentum"] == 0.5
    assert np.array_equal(*(weights(each.learn(UPDATE, reset_num_timesteps=False)) for each in (agent, loaded)))
    with pytest.raises(BedError, match="policy_kwargs"):
        reloaded(small(Scaled, policy_kwargs={"scale": np.sin}))


def test_parameters_move_between_agents(tmp_path):
    source = small(seed=1).learn(2 * UPDATE)
    source.save(tmp_path / "a")
    source.export(tmp_path / "b")
    assert set(source.get_parameters()) == {"policy", "policy.optimizer"}
    for given, steps in [(source.get_parameters(), 2), (tmp_path / "a", 2), (str(tmp_path / "b"), None)]:
        (agent := small()).set_parameters(given)
        assert (weights(agent) == weights(source)).all()
        assert agent.policy.optimizer.state_dict()["state"].get(1, {}).get("step") == steps
    partial = deepcopy(source.get_parameters())
    partial["policy"].popitem()
    small().set_parameters(partial, exact_match=False)
    for wrong in (partial, {"polcy": {}}, {}):
        with pytest.raises((ValueError, RuntimeError)):
            small().set_parameters(wrong)
    with pytest.raises(BedError, match="heads"):
        small(heads=4).set_parameters(tmp_path / "a")


def test_attributes_are_saved_excluded_and_overridden():
    agent = small(stats_window_size=6).learn(2 * UPDATE)
    agent.verbose, agent.note, agent.gamma = 2, {"by": "me"}, 0.5
    loaded = reloaded(agent, custom_objects={"ent_coef": 0.25, "n_steps": 5}, vf_coef=0.0)
    assert (loaded.verbose, loaded.note, loaded.settings.gamma) == (2, {"by": "me"}, 0.5)
    assert (loaded.ent_coef, loaded.vf_coef, loaded.ep_info_buffer.maxlen) == (0.25, 0.0, 6)
    assert loaded.ep_info_buffer == agent.ep_info_buffer
    for options, verbose in [({}, 0), ({"include": ["verbose"]}, 2)]:
        agent.save(buffer := io.BytesIO(), exclude=["verbose"], **options)
        assert TNDP.load(buffer).verbose == verbose
    for name, value in [("width", 16), ("horizon", 2), ("gamma", 2), ("learning_rate", -1)]:
        with pytest.raises(BedError, match=name):
            setattr(agent, name, value)


def test_a_users_arrays_and_keys_come_back_as_they_were():
    agent = small()
    agent.best, agent.curve, agent.by_step = np.float32(0.5), np.arange(3, dtype=np.int16), {10: (1, torch.ones(2))}
    agent.hook = print
    with pytest.warns(UserWarning, match="'hook'"):
        loaded = reloaded(agent)
    assert loaded.best == 0.5 and loaded.curve.dtype == np.int16 and loaded.curve.tolist() == [0, 1, 2]
    assert isinstance(loaded.by_step[10], tuple) and loaded.by_step[10][1].equal(torch.ones(2))


def test_a_schedule_sets_the_rate_and_is_saved():
    for agent in (small(learning_rate=lambda left: 1e-3 * left), reloaded(small(learning_rate=lambda r: 1e-3 * r))):
        log = Rows(agent)
        agent.learn(4 * UPDATE, log_interval=1)
        assert log.rates() == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    frozen = reloaded(small(), custom_objects={"lr_schedule": lambda _: 0.0})
    assert (weights(frozen) == weights(frozen.learn(UPDATE))).all()


def test_the_cosine_restarts_after_a_whole_call_and_goes_on_after_a_cut_one():
    whole, cut = small(ramp=0, learning_rate=1e-3), small(ramp=0, learning_rate=1e-3)
    log = Rows(whole)
    for _ in range(2):
        whole.learn(2 * UPDATE, log_interval=1, reset_num_timesteps=False)
    assert log.rates() == pytest.approx([1e-3, 5e-4] * 2)
    cut = reloaded(cut.learn(4 * UPDATE, lambda *_: cut.num_timesteps < 2 * UPDATE))
    log = Rows(cut)
    cut.learn(2 * UPDATE, log_interval=1, reset_num_timesteps=False)
    assert log.rates()[0] == pytest.approx(5e-4)


def test_callbacks_see_the_steps_of_the_batch():
    seen = []

    class Watch(callbacks.BaseCallback):
        def _on_step(self):
            seen.append({name: self.locals[name] for name in ("new_obs", "actions", "rewards", "dones", "infos")})
            return True

    agent = small().learn(UPDATE, [Watch()])
    assert [step["dones"].tolist() for step in seen] == [[False] * 4, [False] * 4, [True] * 4]
    last = {name: value[0] for name, value in seen[-1]["new_obs"].items()}
    assert agent.observation_space.contains(last)
    assert set(np.flatnonzero(last["action_mask"] == 0)) == {step["actions"][0] for step in seen}
    for episodes in (agent.ep_info_buffer, [info["episode"] for info in seen[-1]["infos"]]):
        assert [each["r"] for each in episodes] == pytest.approx(sum(step["rewards"] for step in seen), abs=1e-6)
        assert [each["l"] for each in episodes] == [3] * 4
    assert list(agent.ep_success_buffer) == [info["utility"] == 1 for info in seen[-1]["infos"]]


def test_the_stock_callbacks(tmp_path):
    def judged(**options):
        return callbacks.EvalCallback(Monitor(make_env()), n_eval_episodes=1, eval_freq=3, verbose=0, **options)

    assert small().learn(1e6, callbacks.StopTrainingOnMaxEpisodes(8)).num_timesteps == 2 * UPDATE
    good_enough = judged(callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(-9))
    assert small().learn(1e6, good_enough).num_timesteps == UPDATE
    stale = judged(callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(1))
    assert small().learn(100 * UPDATE, stale).num_timesteps < 50 * UPDATE
    log = Rows(agent := small())
    saver = callbacks.EveryNTimesteps(2 * UPDATE, callbacks.CheckpointCallback(1, tmp_path, save_replay_buffer=True))
    agent.learn(4 * UPDATE, [saver, callbacks.LogEveryNTimesteps(2 * UPDATE)], log_interval=None)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rl_model_24_steps.zip", "rl_model_48_steps.zip"]
    assert [row["time/total_timesteps"] for row in log.rows] == [24, 48] and "train/loss" in log.rows[0]


def test_a_callback_may_change_a_setting():
    agent = small()
    agent.learn(UPDATE + 6, lambda *_: setattr(agent, "batch_size", 2) or True)
    assert agent.num_timesteps == UPDATE + 6 and len(agent.ep_info_buffer) == 6


def test_a_short_run_is_logged_and_an_empty_one_does_nothing():
    log = Rows(agent := small())
    agent.learn(0).learn(UPDATE)
    assert len(log.rows) == 1 and log.rows[0]["rollout/ep_len_mean"] == 3
    assert agent.logger.name_to_value["train/loss"] == log.rows[0]["train/loss"]


@pytest.mark.parametrize("make", [small, lambda: PPO(TNDPPolicy, make_env(), n_steps=12, batch_size=12, seed=0)])
def test_one_seed_gives_one_run(make):
    def sampled(agent):
        env, steps = agent.get_env(), []
        obs = env.reset()
        for _ in range(8):
            action = agent.predict(obs)[0]
            obs, reward, *_ = env.step(action)
            steps.append((action[0], reward[0]))
        return steps

    agent = make().learn(UPDATE)
    assert sampled(agent) != sampled(agent)
    assert sampled(make().learn(UPDATE)) == sampled(make().learn(UPDATE))
    runs = []
    for seed in (5, 5, 6):
        agent.set_random_seed(seed)
        runs.append(sampled(agent))
    assert runs[0] == runs[1] != runs[2]


def test_policies_save_alone_and_give_their_distribution(tmp_path):
    obs = make_env().reset(seed=0)[0] | {"action_mask": np.int8(np.arange(16) > 3)}
    optimiser = {"optimizer_class": torch.optim.RMSprop, "optimizer_kwargs": {"alpha": 0.5}}
    dqn = DQN(TNDPQPolicy, make_env(), buffer_size=10, policy_kwargs=TINY | optimiser).policy
    assert dqn.optimizer.defaults["alpha"] == 0.5
    actors = [small(gp_features=True).policy, MaskablePPO(MaskableTNDPPolicy, make_env(), policy_kwargs=TINY).policy]
    for policy in (*actors, dqn, dqn.q_net):
        policy.save(tmp_path / "policy")
        loaded = type(policy).load(tmp_path / "policy")
        assert (weights(loaded) == weights(policy)).all()
        assert loaded.predict(obs, deterministic=True)[0] == policy.predict(obs, deterministic=True)[0]
    for policy in actors:
        chances = policy.get_distribution(policy.obs_to_tensor(obs)[0]).distribution.probs[0]
        assert chances[:4].sum() == 0 and chances.argmax() == int(policy.predict(obs, deterministic=True)[0])


@pytest.mark.parametrize(
    "edit",
    [
        lambda card: card["settings"].update(heads=4),
        lambda card: card["settings"].update(gamma="high"),
        lambda card: card["layout"].update(rows=3),
        lambda card: card["trained"].update(steps="many"),
        lambda card: card.pop("identity"),
    ],
)
def test_an_edited_card_is_refused_by_name(edit, tmp_path):
    small().export(tmp_path)
    edit(card := json.loads((tmp_path / "model.json").read_text()))
    (tmp_path / "model.json").write_text(json.dumps(card))
    with pytest.raises(BedError, match=r"model\.json"):
        TNDP.load(tmp_path)


def test_no_flipped_byte_changes_a_model_in_silence(tmp_path):
    agent = small().learn(UPDATE)
    agent.export(tmp_path)
    agent.save(tmp_path / "a.zip")
    for file, name in [(tmp_path / "model.safetensors", tmp_path), (tmp_path / "a.zip", tmp_path / "a.zip")]:
        content, refused = file.read_bytes(), 0
        for place in [*range(0, len(content), len(content) // 40), *range(len(content) - 200, len(content), 5)]:
            file.write_bytes(content[:place] + bytes([content[place] ^ 0x40]) + content[place + 1 :])
            try:
                assert (weights(TNDP.load(name)) == weights(agent)).all()
            except BedError:
                refused += 1
        assert refused > 40


def test_export_leaves_another_program_s_model_alone(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"theirs")
    with pytest.raises(BedError, match="not a TNDP's"):
        small().export(tmp_path)
