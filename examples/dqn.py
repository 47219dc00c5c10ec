"""Stock DQN with the set-aware Q-network. Usage: python examples/dqn.py [STEPS]."""

import sys

from stable_baselines3 import DQN

import bed_envs
from bed_agents import TNDPQPolicy
from bed_eval import compare


def train(steps: int, seed: int = 0) -> DQN:
    """Train on small pools, which also keeps the replay buffer small."""
    env = bed_envs.make_vec_env("DecisionAL-v0", 32, n_candidates=32)
    options = {"buffer_size": 50_000, "batch_size": 64, "train_freq": 1, "learning_rate": 1e-3, "learning_starts": 320}
    return DQN(
        TNDPQPolicy, env, gamma=0.3, exploration_fraction=0.5, target_update_interval=2000, seed=seed, **options
    ).learn(steps)


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 60_000
    print(compare("DecisionAL-v0", {"random": "random", "dqn": train(steps)}, episodes=min(steps // 30, 2000)))
