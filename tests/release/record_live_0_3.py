"""Run with release 0.3.0 on the path, it wrote fixtures/live-0.3.0, which is never rewritten."""

import json
import os
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd

from bed_agents import Live

FOLDER = Path(__file__).parents[1] / "fixtures/live-0.3.0"
STUDIES = {  # each an id, its keywords, and its rows
    "trial": ("Trial-v0", {"n_arms": 3, "price": 0.001}, [(0, 1), (0, 1), (2, "skip"), (1, 0), (0, 1)]),
    "exam": ("Exam-v0", {"data": "bank.csv"}, [(1, 1), (2, 0)]),
    "workup": (
        "Workup-v0",
        {"data": "cases.csv", "outcome": "diagnosis", "costs": {"age": 0, "chol": 5}},
        [("chol", Decimal("6.4")), ("age", 63), ("pain", "skip")],
    ),
    "search": ("Search-v0", {"data": "pool.csv", "outcome": "hit", "horizon": 5, "known": {0: 1, 1: 0}}, [(7, 1)]),
    "dosing": ("Dosing-v0", {}, None),
    "box": ("BayesOpt-v0", {"function": "dropwave"}, [([1.0, 2.0], 0.2), ([3.0, 2.5], 0.1)]),
}


def write_tables():
    rng = np.random.RandomState(0)
    sick = rng.randint(0, 2, 80)
    cases = {
        "age": rng.randint(30, 80, 80),
        "chol": np.where(rng.rand(80) < 0.2, np.nan, (5 + 2 * sick + rng.randn(80)).round(1)),
        "pain": np.where(rng.rand(80) < 0.1 + 0.8 * sick, "sharp", "dull"),
        "diagnosis": np.where(sick, "sick", "well"),
    }
    pd.DataFrame(cases).to_csv("cases.csv", index=False)
    pd.DataFrame({"item_id": [1, 2, 3], "a": [1.0, 1.5, 2.0], "b": [-1.0, 0.0, 1.0]}).to_csv("bank.csv", index=False)
    pool = pd.DataFrame(rng.rand(60, 2).round(3), columns=["logp", "mass"])
    pool.assign(hit=(pool["logp"] > 0.7).astype(int)).to_csv("pool.csv", index=False)


def record():
    FOLDER.mkdir()
    os.chdir(FOLDER)
    write_tables()
    frames = {}
    for name, (env_id, keywords, rows) in STUDIES.items():
        live = Live(env_id, "random", **keywords)
        for design, result in rows or [(live.ask(), 2.0)]:
            live.tell(design, result)
        live.save(f"{name}.json")
        frames[name] = json.loads(Live.load(f"{name}.json").frame().to_json(orient="records", double_precision=15))
    for lock in FOLDER.glob(".*.lock"):
        lock.unlink()
    Path("record.json").write_text(json.dumps(frames, separators=(",", ":")))


if __name__ == "__main__":
    record()
