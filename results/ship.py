"""Turn a run folder into a shipped model: python -m results.ship RUN FOLDER --data TEXT [KEY=VALUE ...]."""

import argparse

from bed_agents import TNDP
from bed_envs.support.commands import parse_options

parser = argparse.ArgumentParser("python -m results.ship", description=__doc__)
parser.add_argument("run")
parser.add_argument("folder", help="agents/weights/NAME to ship it, or results/weights/NAME")
parser.add_argument("variant", nargs="*", help='each keyword of TNDP.pretrained, with its values: space=["svm",5891]')
parser.add_argument("--data", default="synthetic problems of the task", help="what it was trained on")
parser.add_argument("--any", nargs="*", default=[], help="options of the task that may differ from those in training")
arguments = parser.parse_args()
agent = TNDP.load(arguments.run, device="cpu")
agent.card["data"] = arguments.data
for option in arguments.any:
    del agent.card["identity"][option]
    agent.card.pop("fingerprint", None)  # it would tell the option's values apart too
if arguments.variant:
    agent.card["variant"] = parse_options(arguments.variant)
agent.export(arguments.folder)
