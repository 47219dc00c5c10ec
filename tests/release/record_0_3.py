"""Run as a module in a checkout of release 0.3.0, it wrote fixtures/release-0.3.0, which is never rewritten."""

import json
import os
from pathlib import Path

from bed_agents import TNDP, Live
from bed_eval import compare
from bed_train import Plan, run_study, train
from tests.release.record import STUDY, episodes

FOLDER = Path(__file__).parents[1] / "fixtures/release-0.3.0"
RUNS = {  # one of each kind of head and of tokens
    "payoffs": ("Trial-v0", {"horizon": 6, "price": [0.001, 0.01]}),
    "outcomes": ("TopK-v0", {"n_candidates": 16, "horizon": 3}),
    "hints": ("Screening-v0", {"n_candidates": 16, "horizon": 6}),
    "estimates": ("Dosing-v0", {"horizon": 3}),
    "parameters": ("LocationFinding-v0", {"horizon": 3, "utility": "information"}),
}
SCENARIOS = {"null": [0.5, 0.5], "works": [0.2, 0.8], "prior": None}


def record():
    FOLDER.mkdir()
    os.chdir(FOLDER)
    played = {}
    for name, (env_id, options) in RUNS.items():
        settings = {"width": 8, "batch_size": 8, "learning_rate": 0.02}
        train(Plan(env_id, options, steps=240, settings=settings, threads=1), f"runs/{name}", validation_episodes=2)
        played[name] = episodes(TNDP.load(f"runs/{name}", device="cpu"), env_id, options)
    live = Live("Trial-v0", agent="edug")
    for arm, success in [(0, 1), (1, 0), (0, 1)]:
        live.tell(arm, success)
    live.save("live.json")
    compare("Trial-v0", ["kg-star"], 6, scenarios=SCENARIOS, out="scenarios")
    scores = json.loads(run_study(STUDY, "study", workers=0).scores.to_json(orient="records"))
    for pattern in ("*.png", "*.pdf", "*.lock", "events.out.*"):
        for path in FOLDER.rglob(pattern):
            path.unlink()
    Path("record.json").write_text(json.dumps({"played": played, "study": scores}, separators=(",", ":")))


if __name__ == "__main__":
    record()
