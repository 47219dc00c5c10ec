"""The path under which a stock algorithm's zip from release 0.1.0 pickles its observation space."""

from bed_envs.adapters.observations import ObservationSpace as ObservationSpace
