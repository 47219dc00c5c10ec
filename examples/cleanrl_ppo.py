"""PPO in one file, in CleanRL's manner and with no Stable-Baselines3. Usage: python examples/cleanrl_ppo.py [STEPS].

Observations, rewards and actions are tensors on the env's device throughout. `train` also serves as a study's
`function`. The network suits any pool task whose decision is about a point x*.
"""

import sys

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

from bed_eval import compare


class Policy(nn.Module):
    """Scores each candidate beside a summary of the history, so that any pool size will do."""

    batched = True  # `compare` may give `predict` a batch of observations

    def __init__(self, design_dim: int, width: int = 32) -> None:
        super().__init__()
        self.history = nn.Sequential(nn.Linear(design_dim + 2, width), nn.ReLU(), nn.Linear(width, width))
        self.candidate = nn.Linear(design_dim + 1, width)
        self.actor = nn.Sequential(nn.ReLU(), nn.Linear(width, 1))
        self.critic = nn.Sequential(nn.ReLU(), nn.Linear(width, 1))

    def forward(self, obs: dict) -> tuple[Categorical, torch.Tensor]:
        """The distribution over the rows that are left, and the value `(B,)`."""

        def near(designs: torch.Tensor) -> torch.Tensor:
            offset = designs[..., : obs["context"].shape[1]] - obs["context"][:, None]
            return torch.cat([designs, (offset.norm(dim=2, keepdim=True) + 0.03).log()], 2)

        results = self.history(torch.cat([near(obs["history_x"]), obs["history_y"][..., None]], 2))
        summary = (results * obs["history_mask"][..., None]).mean(1)
        logits = self.actor(self.candidate(near(obs["candidates"])) + summary[:, None])[..., 0]
        return Categorical(logits=logits.masked_fill(obs["action_mask"] == 0, -1e9)), self.critic(summary)[:, 0]

    @torch.no_grad()
    def predict(self, obs: dict) -> tuple[torch.Tensor, None]:
        """The likeliest row for each of a batch of observations."""
        device = self.candidate.weight.device
        return self({name: torch.as_tensor(value, device=device) for name, value in obs.items()})[0].mode, None


def train(env, seed=0, steps=40_000, gamma=0.99, gae_lambda=0.5, rate=1e-2, n_envs=64, device="cpu", report=None):
    """Train on a batch of `env`'s task, and return the policy."""
    envs = gym.make_vec(env.spec, n_envs, device=device, tensors=True, autoreset_mode="SameStep")
    torch.manual_seed(seed)
    policy = Policy(envs.single_observation_space["candidates"].shape[1]).to(device)
    optimiser = torch.optim.Adam(policy.parameters(), rate)
    n_steps, n_epochs, n_minibatches, clip_range = 10, 2, 2, 0.2
    updates = max(steps // (n_steps * n_envs), 1)
    obs, _ = envs.reset(seed=seed)

    for update in range(1, updates + 1):
        optimiser.param_groups[0]["lr"] = rate * (1 - (update - 1) / updates)

        # Collect. An episode that ends is replaced on the same step, so every transition is a real one.
        seen, taken = [], []
        with torch.no_grad():
            for _ in range(n_steps):
                distribution, value = policy(obs)
                action = distribution.sample()
                seen.append(obs)
                obs, reward, done, _, _ = envs.step(action)
                taken.append((action, distribution.log_prob(action), value, reward, done))
            next_value = policy(obs)[1]
        actions, log_probs, values, rewards, dones = map(torch.stack, zip(*taken, strict=True))

        # Generalised advantage estimation.
        advantages, advantage = torch.zeros_like(rewards), 0
        for step in reversed(range(n_steps)):
            discount = gamma * ~dones[step]
            error = rewards[step] + discount * next_value - values[step]
            advantages[step] = advantage = error + discount * gae_lambda * advantage
            next_value = values[step]
        returns = (advantages + values).flatten()
        advantages = ((advantages - advantages.mean()) / (advantages.std() + 1e-8)).flatten()

        # Descend the clipped objective.
        batch = {name: torch.cat([each[name] for each in seen]) for name in obs}
        for _ in range(n_epochs):
            for rows in torch.randperm(len(returns), device=device).chunk(n_minibatches):
                distribution, value = policy({name: each[rows] for name, each in batch.items()})
                ratio = (distribution.log_prob(actions.flatten()[rows]) - log_probs.flatten()[rows]).exp()
                clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
                gain = torch.minimum(ratio * advantages[rows], clipped * advantages[rows]).mean()
                loss = 0.5 * (value - returns[rows]).square().mean() - gain
                optimiser.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(policy.parameters(), 0.5)
                optimiser.step()

        if report and update % max(updates // 5, 1) == 0:
            report(update * n_steps * n_envs, policy)
    return policy


if __name__ == "__main__":
    small_pools = gym.make("bed_envs:DecisionAL-v0", n_candidates=48)
    trained = train(small_pools, steps=int(sys.argv[1]) if len(sys.argv) > 1 else 40_000)
    print(compare("DecisionAL-v0", {"random": "random", "PPO": trained}, episodes=500))
