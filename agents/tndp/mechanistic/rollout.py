"""Episodes to learn from: first labelled by the greedy rule, and then rewarded by the network's own belief."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from bed_agents.acquisition.reweighting import expected_gains, net_of_costs
from bed_agents.tndp.mechanistic.network import ModelNetwork, Outputs
from bed_agents.tndp.training.rollout import Transition, generalised_advantage
from bed_envs.core.costs import or_stop
from bed_envs.core.model import Draws
from bed_envs.core.simulator import Simulator
from bed_envs.core.state import Batch, State, take
from bed_envs.predictors.particles import Particles
from bed_envs.support.seeding import integers, uniform
from bed_envs.tasks.model_task import ModelTask

# A teacher's noise averages out over many states, so it is far smaller than the greedy agent.
TEACHER_PARTICLES, TEACHER_MOVES, TEACHER_DRAWS, TEACHER_DESIGNS = 160, 4, 48, 8
SHARPNESS = 6.0  # of the softmax over the designs' gains, in their deviations
PARAMETER_LABELS = 3  # beside the truth


@dataclass(frozen=True)
class Labels(Batch):
    """What the losses need for one state of each episode."""

    parameters: Tensor  # (B, S, P), draws of the posterior: the truth, and any of the teacher's
    designs: Tensor  # (B, Q, D) or rows (B, Q): those that the teacher valued, or else the one that was taken
    weights: Tensor  # (B, Q), the teacher's preference, or else the advantage
    stops: Tensor  # (B,)
    log_prob: Tensor  # (B,), of the action when it was taken
    value_target: Tensor  # (B,)


class Rollout(NamedTuple):
    """Every state of a batch of episodes, padded alike, and figures for the log."""

    states: State
    labels: Labels
    figures: dict[str, Tensor]


def log_prob_of(network: ModelNetwork, outputs: Outputs, state: State, labels: Labels) -> Tensor:
    """The policy's log probability `(B, Q)` of stopping where the labels do, and else of going on with each design."""
    log_prob = network.log_policy(outputs.policy, state, labels.designs)
    if not network.featuriser.layout.can_stop:
        return log_prob
    stop, go_on = (torch.nn.functional.logsigmoid(sign * outputs.stop)[:, None] for sign in (1, -1))
    return torch.where(labels.stops[:, None], stop, go_on + log_prob)


class Collector:
    """Plays batches of episodes through the simulator."""

    def __init__(self, task: ModelTask, network: ModelNetwork) -> None:
        self.task, self.network, self.settings = task, network, network.featuriser.settings
        self.predictor = network.predictor()
        self.latest: Transition | None = None  # for whoever `on_step` calls

    @torch.no_grad()
    def episodes(self, rng: torch.Generator, follow: float | None, on_step: Callable[[], bool]) -> Rollout | None:
        """One batch, or None if `on_step` stops it. The teacher, unless None, takes the share `follow` of steps."""
        task, settings = self.task, self.settings
        teacher = Particles(task.model, TEACHER_PARTICLES, TEACHER_MOVES, seed=int(integers(rng, 2**31)))
        simulator = Simulator(
            task, task.sample(settings.batch_size, rng), self.predictor if follow is None else teacher
        )
        states, labels, values, rewards = [], [], [], []
        while not simulator.done:
            state, outputs = simulator.state, self.network(simulator.state)
            if follow is None:
                label = self._own_choice(state, outputs, simulator.truth.values, rng)
                design = label.designs[:, 0]
            else:
                assert isinstance(simulator.belief, Draws)
                label = self._teachers_choice(state, outputs, simulator.belief, simulator.truth.values, rng)
                column = label.weights.argmax(1) * (uniform(rng, len(state)) < follow)  # column 0 is the network's
                design = take(label.designs, column[:, None])[:, 0]
            design = design.clamp(-1, 1) if task.layout.continuous else design
            states.append(state.padded(task.layout.horizon))
            labels.append(label)
            values.append(outputs.value * (state.steps_left > 0) * settings.baseline)
            action = or_stop(design, ~label.stops, state) if task.layout.can_stop else design
            rewards.append(simulator.step(action))
            self.latest = Transition(action, rewards[-1], simulator)
            if not on_step():
                return None
        reward, value = torch.stack(rewards).float(), torch.stack(values)
        advantage = generalised_advantage(reward / self._unit(reward), value, settings.gamma, settings.gae_lambda)
        joined = replace(Labels.cat(labels), value_target=(advantage + value).flatten())
        if follow is None:
            joined = replace(joined, weights=advantage.flatten()[:, None])
        figures = {"utility": simulator.scores()["utility"].mean()}
        every = State.cat(states)
        return Rollout(every[every.steps_left > 0], joined[every.steps_left > 0], figures)

    @staticmethod
    def _unit(reward: Tensor) -> Tensor:
        """The size of a return, so that values are of order 1 whatever the utility's units."""
        return reward.abs().sum(0).mean().clamp_min(1e-20)

    def _draw(self, state: State, outputs: Outputs, count: int, rng: torch.Generator) -> Tensor:
        levels = uniform(rng, len(state), count, 1 + self.task.layout.design_dim)
        return self.network.designs(outputs.policy, state, levels)

    def _own_choice(self, state: State, outputs: Outputs, truth: Tensor, rng: torch.Generator) -> Labels:
        stops = (uniform(rng, len(state)) < outputs.stop.sigmoid()) & self.task.layout.can_stop
        zero = torch.zeros_like(outputs.value)
        labels = Labels(truth[:, None], self._draw(state, outputs, 1, rng), zero[:, None], stops, zero, zero)
        return replace(labels, log_prob=log_prob_of(self.network, outputs, state, labels)[:, 0])

    def _teachers_choice(
        self, state: State, outputs: Outputs, draws: Draws, truth: Tensor, rng: torch.Generator
    ) -> Labels:
        """Value the network's own draws beside the task's proposals, so that it can learn to beat both."""
        task, own = self.task, self._draw(state, outputs, TEACHER_DESIGNS, rng)
        if task.layout.continuous:
            sources = draws.thinned(TEACHER_DESIGNS, 0.75).flatten(0, 1)  # as one problem's, so that none are shared
            designs = torch.cat([own, task.propose(sources[None], rng).reshape(own.shape)], 1)
            x = designs.clamp(-1, 1)
        else:
            merit = uniform(rng, *state.action_mask.shape) + state.action_mask
            rows = merit.topk(min(TEACHER_DESIGNS, merit.shape[1])).indices
            designs = torch.cat([own, rows.where(state.action_mask.gather(1, rows), own[:, :1])], 1)
            x = take(state.candidates, designs)
        points = draws.thinned(TEACHER_DRAWS)
        gains = expected_gains(task.model, points, task.utility.valuation(points, draws), x)
        net = net_of_costs(task, state, x, gains, task.layout.price).clamp_min(-1e30)
        best = net.amax(1, keepdim=True)
        weights = (SHARPNESS * (net - best) / gains.std(1, keepdim=True).clamp_min(1e-20)).clamp_min(-30).softmax(1)
        stops, zero = (best[:, 0] <= 0) & task.layout.can_stop, torch.zeros_like(outputs.value)
        parameters = torch.cat([truth[:, None], draws.thinned(PARAMETER_LABELS)], 1)
        return Labels(parameters, designs, weights, stops, zero, zero)
