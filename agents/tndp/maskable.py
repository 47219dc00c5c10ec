"""The path under which a MaskablePPO zip from release 0.1.0 pickles its policy."""

from bed_agents.tndp.sb3.maskable import MaskableTNDPPolicy as MaskableTNDPPolicy
