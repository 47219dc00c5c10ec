"""Redraw the tables and figures in docs/ from the shipped weights. Sections whose data is absent are skipped."""

import argparse
import warnings
from importlib import import_module
from pathlib import Path

from bed_envs.support.commands import keep_heap
from bed_envs.support.errors import MissingExtra, MissingFile
from results import page

_LAST = {"cards": 1}  # it builds on the others
_SCRIPTS = sorted(Path(__file__).parent.glob("[a-z]*.py"), key=lambda path: (_LAST.get(path.stem, 0), path))
SECTIONS = [path.stem for path in _SCRIPTS if "\ndef redraw(" in path.read_text()]

parser = argparse.ArgumentParser("python -m results", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"default: {' '.join(SECTIONS)}")
parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of data sets; see docs/data.md")
parser.add_argument(
    "--resume", action="store_true", help="keep the batches in runs/results; only if the code is the same"
)
arguments = parser.parse_args()
if unknown := set(arguments.sections) - set(SECTIONS):
    parser.error(f"unknown sections: {sorted(unknown)}")
keep_heap()
warnings.filterwarnings("ignore", "Left out|Column")
page.RESUME = arguments.resume
for section in arguments.sections or SECTIONS:
    print(f"== {section}", flush=True)
    try:
        import_module(f"results.{section}").redraw(arguments.data)
    except (MissingFile, MissingExtra) as error:
        print(f"Skipped the rest of {section}: {error}")
