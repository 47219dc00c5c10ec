import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bed_envs
from bed_agents import TNDP, MaskableTNDPPolicy, TNDPPolicy, TNDPQPolicy, make_agent
from bed_agents.tndp.heads.quantities import lambda_labels
from bed_agents.tndp.pretrained import shipped
from bed_agents.tndp.train import clipped_objective
from bed_agents.tndp.training.optimizers import Muon
from bed_agents.tndp.training.returns import lambda_returns
from bed_envs import BedError, Belief
from bed_eval import compare


def small(name="DecisionAL-v0", **settings):
    return TNDP("TNDPPolicy", gym.make(name, horizon=2), **{"seed": 0, "batch_size": 4, "device": "cpu"} | settings)


def weights(agent):
    return torch.nn.utils.parameters_to_vector(agent.policy.parameters()).detach()


@pytest.mark.parametrize(("algo", "steps"), [("reinforce", 6000), ("ppo", 4000)])
def test_it_really_learns_both_heads(algo, steps):
    env = gym.make("TargetedRegression-v0", n_candidates=20)
    agent = TNDP("TNDPPolicy", env, algo=algo, seed=0, gp_features=False, warmup=0.6, learning_rate=5e-3)
    before = compare(env, {"tndp": agent}, 500).curve("tndp").mean[-1]
    after = compare(env, {"tndp": agent.learn(steps)}, 500)
    assert after.curve("tndp").mean[-1] > before + 0.8
    assert (
        compare(env, {"tndp": agent, "random": "random"}, 500, predictor="env").difference("tndp", "random").low > 0.3
    )


@pytest.mark.parametrize(
    ("algorithm", "policy", "steps", "options"),
    [
        (PPO, TNDPPolicy, 2000, {"n_steps": 4, "n_epochs": 2, "learning_rate": 3e-3}),
        (A2C, TNDPPolicy, 4000, {"n_steps": 2, "learning_rate": 2e-3}),
        (MaskablePPO, MaskableTNDPPolicy, 2000, {"n_steps": 4, "n_epochs": 2, "learning_rate": 3e-3}),
        (
            DQN,
            TNDPQPolicy,
            4000,
            {"train_freq": 1, "learning_rate": 2e-3, "buffer_size": 4000, "exploration_fraction": 0.8},
        ),
    ],
)
def test_stock_algorithms_learn_on_a_pool_and_reload(algorithm, policy, steps, options, tmp_path):
    env = bed_envs.make_vec_env("TargetedRegression-v0", 32, n_candidates=12)
    algorithm(policy, env, seed=0, device="cpu", **options).learn(steps).save(tmp_path / "agent")
    result = compare("TargetedRegression-v0", {"agent": algorithm.load(tmp_path / "agent"), "random": "random"}, 500)
    assert result.difference("agent", "random").low > 0.3


def test_plain_multi_input_policy_runs(env):
    agent = PPO("MultiInputPolicy", env, n_steps=8, batch_size=8, n_epochs=1, device="cpu").learn(8)
    result = compare(env, {"ppo": agent}, 2)
    assert not result.failures and np.isfinite(result.values("ppo")).all()


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_it_trains_and_acts_on_every_task(env, preset):
    agent = TNDP("TNDPPolicy", env, preset, seed=0, batch_size=2, device="cpu")
    before = weights(agent)
    result = compare(env, {"tndp": agent.learn(20)}, 2)
    assert not result.failures and not result.values("tndp", "repeated").any() and (weights(agent) != before).any()


def test_the_paper_preset_is_appendix_b():
    agent = TNDP("TNDPPolicy", gym.make("DecisionAL-v0"), "paper")
    network, layer = agent.policy.network, agent.policy.network.encoder.attention.layers[0]
    assert (len(network.encoder.attention.layers), layer.self_attn.num_heads, *layer.linear1.weight.shape) == (
        6,
        8,
        128,
        32,
    )
    assert [tuple(part.weight.shape) for part in network.encoder.embed_design[::2]] == [
        (32, 1),
        (32, 32),
        (32, 32),
        (32, 32),
    ]
    assert (agent.settings.batch_size, agent.learning_rate, agent.gamma, agent.settings.baseline) == (
        16,
        5e-4,
        0.99,
        False,
    )


def test_a_label_blends_later_beliefs_with_the_truth():
    beliefs = Belief(torch.tensor([[[9.0], [2.0], [4.0]]]), torch.tensor([[[9.0], [3.0], [1.0]]]), torch.zeros(1, 3, 1))
    mean, var = lambda_labels(torch.tensor([[8.0]]), [beliefs[:, step] for step in range(3)], 0.5, widest=10)
    # The first label is the second belief with chance 1/2, and the third belief or the truth with 1/4 each.
    assert mean.flatten().tolist() == [4, 6, 8]
    assert var.flatten().tolist() == [(3 + 2**2) / 2 + (1 + 4**2) / 4 + 8**2 / 4 - 4**2, 4.5, 0]


def test_a_wild_belief_reaches_no_label():
    means, variances = (
        torch.tensor([[9.0, 2.0, 80.0], [9.0, 2.0, 4.0]]),
        torch.tensor([[9.0, 3.0, 1e4], [9.0, 3.0, 1.0]]),
    )
    beliefs = Belief(means[..., None], variances[..., None], torch.zeros(2, 3, 1))
    mean, var = lambda_labels(torch.full((2, 1), 8.0), [beliefs[:, step] for step in range(3)], 0.5, widest=10)
    assert mean[..., 0].tolist() == [[5, 8, 8], [4, 6, 8]]
    assert var[0].flatten().tolist() == [3 / 2 + 3**2, 0, 0]


def test_returns_and_the_clipped_objective():
    reward, value = torch.tensor([[[1.0], [2.0], [4.0]]]), torch.tensor([1.0, 3.0, 2.0])
    later, one = torch.tensor([[[3.0], [2.0], [0.0]]]), torch.ones(1, 3, 1)
    assert lambda_returns(reward, 0 * later, one, one / 2, one[..., 0])[1].flatten().tolist() == [3, 4, 4]
    for trace, advantages in [(0, [1.5, 0, 2]), (0.5, [1.625, 0.5, 2])]:
        assert (lambda_returns(reward, later, one, one / 2, trace * one[..., 0])[1][0] - value).tolist() == advantages
    objective = clipped_objective(torch.tensor([2, 2, 0.5, 0.5]).log(), torch.tensor([1.0, -1, 1, -1]), 0.2)
    assert objective.tolist() == pytest.approx([1.2, -2, 0.5, -0.8])


def test_callbacks_tensorboard_and_evaluate_policy(tmp_path):
    class Stop(BaseCallback):
        def _on_step(self):
            return self.num_timesteps < 60

    env = Monitor(gym.make("DecisionAL-v0"))
    hooks = [
        EvalCallback(env, n_eval_episodes=1, eval_freq=5, best_model_save_path=tmp_path, verbose=0),
        CheckpointCallback(5, tmp_path),
        Stop(),
    ]
    agent = small(tensorboard_log=str(tmp_path / "log"), warmup=0).learn(1000, hooks, log_interval=1, progress_bar=True)
    assert agent.num_timesteps == 60 and TNDP.load(tmp_path / "rl_model_40_steps").num_timesteps == 40
    assert (tmp_path / "best_model.zip").exists() and evaluate_policy(agent, env, 2, return_episode_rewards=True)[
        1
    ] == [10, 10]
    tags = EventAccumulator(str(tmp_path / "log/TNDP_1")).Reload().Tags()["scalars"]
    assert {"train/nll", "rollout/utility", "eval/mean_reward"} <= set(tags)


def test_muon_steps_along_the_nearest_orthogonal_matrix():
    weight, bias = (torch.zeros(shape, requires_grad=True) for shape in [(64, 16), 3])
    weight.grad, bias.grad = torch.randn(64, 16, generator=torch.Generator().manual_seed(0)), torch.ones(3)
    left, _, right = torch.linalg.svd(weight.grad, full_matrices=False)
    Muon([weight, bias], 0.1).step()
    singular = (-left.T @ weight @ right.T).detach() / (0.1 * 0.2 * 64**0.5)
    torch.testing.assert_close(singular, torch.eye(16), atol=0.35, rtol=0)
    torch.testing.assert_close(singular, singular.diag().diag(), atol=1e-4, rtol=0)
    assert bias.tolist() == pytest.approx([-0.1] * 3)


@pytest.mark.parametrize("name", ["DecisionAL-v0", "Dosing-v0"])
def test_a_saved_agent_goes_on_exactly(name, tmp_path):
    agent = small(name).learn(40)
    agent.save(tmp_path / "agent")
    loaded = TNDP.load(tmp_path / "agent", gym.make(name, horizon=2), device="cpu")
    assert torch.equal(*(weights(each.learn(40, reset_num_timesteps=False)) for each in (agent, loaded)))
    assert sorted(zipfile.ZipFile(tmp_path / "agent.zip").namelist()) == [
        "model.json",
        "model.safetensors",
        "optimizer.safetensors",
    ]


def test_predict_takes_any_pool_batches_and_masks():
    agent, envs = TNDP.pretrained("DecisionAL-v0"), gym.make_vec("DecisionAL-v0", 3, n_candidates=17)
    obs, _ = envs.reset(seed=0)
    actions = agent.predict(obs, deterministic=True)[0]
    one = {key: value[1] for key, value in obs.items()}
    assert actions.shape == (3,) and agent.predict(one, deterministic=True)[0] == actions[1]
    assert agent.predict(one, action_masks=np.arange(17) == 6)[0] == 6


def test_the_prediction_head_gives_the_reward():
    envs = [gym.make("DecisionAL-v0", predictor=p) for p in (TNDP.pretrained("DecisionAL-v0").predictor, None)]
    beliefs = np.array([[env.reset(seed=seed)[1]["expected_utility"] for env in envs] for seed in range(60)])
    assert np.corrcoef(beliefs.T)[0, 1] > 0.6 and (beliefs[:, 0] != beliefs[:, 1]).all()
    envs[0].step(0)
    assert envs[0].step(0)[1] == 0


def test_in_a_box_gradient_ascent_beats_many_candidates():
    env = gym.make("BayesOpt-v0", n_initial=10)
    agent, (state, _) = TNDP("TNDPPolicy", env, seed=0), env.unwrapped.task.sample(8, torch.Generator().manual_seed(0))
    refined, network = agent.act(state), agent.policy.network
    points = torch.cat([refined[:, None], 2 * torch.rand(8, 100, 2, generator=torch.Generator().manual_seed(0)) - 1], 1)
    logits = network(network.encoder.point_reader(state)(points)).policy.logits
    assert refined.abs().max() <= 1 and (logits.argmax(1) == 0).sum() >= 7


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("Trial-v0", {"heads": 2}),
        ("Trial-v0", {"clip_range": 0.1}),
        ("Trial-v0", {"teacher": True}),
        ("Trial-v0", {"bf16": True}),
        ("Diagnosis-v0", {"label_lambda": 0.5}),
        ("Trial-v0", {"pool": 10}),
        ("Dosing-v0", {"pool": 10}),
        ("Dosing-v0", {"hindsight_coef": 1.0}),
        ("TopK-v0", {"explore": 0.5}),
        ("TopK-v0", {"head": "payoffs"}),
    ],
)
def test_a_setting_with_no_effect_is_an_error(name, setting):
    with pytest.raises(BedError, match=f"{next(iter(setting))}=.* has no effect"):
        small(name, **setting)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(BedError, match="Did you mean 'gamma'"):
        small(gama=0)
    with pytest.raises(BedError, match="'tpu' is not available"):
        small(device="tpu")
    for env in (
        gym.wrappers.ClipReward(gym.make("TopK-v0"), 0, 1),
        VecNormalize(bed_envs.make_vec_env("TopK-v0", 2), norm_obs=False),
    ):
        with pytest.raises(BedError, match=r"skip these wrappers: (ClipReward|VecNormalize)"):
            TNDP("TNDPPolicy", env).learn(1)
    small().export(tmp_path)
    for env, message in (
        (gym.make("TopK-v0"), "made for DecisionAL-v0"),
        (gym.make("DecisionAL-v0", dim=2), "design_dim=5"),
    ):
        with pytest.raises(BedError, match=message):
            make_agent(tmp_path, env)
    with pytest.raises(BedError, match="another noise"):
        compare(gym.make("DecisionAL-v0", noise=1), [small()])
    with pytest.raises(BedError, match=r"Shipped: .*dim=5"):
        TNDP.pretrained("DecisionAL-v0", dim=3)
    card = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(BedError, match="truncated"):
        TNDP.load(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps(card | {"version": 99}))
    with pytest.raises(BedError, match="Upgrade"):
        TNDP.load(tmp_path)


@pytest.mark.parametrize("folder", shipped(), ids=lambda folder: folder.name)
def test_every_shipped_model_loads_and_has_a_card(folder):
    agent = TNDP.load(folder)
    assert (
        agent.card["command"].startswith(f"bed-train {agent.card['env_id']}")
        and agent.card["data"]
        and agent.card["held_out"]
    )
    assert weights(agent).isfinite().all() and (folder / "model.safetensors").stat().st_size < 1e6
    if variant := agent.card.get("variant"):
        found = TNDP.pretrained(agent.card["env_id"], **{name: values[-1] for name, values in variant.items()})
        assert torch.equal(weights(found), weights(agent))


def test_no_shipped_model_is_given_where_it_would_lose():
    for env in (gym.make("BayesOpt-v0"), gym.make("Dosing-v0", target="trough"), gym.make("Dosing-v0", horizon=20)):
        with pytest.raises(BedError, match="bed-train"):
            make_agent("tndp", env)


def test_the_shipped_model_is_accurate():
    result = compare("DecisionAL-v0", ["tndp", "tndp-rs"], 400)
    assert result.curve("tndp").mean[-1] > 0.9 and result.difference("tndp", "tndp-rs").low > 0.12
