"""An adaptive test: pass or fail, after as few questions as are worth asking."""

from torch.distributions import Bernoulli, Normal

from bed_agents import Live
from bed_envs import ModelTask, register_task


def answer(ability, difficulty):
    return Bernoulli(logits=1.7 * (ability - difficulty[..., 0]))


items = [step / 10 for step in range(-20, 21)]
decision = {"decisions": ["fail", "pass"], "utility": lambda passes, ability: passes == (ability > 0)}
register_task("Quiz-v0", lambda: ModelTask(Normal(0.0, 1.0), answer, candidates=items, horizon=15, **decision))
live = Live("Quiz-v0", price=0.01)
while (item := live.ask()) is not None:
    live.tell(item, item < 0.8)  # this examinee knows the easier ones
print(live.frame(), live.decide(), sep="\n")
