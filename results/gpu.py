"""What `make gpu` runs: the CUDA tests, the benchmark and 30 seconds of training, into one JSON file."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bed_envs.support.commands import run_command
from bed_envs.support.devices import resolve_device
from bed_envs.support.errors import BedError
from bed_envs.support.files import to_json, write_atomically

ROOT = Path(__file__).parent.parent
FULL = {"training": "--minutes 0.5 --validation-episodes 0", "evaluation": "--episodes 4000"}
QUICK = {
    "benchmark": "--quick --only envs",
    "training": "--steps 40 --validation-episodes 0 --set batch_size=4 compile=false",
    "evaluation": "--episodes 4",
}


def run(module: str, *arguments: object) -> dict[str, Any]:
    """Run a module in a process of its own, so that a crash leaves the other parts to run."""
    program = f"import sys; from {module} import main; sys.exit(main())"
    start = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT
    )
    print(output := (done.stdout + done.stderr)[-4000:], flush=True)
    return {"status": done.returncode, "seconds": time.monotonic() - start, "output": output}


def measure(arguments: argparse.Namespace) -> int:
    """Write the result file after each part. The status is 1 if any failed."""
    device, out = str(resolve_device(arguments.device)), arguments.out
    if out.exists():
        raise BedError(f"{out} exists. Name a new file.")
    with tempfile.TemporaryDirectory() as scratch:
        bench, model, scores = (Path(scratch, name) for name in ("bench.json", "model", "scores"))
        task, where, preset = "DecisionAL-v0", ["--device", device], ["--preset", "gpu"]
        sizes = QUICK if arguments.quick else FULL
        parts = {
            "tests": ["pytest", "-q", "-k", "cuda", "tests/agents/tndp/test_devices.py"],
            "benchmark": ["bed_train.bench.cli", "--out", bench, *preset, *where],
            "training": ["bed_train.cli", task, "--out", model, *preset, *where],
            "evaluation": ["bed_eval.cli", task, "--agents", model, "--out", scores, *where],
        }
        files = {"benchmark": bench, "training": model / "model.json", "evaluation": scores / "results.json"}
        report: dict[str, Any] = {}
        for name, command in parts.items():
            print(f"== {name}", flush=True)
            report[name] = run(*command, *sizes.get(name, "").split())
            if name in files and files[name].exists():
                report[name]["result"] = json.loads(files[name].read_text())
            write_atomically(out, to_json("bed-envs GPU check", 1, {"device": device, **report}))
    print(f"The results are in {out}")
    return int(any(part["status"] for part in report.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m results.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new JSON file")
    parser.add_argument("--device", default="cuda", help="default: %(default)s")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    sys.exit(run_command(parser, measure, None))
