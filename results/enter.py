"""Put an agent on the leaderboard: python -m results.enter TASK AGENT [--name NAME] [--data FOLDER]."""

import argparse
from pathlib import Path

from bed_envs.support.errors import check_choice
from results import board, leaderboard, suite

parser = argparse.ArgumentParser("python -m results.enter", description=__doc__)
parser.add_argument("task", help="as the leaderboard names it")
parser.add_argument("agent", help="a name, a run folder or module:factory")
parser.add_argument("--name", help="to show in place of AGENT")
parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of data sets; see docs/data.md")
arguments = parser.parse_args()
check_choice("task", arguments.task, [path.stem for path in board.FOLDER.glob("*.json")])
name = arguments.name or arguments.agent
suite.add_row(arguments.task, f"guest {name}", name, arguments.agent, arguments.data)
leaderboard.redraw(arguments.data)
