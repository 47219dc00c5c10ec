"""Tune the stock baselines of the suite `planning`: python -m results.tuning AGENT TASK ...

Each setting trains once, at the suite's budget and with a seed that the suite doesn't use, and is scored on validation
problems. The scores are added to results/board/tuning.csv, and a setting that is there already is not run again.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from bed_envs.support.commands import keep_heap
from bed_envs.support.files import exclusive, write_atomically
from bed_train.study.learners import Training
from bed_train.study.suites import PLANNING

RECORD = Path(__file__).parent / "board" / "tuning.csv"
SEED, EPISODES = 100, 4000
_PPO = {"algorithm": "PPO", "n_envs": 100, "n_steps": 10, "batch_size": 250, "n_epochs": 4, "gamma": 1.0}
_DQN = {"algorithm": "DQN", "n_envs": 50, "train_freq": 1, "batch_size": 256, "buffer_size": 100_000}
_DQN |= {"learning_starts": 1000, "target_update_interval": 2500, "exploration_fraction": 0.5}
SHARED: dict[str, dict[str, Any]] = {
    "ppo-mlp": _PPO,
    "dqn-mlp": _DQN,
    "ppo-tndp-policy": _PPO | {"policy": "TNDPPolicy", "n_epochs": 2},
}
SETTINGS: dict[str, list[dict[str, Any]]] = {
    "ppo-mlp": [
        {"learning_rate": 1e-3, "ent_coef": 0.01},
        {"learning_rate": 3e-3, "ent_coef": 0.1},
        {"learning_rate": 3e-3, "ent_coef": 0.02, "gae_lambda": 0.6},
    ],
    "dqn-mlp": [
        {"learning_rate": 1e-3, "gamma": 1.0},
        {"learning_rate": 2e-3, "gamma": 0.9, "target_update_interval": 10_000},
    ],
    "ppo-tndp-policy": [
        {"learning_rate": 2e-3, "ent_coef": 0.1},
        {"learning_rate": 2e-3, "ent_coef": 0.02, "gae_lambda": 0.6},
    ],
}


def read() -> pd.DataFrame:
    """Every setting that has been tried."""
    return pd.read_csv(RECORD) if RECORD.exists() else pd.DataFrame(columns=["agent", "task", "setting", "validation"])


def tune(agent: str, task: str) -> None:
    """Try the agent's settings on one task."""
    table = PLANNING.tasks[task]
    for setting in SETTINGS[agent]:
        key = agent, task, json.dumps(setting)
        if key in {row[:3] for row in read().itertuples(index=False)}:
            continue
        options = SHARED[agent] | setting | {"steps": PLANNING.steps}
        rest = {"seed": SEED, "validation_episodes": EPISODES, "device": "cpu", "threads": 1}
        with TemporaryDirectory() as folder:
            _, curve = Training.of(table.id, table.env_kwargs, options, **rest).run(Path(folder))
        with exclusive(RECORD):
            tried = read()
            tried.loc[len(tried)] = *key, round(curve[-1][1], 4)
            write_atomically(RECORD, tried.to_csv(index=False))
        print(*key, curve, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m results.tuning", description=__doc__)
    parser.add_argument("agent", choices=SETTINGS)
    parser.add_argument("tasks", nargs="+", choices=PLANNING.tasks)
    arguments = parser.parse_args()
    keep_heap()
    for each in arguments.tasks:
        tune(arguments.agent, each)
