"""Stock PPO with the TNDP network, rewarded by the default GP. Usage: python examples/stock_ppo.py [STEPS]."""

import sys

from stable_baselines3 import PPO

import bed_envs
from bed_agents import TNDPPolicy
from bed_eval import compare


def train(steps: int, seed: int = 0) -> PPO:
    """Train on small pools. The policy reads the pool as a set, so it carries over to any size."""
    env = bed_envs.make_vec_env("DecisionAL-v0", 64, n_candidates=48)
    # DUG is already a difference of potentials, so long returns mostly add noise: keep gae_lambda low.
    options = {"n_steps": 10, "batch_size": 128, "n_epochs": 2, "learning_rate": 2e-3, "gae_lambda": 0.3}
    return PPO(TNDPPolicy, env, seed=seed, **options).learn(steps)


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 120_000
    print(compare("DecisionAL-v0", {"random": "random", "ppo": train(steps)}, episodes=min(steps // 60, 2000)))
