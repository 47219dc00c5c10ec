"""Collecting episodes from the simulator, without gradients and without leaving the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from bed_agents.tndp.model.inputs import Featuriser, Inputs
from bed_agents.tndp.model.network import Outputs
from bed_envs.core.costs import funded
from bed_envs.core.simulator import Simulator
from bed_envs.core.state import Batch, Belief, Problem, State, Truth, mean_and_deviation
from bed_envs.core.task import Task
from bed_envs.support.memory import LastCall
from bed_envs.support.seeding import categorical, integers, uniform


@dataclass(frozen=True)
class Labels(Batch):
    """What the losses need for one state of each problem. The hidden outcomes appear here, and never in `Inputs`."""

    values: Tensor  # (B, Q), the true values of the queries
    scatter: Tensor  # (B, Q), the variance of the true values around `values`, when those are exact expectations
    weight: Tensor  # (B, Q), their shares of the likelihood loss
    available: Tensor  # (B, N)
    gain: Tensor  # (B, N), each row's share of the improvement on the top k that the pool holds
    acted: Tensor  # (B,), 1 if an action was taken here; the remaining fields are 0 otherwise
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor


@dataclass(frozen=True)
class Rollout:
    """The states of a batch of episodes, in order, and figures for the log."""

    inputs: list[Inputs]
    labels: list[Labels]
    figures: dict[str, Tensor]


class Transition(NamedTuple):
    """The step that a batch has just taken. An episode has ended once its state has no steps left."""

    action: Tensor  # (B,)
    reward: Tensor  # (B,)
    simulator: Simulator


class Collector:
    """Runs the network's own policy, rewarded by DUG under its own prediction head (Algorithm 1 of the paper)."""

    def __init__(self, task: Task, featuriser: Featuriser, network: Callable[[Inputs], Outputs]) -> None:
        self.task, self.featuriser, self.network, self.settings = task, featuriser, network, featuriser.settings
        self.horizon = min(task.layout.horizon, self.settings.horizon or task.layout.horizon)
        self.progress = 1.0  # of training; the trainer sets it
        self._look = LastCall(self._forward)
        self.latest: Transition | None = None  # for whoever `on_step` calls

    def __call__(self, state: State, targets: Tensor) -> Belief:
        """Serve as the simulator's predictor. The same pass gives the logits for the next action."""
        return self._look(state)[1].belief(slice(targets.shape[1]))

    @torch.no_grad()
    def episodes(self, rng: torch.Generator, myopic: bool, on_step: Callable[[], bool]) -> Rollout | None:
        """One episode for each problem of a new batch, or None if `on_step` stops it."""
        problem = self._draw(self.settings.batch_size, rng)
        simulator = Simulator(self.task, problem, predictor=self)
        inputs, labels, values, rewards = [], [], [], []
        fresh = torch.ones_like(simulator.ended)  # false where the episode had ended before the last step
        for step in range(self.horizon + 1):
            state = simulator.state
            seen, outputs = self._look(state)
            label = self._label(state, problem.truth)
            inputs.append(seen)
            labels.append(replace(label, weight=label.weight * fresh[:, None], gain=label.gain * fresh[:, None]))
            if step < self.horizon:
                fresh = ~simulator.ended
                labels[-1] = self._choose(rng, outputs, labels[-1], fresh)
                values.append(outputs.value * fresh)
                rewards.append(simulator.step(labels[-1].action))
                self.latest = Transition(labels[-1].action, rewards[-1], simulator)
                if not on_step():
                    return None
        reward = torch.stack(rewards)
        labels[:-1] = self._credit(labels[:-1], reward / self._reward_unit(problem), torch.stack(values), myopic)
        return Rollout(inputs, labels, self._figures(simulator, reward))

    def _choose(self, rng: torch.Generator, outputs: Outputs, label: Labels, playing: Tensor) -> Labels:
        """The label with an action drawn from the policy."""
        log_policy = outputs.actions(label.available, self.settings.stop_penalty(self.progress)).log_softmax(1)
        action, acted = categorical(rng, log_policy), label.available.any(1) & playing
        return replace(label, acted=acted.float(), action=action, log_prob=log_policy.gather(1, action[:, None])[:, 0])

    def _credit(
        self, labels: list[Labels], reward: Tensor, value: Tensor, myopic: bool, lengths: Tensor | float = 1.0
    ) -> list[Labels]:
        """The labels with their advantages and value targets, from `reward (T, B)` and `value (T, B)`.

        A step is discounted as `lengths (T, B)` of one.
        """
        settings, value = self.settings, value * self.settings.baseline
        advantage = generalised_advantage(reward.float(), value, settings.gamma**lengths, settings.gae_lambda**lengths)
        target = advantage + value
        if myopic and settings.gamma:
            advantage = reward.float()
        if settings.baseline and self.task.layout.costed:  # a late step has too few episodes to be centred alone
            acted = torch.stack([label.acted for label in labels])
            advantage = (advantage - advantage.sum() / acted.sum()) * acted
            advantage = advantage / ((advantage.square().sum() / acted.sum()).sqrt() + 1e-8)
        elif settings.baseline:
            advantage = advantage - advantage.mean(1, keepdim=True) * (settings.batch_size > 1)
            advantage = advantage / (advantage.square().mean().sqrt() + 1e-8)
        return [replace(label, advantage=advantage[t], value_target=target[t]) for t, label in enumerate(labels)]

    @staticmethod
    def _figures(simulator: Simulator, reward: Tensor) -> dict[str, Tensor]:
        scores = simulator.scores()
        shown: dict[str, Tensor] = {
            name: scores[name].mean() for name in ("utility", "net_utility", "spent") if name in scores
        }
        return {"ep_rew_mean": reward.sum(0).mean(), **shown}

    @torch.no_grad()
    def random_histories(self, rng: torch.Generator) -> Rollout:
        """One state for each problem, after a random number of random designs: enough to fit the predictor alone."""
        state, truth = self._draw(self.settings.batch_size, rng)
        longest = min(self.horizon, state.action_mask.shape[1])
        rows = (uniform(rng, *state.action_mask.shape) + state.action_mask).topk(longest).indices
        steps = integers(rng, longest + 1, len(state), 1)
        skipped = torch.zeros_like(state.action_mask).scatter(
            1, rows, torch.arange(longest, device=rng.device) >= steps
        )
        told = replace(state, action_mask=state.action_mask & ~skipped).with_rows(rows, truth.outcomes)
        available = told.action_mask | (state.action_mask & skipped)
        state = replace(told, action_mask=available, steps_left=state.steps_left - steps[:, 0])
        return Rollout([self._inputs(state)], [self._label(state, truth)], {})

    def _draw(self, size: int, rng: torch.Generator) -> Problem:
        state, truth = self.task.sample_training(size, rng, self.settings.pool)
        state = funded(self.task, state)
        return Problem(replace(state, steps_left=state.steps_left.clamp_max(self.horizon)), truth)

    def _inputs(self, state: State) -> Inputs:
        targets = state.candidates[:, :0] if self.task.layout.ranks else self.task.utility.targets(state)
        inputs = self.featuriser(state, targets, state.candidates)
        return inputs.padded(self.task.layout.n_initial + self.horizon) if self.settings.compile else inputs

    def _forward(self, state: State) -> tuple[Inputs, Outputs]:
        inputs = self._inputs(state)
        # The copies outlive a CUDA graph's next replay, which overwrites its outputs.
        outputs = self.network(inputs)
        stop = None if outputs.stop is None else outputs.stop.clone()
        return inputs, Outputs(*(output.clone() for output in outputs)).with_stop(stop)

    def _label(self, state: State, truth: Truth) -> Labels:
        layout, available = self.task.layout, state.action_mask
        values, weight = truth.outcomes, available / available.sum(1, keepdim=True).clamp_min(1)
        gain = torch.zeros_like(values)
        if not layout.ranks:  # half of the likelihood is on the targets
            values = torch.cat([truth.values, values], 1)
            weight = torch.cat([torch.ones_like(truth.values) / truth.values.shape[1], weight], 1) / 2
        elif self.settings.hindsight_coef:
            gain = (values - state.kth_best(layout.k)).relu() * available
            gain = gain / gain.sum(1, keepdim=True).clamp_min(1e-20)
        if layout.unknown_scale:  # a few nearly equal results make the scale tiny, and one outlier would swamp a batch
            shift, scale = state.outcome_scale()
            values = values.clamp(shift - 6 * scale, shift + 6 * scale)
        scatter, zero = torch.zeros_like(values), torch.zeros_like(values[:, 0])
        if self.settings.exact_labels:
            exact = self.task.predictor(state, torch.cat([self.task.utility.targets(state), state.candidates], 1))
            values, scatter = exact.mean.float(), exact.var.float()
        return Labels(values, scatter, weight, available, gain, zero, zero.long(), zero, zero, zero)

    def _reward_unit(self, problem: Problem) -> Tensor | float:
        """Rewards in the outcomes' own units are divided by their spread, so that every problem counts alike."""
        if not (self.task.layout.unknown_scale and self.task.layout.ranks):
            return 1.0
        return mean_and_deviation(problem.truth.outcomes, problem.state.action_mask)[1][:, 0]


def generalised_advantage(reward: Tensor, value: Tensor, gamma: Tensor | float, gae_lambda: Tensor | float) -> Tensor:
    """GAE `(T, B)` for episodes that end after step T. With zero values and lambda 1 it is the discounted return."""
    errors = reward + gamma * torch.cat([value[1:], torch.zeros_like(value[:1])]) - value
    decay, advantages = gamma * gae_lambda * torch.ones_like(reward), [errors[-1]]
    for step in reversed(range(len(errors) - 1)):
        advantages.append(errors[step] + decay[step] * advantages[-1])
    return torch.stack(advantages[::-1])
