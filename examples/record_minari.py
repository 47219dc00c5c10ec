"""Record an agent's episodes as a Minari data set, for offline RL. Usage: python examples/record_minari.py [EPISODES].

It needs `pip install "minari[create,hdf5]"`. The data set goes to ~/.minari, or to MINARI_DATASETS_PATH.
Leave `record_infos` off: Minari wants the same keys at every step, and only the last has `is_success`.
"""

import sys

import gymnasium as gym
import minari

from bed_agents import make_agent

episodes = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
env = minari.DataCollector(gym.make("bed_envs:Panels-v0"))
agent = make_agent("bellman", env)
for seed in range(episodes):
    obs, _ = env.reset(seed=seed)
    done = False
    while not done:
        obs, _, done, _, _ = env.step(agent.predict(obs)[0].item())

env.create_dataset("panels/optimal-v0", algorithm_name="bellman", description="The optimal policy on Panels-v0")
dataset = minari.load_dataset("panels/optimal-v0")
print(f"{dataset.total_episodes} episodes. The first ran the tests {dataset[0].actions}.")
