"""A model-free PPO that reads the history and the pool as sets. Usage: python examples/set_ppo.py [STEPS].

It is the baseline `set-ppo` of the suite planning-v2, and suits any task with a pool. Copy it, change it, and score it:

    bed-study --suite planning-v2 --function examples.set_ppo:train --out runs/set-ppo
"""

import sys

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from bed_eval import compare

N_ENVS, N_STEPS, N_EPOCHS, N_MINIBATCHES = 256, 16, 2, 16
GAE_LAMBDA, CLIP_RANGE, VALUE_COEF, MAX_GRAD_NORM = 0.9, 0.2, 0.5, 1.0
N_REPORTS = 5  # points of the learning curve, after the first
HIDDEN, WIDTH = 128, 64  # of the trunk, and of a design's embedding
LARGE_POOL = 50  # above this, embeddings are half as wide, since they take most of the time


class SetPolicy(nn.Module):
    """Embeds each design, sums the history and averages the pool (Deep Sets), and scores designs by a dot product."""

    batched = True  # `compare` may give `predict` a batch of observations

    def __init__(self, space: gym.spaces.Dict) -> None:
        super().__init__()
        n_rows, design_dim = space["candidates"].shape
        width = WIDTH // 2 if n_rows > LARGE_POOL else WIDTH
        self.horizon = space["steps_left"].high.item()
        n_facts = self.facts(tensors({name: part.sample()[None] for name, part in space.items()})).shape[1]
        self.of_design, self.of_facts = nn.Linear(design_dim, width, bias=False), nn.Linear(n_facts, width)
        self.trunk = nn.Sequential(
            nn.Linear(3 * width + n_facts, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()
        )
        self.query, self.stop, self.value = (nn.Linear(HIDDEN, size) for size in (width, 1, 1))

    def facts(self, obs: dict) -> Tensor:
        """All that is neither the history nor the pool, `(B, F)`."""
        facts = [obs["steps_left"] / self.horizon]
        facts += [obs[name] for name in ("context", "belief_mean", "belief_std") if name in obs]
        if "budget_left" in obs:
            facts.append(obs["budget_left"].log1p() / 4)  # about 1, whether it counts steps or money
        if "price" in obs:
            facts.append((obs["price"] * self.horizon).log())
        return torch.cat(facts, 1)

    def embed(self, designs: Tensor, facts: Tensor) -> Tensor:
        """One layer from `designs (B, N, D)` and the facts, `(B, W, N)`. In this order of axes it is fastest."""
        weights = self.of_design.weight.expand(len(designs), -1, -1)
        return torch.baddbmm(self.of_facts(facts)[..., None], weights, designs.mT).relu_()

    def forward(self, obs: dict) -> tuple[Categorical, Tensor]:
        """The distribution over the open actions, and the value `(B,)`."""
        facts = self.facts(obs)
        pool, history = self.embed(obs["candidates"], facts), self.embed(obs["history_x"], facts)
        designs_run = (history * obs["history_mask"][:, None]).sum(2)
        results = (history * obs["history_y"][:, None]).sum(2)
        state = self.trunk(torch.cat([designs_run, results, pool.mean(2), facts], 1))
        logits = (self.query(state)[:, None] @ pool)[:, 0]
        if obs["action_mask"].shape[1] > logits.shape[1]:
            logits = torch.cat([logits, self.stop(state)], 1)
        logits = logits.masked_fill(obs["action_mask"] == 0, -1e9)
        return Categorical(logits=logits, validate_args=False), self.value(state)[:, 0]

    @torch.no_grad()
    def predict(self, obs: dict) -> tuple[Tensor, None]:
        """The likeliest action for each of a batch of observations."""
        return self(tensors(obs))[0].mode, None


def tensors(obs: dict) -> dict:
    """An observation's arrays as tensors."""
    return {name: torch.as_tensor(array) for name, array in obs.items()}


def train(env, seed=0, steps=1_000_000, learning_rate=3e-3, ent_coef=0.2, report=None):
    """Train on a batch of `env`'s task, with no discount, and return the policy."""
    envs = gym.make_vec(env.spec, N_ENVS, autoreset_mode="SameStep")
    torch.manual_seed(seed)
    policy = SetPolicy(envs.single_observation_space)
    optimiser = torch.optim.Adam(policy.parameters(), fused=True)
    n_updates = max(steps // (N_STEPS * N_ENVS), 1)
    obs, reward_scale = tensors(envs.reset(seed=seed)[0]), None
    report = report or (lambda steps, policy: None)
    report(0, policy)

    for update in range(n_updates):
        share_left = 1 - update / n_updates
        optimiser.param_groups[0]["lr"] = learning_rate * share_left

        # Collect. An episode that ends is replaced on the same step, so every transition is a real one.
        seen, taken = [], []
        with torch.no_grad():
            for _ in range(N_STEPS):
                distribution, value = policy(obs)
                action = distribution.sample()
                seen.append(obs)
                arrays, reward, done, _, _ = envs.step(action)
                taken.append((action, distribution.log_prob(action), value, Tensor(reward), torch.as_tensor(done)))
                obs = tensors(arrays)
            next_value = policy(obs)[1]
        actions, log_probs, values, rewards, dones = map(torch.stack, zip(*taken, strict=True))
        reward_scale = reward_scale or rewards.std().item()

        # Generalised advantage estimation.
        advantages, advantage = torch.zeros_like(rewards), 0
        for step in reversed(range(N_STEPS)):
            error = rewards[step] / reward_scale + ~dones[step] * next_value - values[step]
            advantages[step] = advantage = error + ~dones[step] * GAE_LAMBDA * advantage
            next_value = values[step]
        returns = (advantages + values).flatten()
        advantages = ((advantages - advantages.mean()) / (advantages.std() + 1e-8)).flatten()

        # Climb the clipped objective.
        batch = {name: torch.cat([each[name] for each in seen]) for name in obs}
        for _ in range(N_EPOCHS):
            for rows in torch.randperm(len(returns)).chunk(N_MINIBATCHES):
                distribution, value = policy({name: each.index_select(0, rows) for name, each in batch.items()})
                ratio = (distribution.log_prob(actions.flatten()[rows]) - log_probs.flatten()[rows]).exp()
                clipped = ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
                gain = torch.minimum(ratio * advantages[rows], clipped * advantages[rows]).mean()
                entropy = distribution.entropy().mean()
                loss = VALUE_COEF * (value - returns[rows]).square().mean() - gain - ent_coef * share_left * entropy
                optimiser.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(policy.parameters(), MAX_GRAD_NORM, foreach=True)
                optimiser.step()

        if (update + 1) * N_REPORTS // n_updates > update * N_REPORTS // n_updates:
            report((update + 1) * N_STEPS * N_ENVS, policy)
    return policy


if __name__ == "__main__":
    exam = gym.make("bed_envs:Exam-v0")
    trained = train(exam, steps=int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
    print(compare(exam, {"edug": "edug", "set PPO": trained}, episodes=2000))
