"""Collecting episodes from the simulator, without gradients and without leaving the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from bed_agents.tndp.model.acting import permitted
from bed_agents.tndp.model.mixture import Mixture
from bed_agents.tndp.model.network import Network, Outputs
from bed_agents.tndp.model.predictor import NeuralPredictor
from bed_agents.tndp.storage.outlook import OutlookReader
from bed_agents.tndp.tokens.base import Inputs
from bed_agents.tndp.training.credit import backed_up, blended, standardised
from bed_agents.tndp.training.labels import Labels, random_designs, to_predict
from bed_agents.tndp.training.looking import Following, Reading
from bed_agents.tndp.training.ranks import agree
from bed_agents.tndp.training.teacher import Teacher
from bed_envs.core.costs import funded, price_of
from bed_envs.core.simulator import advance
from bed_envs.core.state import Batch, Problem, State, Truth, mean_and_deviation, take
from bed_envs.core.task import Task
from bed_envs.support.memory import LastCall
from bed_envs.support.seeding import uniform

Stacked = TypeVar("Stacked", bound=Batch)
_LEAST_IN_A_BOX = 0.03  # the least advantage that matters, as a share of `Outputs.error`
_OUTSIDE = 2.0  # the advantage that a point loses for each unit outside the box


class Rollout(NamedTuple):
    """The T + 1 states of a batch of episodes: inputs for each step, and labels `(B, T + 1, ...)`."""

    inputs: list[Inputs]
    labels: Labels


class Transition(NamedTuple):
    """The step that a batch has just taken, for logs and callbacks."""

    action: Tensor
    reward: Tensor  # (B,)
    charge: Tensor  # (B,), what was taken off it for price and harm
    goes_on: Tensor  # (B,), whether the agent would take another step if it were playing
    decision: Tensor
    expected_utility: Tensor  # (B,)
    state: State
    truth: Truth


@dataclass(frozen=True)
class _Tried(Batch):
    """The K designs that were tried in one state of each episode. Fields are `(B, K)` unless noted."""

    tried: Tensor  # places among the inputs' rows, or points (B, K, D)
    share: Tensor  # their weights in the state's value; 0 once the episode has ended
    log_prob: Tensor
    reward: Tensor
    later: Tensor  # the value of the state that each led to, which is 0 where the agent would stop there
    length: Tensor  # time is counted in cost, or gamma would count against a run of cheap steps
    goes_on: Tensor  # (B,), after the first of them
    value: Tensor  # (B,), of the state itself
    at_stake: Tensor  # (B,)
    error: Tensor  # (B,)


class Collector:
    """Runs the network's own policy, rewarded by the DUG of its own prediction (Algorithm 1 of the paper).

    Each state is copied for every design that it tries. No episode stops by choice: the value head learns what going
    on is worth, so every update also has the same steps on every rank.
    """

    def __init__(self, task: Task, network: Network, forward: Callable[..., Outputs]) -> None:
        self.task, self.network, self.settings = task, network, network.settings
        self.horizon = min(task.layout.horizon, self.settings.horizon or task.layout.horizon)
        follows = network.reader.is_static and not self.settings.compile
        self.eyes = (Following if follows else Reading)(task, network, forward)
        self.predictor = NeuralPredictor(network).adopt(task)

    @torch.no_grad()
    def episodes(self, rng: torch.Generator, progress: float, on_step: Callable[[Transition], bool]) -> Rollout | None:
        """A new batch at `progress` from 0 to 1 of training, or None if `on_step` stops it."""
        settings, (state, truth) = self.settings, self._draw(rng)
        warming, straying, unit = progress < settings.warmup, self._straying(rng, progress), self._unit(state, truth)
        teacher = Teacher(self.task, rng, 1 - progress / settings.myopic) if settings.taught(progress) else None
        inputs, outputs = self.eyes.start(state)
        worth, copies = self._decide(state, outputs)[1], LastCall(_repeated)
        seen, beliefs, labels = [], [], []
        steps: list[_Tried] = []
        while True:
            seen.append(inputs)
            beliefs.append(outputs.belief)
            labels.append(to_predict(self.task, settings, state, truth, inputs, teacher))
            if len(steps) == self.horizon or self._all_ended(state):
                break
            if teacher is None:
                tried, share = self._choose(rng, state, inputs, outputs, 1 if warming else settings.tries, straying)
                run, credited = tried, None
            else:
                tried, share, credited = teacher.choose(state, outputs.policy)
                run = tried[:, :1]
            count, before, acts = run.shape[1], outputs, (state.steps_left[:, None] > 0) & (not warming)
            action = (inputs.rows.gather(1, run) if run.dim() == 2 else run.clamp(-1, 1)).flatten(0, 1)
            state, charge, length = self._run(_repeated(state, count), copies(truth, count), action)
            expected = inputs.anchor[..., 3].gather(1, run) if settings.hints else None
            inputs, outputs = self.eyes.look(state)
            decision, after = self._decide(state, outputs)
            reward = self._gain(before, outputs, after - worth.repeat_interleave(count), state) - charge
            if expected is not None:  # it has the reward's mean, and none of its noise
                credited = (expected.flatten() * state.history_mask[:, -1] - charge).view(-1, count)
            goes_on = (state.steps_left > 0) & ((outputs.value > 0) | (not self.task.layout.can_stop))
            step = _Tried(
                tried=tried,
                share=share * acts,
                log_prob=before.policy.log_prob(tried),
                reward=(reward.view(-1, count) if credited is None else credited).float() / unit,
                later=(outputs.value * goes_on).view(-1, count),
                length=length.view(-1, count),
                goes_on=goes_on[::count],
                value=before.value,
                at_stake=before.at_stake,
                error=before.error,
            )
            steps.append(step)
            if count > 1:
                state, inputs, outputs = state[::count], inputs[::count], outputs[::count]
            followed = (action, reward, charge, goes_on, decision, after)
            action, reward, charge, goes_on, decision, worth = (part[::count] for part in followed)
            if not on_step(Transition(action, reward, charge, goes_on, decision, worth, state, truth)):
                return None
        seen[-1], joined = self.eyes.finish(state, inputs), _stacked(labels)
        if self.network.labels is not None and not settings.exact_labels:
            values, scatter = blended(joined.values[:, 0], _stacked(beliefs), settings.label_lambda)
            joined = joined.but(values=values, scatter=scatter)
        return Rollout(seen, self._credit(joined, _stacked(steps), progress))

    def _draw(self, rng: torch.Generator) -> Problem:
        state, truth = self.task.sample_training(self.settings.batch_size, rng, self.settings.pool)
        if self.task.layout.continuous and self.network.free_head is not None:  # it needs no sampled pool
            state = state.but(candidates=state.candidates[:, :0], action_mask=state.action_mask[:, :0])
        state = funded(self.task, state)
        return Problem(state.but(steps_left=state.steps_left.clamp_max(self.horizon)), truth)

    def _run(self, state: State, truth: Truth, action: Tensor) -> tuple[State, Tensor, Tensor]:
        """The next state, what the step is charged `(B,)` in price and true harm, and its length `(B,)`."""
        task, layout = self.task, self.task.layout
        after, cost = advance(task, state, truth, action)
        charge, length = price_of(layout, state)[:, 0] * cost.float(), torch.ones_like(cost, dtype=torch.float32)
        if layout.has_harm:
            design = take(state.candidates, action[:, None]) if action.dim() == 1 else action[:, None]
            charge = charge + task.harm(truth, design)[:, 0] * after.history_mask[:, -1]
        if layout.has_costs and action.dim() == 1:
            length = (cost.float() / state.costs.amax(1).clamp_min(1e-30)).clamp_min(1e-3)
        return after, charge, length

    def _straying(self, rng: torch.Generator, progress: float) -> Tensor | None:
        """Each episode's chance `(B,)` of a random step. Some are wholly random, so the head suits other agents too."""
        mean = 1.0 if progress < self.settings.warmup else self.settings.explore * max(1 - 1.5 * progress, 0.1)
        return uniform(rng, self.settings.batch_size) ** (1 / mean - 1) if mean else None

    def _choose(
        self, rng: torch.Generator, state: State, inputs: Inputs, outputs: Outputs, count: int, straying: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The designs to try, the followed one first, and their shares `(B, K)`."""
        policy = outputs.policy
        strays = None if straying is None else uniform(rng, len(state)) < straying
        if isinstance(policy, Mixture):
            points = permitted(self.network, state, lambda number: policy.sample(rng, number), count)
            log_share = torch.zeros_like(points[..., 0])
            if strays is not None:
                points[:, 0] = random_designs(self.task, state, rng).where(strays[:, None], points[:, 0])
                log_share[:, 0] = -30.0 * strays
            return points, log_share.softmax(1)
        logits = policy.logits
        if strays is not None:
            row = (uniform(rng, *logits.shape) + inputs.available).argmax(1, keepdim=True)
            logits = logits.scatter_add(1, row, 1e6 * strays[:, None])
        rows = replace(policy, logits=logits).sample(rng, count)
        return rows, take(policy.logits, rows).softmax(1)

    def _decide(self, state: State, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """The decision under the network's own prediction, and its expected utility `(B,)`."""
        utility, reader, belief = self.task.utility, self.network.reader, outputs.belief
        if isinstance(reader, OutlookReader):
            belief = utility.believe(state, reader.model)
        elif self.settings.head == "parameters":
            belief = self.predictor.draws_of(outputs.summary)
        elif self.settings.head == "outcomes":
            belief = belief[:, : utility.targets(state).shape[1]]
        return utility.decide(state, belief)

    def _gain(self, before: Outputs, after: Outputs, rise: Tensor, state: State) -> Tensor:
        """The DUG `(B K,)`. For payoffs it is the new best less the old best's new payoff, with less noise."""
        if self.settings.head == "payoffs":
            payoffs = after.belief.mean
            kept = before.belief.mean.argmax(1).repeat_interleave(len(after.value) // len(before.value))
            rise = payoffs.amax(1) - payoffs.gather(1, kept[:, None])[:, 0]
        return rise * state.history_mask[:, -1]

    def _credit(self, labels: Labels, steps: _Tried, progress: float) -> Labels:
        """The labels with what the policy and the value should learn. The last state has no action."""
        settings, share, in_a_box = self.settings, steps.share, steps.tried.dim() == 4
        if settings.taught(progress):
            target, advantage = steps.reward[..., 0], torch.ones_like(share)
        else:
            trace = settings.gae_lambda ** steps.length[..., 0] * steps.goes_on
            worth, target = backed_up(steps.reward, steps.later, share, settings.gamma**steps.length, trace)
            advantage = steps.reward if progress < settings.myopic and settings.gamma else worth
            if share.shape[2] > 1:
                advantage = advantage - (share * advantage).sum(2, keepdim=True)
            elif settings.baseline and advantage is worth:
                advantage = advantage - steps.value[..., None]
            if settings.baseline:
                advantage = standardised(
                    advantage / steps.error[..., None], share, _LEAST_IN_A_BOX if in_a_box else 1e-8
                )
            if in_a_box:  # all points outside act alike, so nothing else would bring the policy back
                advantage = advantage - _OUTSIDE * (steps.tried.abs() - 1).clamp(0, 1).sum(3)
        acted = {"tried": steps.tried, "share": share, "log_prob": steps.log_prob}
        acted |= {"advantage": advantage, "value_target": target - steps.at_stake}
        return replace(labels, **{name: torch.cat([part, 0 * part[:, :1]], 1) for name, part in acted.items()})

    def _all_ended(self, state: State) -> bool:
        """Whether budgets have ended every episode on every rank. A GPU would wait for the answer, so it plays on."""
        ended = state.steps_left <= 0
        if self.task.layout.budget is None or not ended.is_cpu or self.settings.compile:
            return False
        return not agree(float(not ended.all()), ended.device)

    def _unit(self, state: State, truth: Truth) -> Tensor | float:
        """Rewards in the outcomes' own units are divided by their spread, so that every problem counts alike."""
        if not (self.task.layout.unknown_scale and self.task.layout.ranks):
            return self.network.unit
        return mean_and_deviation(truth.outcomes, state.action_mask)[1]


def _repeated(batch: Stacked, count: int) -> Stacked:
    """Each row `count` times over."""
    if count == 1:
        return batch
    return batch.map(lambda part: part[:, None].expand(-1, count, *part.shape[1:]).flatten(0, 1))


def _stacked(steps: Sequence[Stacked]) -> Stacked:
    """Steps `(B, ...)` as `(B, T, ...)`."""
    return type(steps[0])(**{name: torch.stack([vars(step)[name] for step in steps], 1) for name in vars(steps[0])})
