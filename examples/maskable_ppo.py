"""Stock MaskablePPO, myopic and not, on Diagnosis-v0. Usage: python examples/maskable_ppo.py [STEPS]."""

import sys

from sb3_contrib import MaskablePPO

import bed_envs
from bed_eval import exact_value


def train(steps: int, gamma: float, seed: int = 0) -> MaskablePPO:
    """A plain MLP suffices here, since the pool never changes. For other pools use `MaskableTNDPPolicy`."""
    env = bed_envs.make_vec_env("Diagnosis-v0", 256)
    options = {
        "n_steps": 6,
        "batch_size": 256,
        "n_epochs": 4,
        "learning_rate": 1e-3,
        "gae_lambda": 1.0,
        "ent_coef": 0.3,
    }
    return MaskablePPO("MultiInputPolicy", env, gamma=gamma, seed=seed, **options).learn(steps)


if __name__ == "__main__":
    for gamma in (0.0, 0.99):
        agent = train(int(sys.argv[1]) if len(sys.argv) > 1 else 200_000, gamma)
        print(f"gamma {gamma}: right with probability {exact_value('Diagnosis-v0', agent):.3f}")
