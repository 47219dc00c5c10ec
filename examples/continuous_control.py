"""SAC and PPO on the two tasks with continuous actions. Usage: python examples/continuous_control.py [STEPS]."""

import sys

from stable_baselines3 import PPO, SAC

import bed_envs
from bed_eval import compare

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 4000
for env_id in ("BayesOpt-v0", "Quadrature-v0"):
    env = bed_envs.make_vec_env(env_id, 8, horizon=8)
    agents = {
        "random": "random",
        "sac": SAC("MultiInputPolicy", env, buffer_size=steps, learning_starts=32, seed=0).learn(steps),
        "ppo": PPO("MultiInputPolicy", env, n_steps=16, seed=0).learn(steps),
    }
    print(compare(env, agents))
