"""The path under which a stock algorithm's zip from release 0.1.0 pickles its policy."""

from bed_agents.tndp.sb3.policies import TNDPPolicy as TNDPPolicy
from bed_agents.tndp.sb3.policies import TNDPQPolicy as TNDPQPolicy
