"""The TNDP network as a policy for sb3-contrib's MaskablePPO."""

from bed_agents.tndp.sb3.policies import TNDPPolicy
from bed_envs.support.errors import require

require("sb3_contrib", extra="maskable")

from sb3_contrib.common.maskable.distributions import MaskableCategoricalDistribution  # noqa: E402
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy  # noqa: E402


class MaskableTNDPPolicy(TNDPPolicy, MaskableActorCriticPolicy):  # type: ignore[misc]
    """`TNDPPolicy` takes action masks already; MaskablePPO also insists on this base class."""

    __module__ = "bed_agents"
    _distribution_class = MaskableCategoricalDistribution
