"""The value of information: is a trial worth its price, and of what size, before adopting a treatment?"""

from torch.distributions import Normal

from bed_agents import Live
from bed_envs import ModelTask, register_task


def estimate(benefit, patients):
    return Normal(benefit, 10 / patients[..., 0].sqrt())


trials = {"candidates": [25, 100, 400], "cost": lambda patients: 50 + patients[..., 0], "horizon": 1}
decision = {"decisions": ["keep", "adopt"], "utility": lambda adopts, benefit: adopts * benefit}
register_task("Adoption-v0", lambda: ModelTask(Normal(0.2, 1.0), estimate, **trials, **decision))
live = Live("Adoption-v0", price=0.0005)
print(f"A trial of {live.ask()} is expected to gain {live.worth():.3f} more than it costs.")
live.tell(live.ask(), -0.9)
print(live.decide(), live.posterior(), sep="\n")
