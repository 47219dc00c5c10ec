"""REINFORCE by hand on the native vector env. Usage: python examples/vector_loop.py [UPDATES]."""

import sys

import gymnasium as gym
import torch

envs = gym.make_vec("bed_envs:DecisionAL-v0", num_envs=128, n_candidates=48)
torch.manual_seed(0)
weight = torch.zeros((), requires_grad=True)  # the whole policy: how much to favour rows near x*
optimiser = torch.optim.Adam([weight], lr=0.3)

for update in range(int(sys.argv[1]) if len(sys.argv) > 1 else 30):
    obs, info = envs.reset(seed=update)
    loss, done = torch.zeros(()), [False]
    while not all(done):
        distance = torch.tensor(abs(obs["candidates"][..., 0] - obs["context"]))
        logits = (-weight * distance).masked_fill(torch.tensor(obs["action_mask"]) == 0, -torch.inf)
        policy = torch.distributions.Categorical(logits=logits)
        action = policy.sample()
        obs, reward, done, _, info = envs.step(action.numpy())
        loss = loss - (policy.log_prob(action) * torch.tensor(reward - reward.mean())).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    print(f"update {update}: weight {weight.item():.2f}, right {info['is_success'].mean():.0%}")
