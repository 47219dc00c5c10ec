"""The TNDP agents behind `make_agent`."""

from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from bed_agents.baselines.pfns4bo import in_unit_cube
from bed_agents.core.agent import Agent, PoolAgent, Unsupported
from bed_agents.core.needs import POOL, RANKING
from bed_agents.core.registry import make_agent
from bed_agents.tndp.pretrained import FOLDER, PREDICTOR_ONLY, find_for
from bed_agents.tndp.sb3.algorithm import TNDP
from bed_envs.core.state import State
from bed_envs.core.task import Brief, Task


def trained(task: Brief, path: str | None = None) -> TNDP:
    """The TNDP at `path`, or the shipped one for the task."""
    return TNDP.load(path or find_for(task, myopic=False), device="cpu").adopt(task)


def myopic(task: Brief) -> TNDP:
    """The shipped TNDP that was trained with gamma 0."""
    return trained(task, str(find_for(task, myopic=True)))


def untrained(task: Brief, path: str | None = None, seed: int = 0) -> TNDP:
    """The control for training: a new `TNDP` with the default settings and this `seed`.

    With `path`, it is the network from which that model started. So it is for the shipped model on a real study,
    which has no problems to train on.
    """
    if path is None and isinstance(task, Task):
        agent = TNDP("TNDPPolicy", None, seed=seed, device="cpu", _init_setup_model=False)
        agent.initialise(task)
        return agent
    agent = trained(task, path)
    units = dict(agent.policy.named_buffers())
    agent._setup_model()
    agent.policy.load_state_dict(units, strict=False)
    return agent.adopt(task)


def with_random_designs(task: Brief, path: str | None = None) -> Agent:
    """Random designs, and a TNDP's prediction head for the decision."""
    agent: Agent = make_agent("random", task)
    agent.predictor = trained(task, path).predictor
    return agent


class OwnPFN(PoolAgent):
    """`pfn-pi`: this project's network, trained as a predictor alone on TopKMixed-v0. It is not PFNs4BO."""

    needs = (POOL, RANKING)

    def __init__(self, task: Brief) -> None:
        model = TNDP.load(FOLDER / PREDICTOR_ONLY, device="cpu")
        self.network, self.width = model.predictor, model.card["layout"]["design_dim"]
        if task.layout.design_dim > self.width:
            raise Unsupported(f"pfn-pi needs at most {self.width} columns, and this task has {task.layout.design_dim}.")

    def score(self, state: State) -> Tensor:
        """The z-score `(B, N)` whose normal cdf is the probability of beating the best result."""
        assert self.network is not None
        unit, extra = in_unit_cube(state), (0, self.width - state.candidates.shape[2])
        unit = replace(unit, candidates=pad(unit.candidates, extra), history_x=pad(unit.history_x, extra))
        belief = self.network(unit, unit.candidates)
        return (belief.mean - state.kth_best(1)) / belief.var.sqrt()
