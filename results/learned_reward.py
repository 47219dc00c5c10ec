"""Stock PPO on the DUG of a learned head, beside the same on the true GP's. It takes about 15 CPU minutes."""

from functools import partial
from pathlib import Path

import numpy as np
from stable_baselines3 import PPO

from bed_agents import TNDP, TNDPPolicy
from bed_envs import make_vec_env
from results import page
from results.priced import CURVE_PROBLEMS, PRICED, SEEDS, play
from results.stored import Scores, paired_difference, stored

STEPS, N_ENVS = 400_000, 128
REWARDS = {"head": "PPO on the learned head's DUG", "gp": "PPO on the true GP's DUG"}
NETWORK = {"head": "treatments", "tokens": "arms", "layers": 0}
OPTIONS = {"n_steps": 32, "batch_size": 512, "n_epochs": 2, "learning_rate": 3e-3, "gae_lambda": 0.7}


def run_scores(reward: str, seed: int, steps: int = STEPS) -> Scores:
    """Train PPO, and score its designs under the GP, and under the head that states `stated` and realises `own`."""
    head = TNDP.pretrained(PRICED, device="cpu").predictor
    envs = make_vec_env(PRICED, N_ENVS, seed, predictor=head if reward == "head" else None)
    model = PPO(TNDPPolicy, envs, policy_kwargs=dict(NETWORK), seed=seed, device="cpu", **OPTIONS).learn(steps)
    own = play(PRICED, model, CURVE_PROBLEMS, head)
    return play(PRICED, model, CURVE_PROBLEMS) | {"own": own["realised"], "stated": own["expected"]}


def runs(reward: str) -> list[Scores]:
    """Each seed's scores."""
    return [stored(f"{PRICED}-ppo-{reward}-{seed}", partial(run_scores, reward, seed)) for seed in SEEDS]


def untrained() -> Scores:
    """The scores of the first seed's network before training."""
    return stored(f"{PRICED}-ppo-untrained", partial(run_scores, "head", 0, steps=0))


def row(label: str, seeds: list[Scores], edug: Scores) -> list[str]:
    """The seeds' net utilities, and then their mean's paired differences."""
    expected, stated, own = (np.mean([run[name] for run in seeds], 0) for name in ("expected", "stated", "own"))
    each = ", ".join(f"{np.mean(run['expected']):.3f}" for run in seeds)
    return [label, each, paired_difference(expected, edug["expected"]), paired_difference(stated, own)]


def redraw(data: Path) -> None:
    """Rewrite the table of docs/learning.md."""
    edug = stored(f"{PRICED}-edug")
    rows = [row(label, runs(reward), edug) for reward, label in REWARDS.items()]
    header = ["Agent", "Net utility", "Minus `edug`", "The head's stated minus realised"]
    page.table("learned-reward", header, [*rows, row("Untrained", [untrained()], edug)])
