"""TNDP with covariates and with late results."""

import gymnasium as gym
import pytest
import torch

from bed_agents import TNDP
from bed_agents.tndp.parts import make_trainer
from bed_envs import BedError, Simulator
from bed_envs.support.seeding import stream


def test_a_short_training_learns_to_go_by_the_covariate(marker_id):
    env = gym.make(marker_id, horizon=2, n_particles=16)
    agent = TNDP("TNDPPolicy", env, seed=0, device="cpu").learn(20_000)
    state = Simulator(env.unwrapped.task, env.unwrapped.task.sample(4, stream(0, "test"))).state
    assert agent.act(state.with_subject(torch.tensor([[0.05], [0.2], [0.8], [0.95]]))).tolist() == [1, 1, 0, 0]


def test_a_design_is_credited_with_its_own_late_result():
    rewards, prompt = [], {}
    for delay in (0, 2):
        env = gym.make("Trial-v0", delay=delay, horizon=4)
        agent = TNDP("TNDPPolicy", env, seed=0, device="cpu", batch_size=8, tries=1)
        network, task = agent.policy.network, env.unwrapped.task
        network.load_state_dict({name: each for name, each in prompt.items() if "planner" not in name}, strict=False)
        prompt = network.state_dict()  # so that both predict alike
        trainer = make_trainer(task, network, agent.policy.optimizer, agent.settings)
        trainer.actions = lambda now, _: now.state.steps_left[:, None] % 2
        seen = []
        trainer.collect(stream(0, "test"), 0.0, lambda step, seen=seen: not seen.append(step.feedback.reward))
        rewards.append(torch.stack(seen))
    assert rewards[0].abs().max() > 0.003
    torch.testing.assert_close(*rewards)


def test_the_policy_sees_what_is_pending_and_its_weights_know_their_delay(tmp_path):
    env = gym.make("Trial-v0", delay=2)
    agent, task, logits = TNDP("TNDPPolicy", env, seed=0, device="cpu"), env.unwrapped.task, []
    for arm in (0, 1):
        simulator = Simulator(task, task.sample(1, stream(0, "test")))
        simulator.step(torch.tensor([arm]))
        logits.append(agent.policy.scores(simulator.state)[0])
    assert not torch.equal(*logits)
    agent.save(tmp_path / "late.zip")
    assert torch.equal(TNDP.load(tmp_path / "late.zip", env).policy.scores(simulator.state)[0], logits[1])
    with pytest.raises(BedError, match="delay=2"):
        TNDP.load(tmp_path / "late.zip", gym.make("Trial-v0"))
