"""Training a TNDP: collect episodes, reward each step by the DUG of the network's own prediction, and update.

This is Algorithm 1 of the paper, whose lines and equations the docstrings name. With `preset="paper"` it is plain
REINFORCE. Beyond the paper it has a value as the baseline, PPO's clipping, a warm-up on random designs, and prices.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from stable_baselines3.common.utils import update_learning_rate
from torch import Tensor

from bed_agents.tndp.encoders.base import Inputs
from bed_agents.tndp.heads.base import Labels
from bed_agents.tndp.heads.rows import Softmax
from bed_agents.tndp.network import Network, Outputs
from bed_agents.tndp.settings import Settings
from bed_agents.tndp.training.optimizers import cosine_rate
from bed_agents.tndp.training.passes import Minibatch, Passes
from bed_agents.tndp.training.ranks import agree, average
from bed_agents.tndp.training.records import (
    Choice,
    Credit,
    Feedback,
    Rollout,
    Situation,
    Step,
    Transition,
    live_episodes,
    stack_steps,
)
from bed_agents.tndp.training.returns import lambda_returns, standardised
from bed_envs.core.batch import mean_and_deviation, take
from bed_envs.core.charges import Charges
from bed_envs.core.constraints import Constraints
from bed_envs.core.gain import decision_utility_gain, step_reward
from bed_envs.core.simulator import simulate_step
from bed_envs.core.state import Problem, State, Truth
from bed_envs.core.task import Task
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import stream, uniform

OnStep = Callable[[Transition], bool]  # told of each step of a batch; false stops training
_FORCED = 1e6  # a logit that makes its row the first to be drawn


class Trainer:
    """Trains a network on a task's simulator, one batch of episodes at a time.

    An aid or an extension is a subclass that overrides some of these methods, and `parts.make_trainer` combines
    them. No episode stops by choice in training, so that the value head learns what going on is worth everywhere.

    Attributes:
        rng: the random stream of the present batch.
        progress: the share of training, from 0 to 1, at which that batch is.
    """

    learns_from_own_passes: ClassVar[bool] = True  # the rollout's outputs are those that the losses need
    least_advantage: ClassVar[float] = 1e-8  # advantages below this, in the value's tolerance, aren't scaled up

    def __init__(self, task: Task, network: Network, optimizer: torch.optim.Optimizer, settings: Settings) -> None:
        self.task, self.network, self.optimizer, self.settings = task, network, optimizer, settings
        self.charges, self.head = Charges(task), network.prediction_head
        self.head.serve(task)
        self.to_belief = self.head.to_belief(task)
        self.horizon = min(task.layout.horizon, settings.horizon or task.layout.horizon)
        self.passes = Passes(task, network, settings, self.horizon, self.learns_from_own_passes)

    def update(
        self, rng: torch.Generator, progress: float, on_step: OnStep, rate: float | None = None
    ) -> dict[str, Tensor] | None:
        """One turn of the loop (lines 4 to 13). Returns figures for the log, or None if `on_step` stopped it."""
        rollout = self.collect(rng, progress, on_step)
        if rollout is None:
            return None
        rate = cosine_rate(self.settings.learning_rate, self.settings.ramp, progress) if rate is None else rate
        update_learning_rate(self.optimizer, rate)
        for _ in range(self.settings.n_epochs):
            for minibatch in self.passes.minibatches(rollout, rng):
                figures = self.backward(minibatch)
                self.optimizer.step()
        figures["learning_rate"] = torch.tensor(rate, dtype=torch.float64, device="cpu")
        return {f"train/{name}": value for name, value in figures.items()}

    # Collecting: lines 4 to 11.

    @torch.no_grad()
    def collect(self, rng: torch.Generator, progress: float, on_step: OnStep) -> Rollout | None:
        """Play a new batch of episodes with the network's own policy."""
        self.rng, self.progress = rng, progress
        state, truth = self.start_batch()
        now = self.assess(state, truth, *self.passes.first(state))
        visits = [self._visit(now)]
        steps: list[Step] = []
        while len(steps) < self.horizon and not self._have_all_ended(now.state):
            choice = self.choose(now)
            actions = self.actions(now, choice)
            later, feedback = self.run(now, actions)
            steps.append(self._step_record(now, choice, feedback))
            if not on_step(Transition(actions[:, 0], feedback[:, 0], later)):
                return None
            now = later
            visits.append(self._visit(now))

        inputs, predictions, labels, is_live = map(list, zip(*visits, strict=True))
        inputs[-1] = self.passes.last_inputs(now.state, now.inputs)
        credit = self.credit(stack_steps(steps), torch.stack(is_live, 1))
        return Rollout(inputs, self.smooth(stack_steps(labels), predictions), credit)

    def _visit(self, now: Situation) -> tuple[Inputs, Any, Labels, Tensor]:
        """All that learning needs of a state: its inputs, the prediction, the labels, and whether it is live."""
        return now.inputs, now.outputs.prediction, self.label(now), live_episodes(now.state)

    def start_batch(self) -> Problem:
        """Line 4: draw the problems, and how often each episode will take a random design."""
        settings, layout = self.settings, self.task.layout
        state, truth = self.task.sample_training(settings.batch_size, self.rng, settings.pool)
        state = Constraints.of(self.task).start(self.with_training_pool(state))
        state = state.but(steps_left=state.steps_left.clamp_max(self.horizon))

        # Episodes differ in their chance of a random design. Some are wholly random, so the head suits other agents.
        mean_chance = 1.0 if self.is_warming_up else settings.explore * max(1 - 1.5 * self.progress, 0.1)
        self.random_chance = uniform(self.rng, settings.batch_size) ** (1 / mean_chance - 1) if mean_chance else None

        self.reward_unit = self.head.utility_unit
        if layout.unknown_scale and layout.ranks:  # so that every problem counts alike
            self.reward_unit = mean_and_deviation(truth.outcomes, state.action_mask)[1]
        return Problem(state, truth)

    def with_training_pool(self, state: State) -> State:
        """The first state with the query set that training uses, which is the task's."""
        return state

    @property
    def is_warming_up(self) -> bool:
        """Whether only the prediction head is learning as yet, from random designs."""
        return self.progress < self.settings.warmup

    def assess(self, state: State, truth: Truth, inputs: Inputs, outputs: Outputs) -> Situation:
        """Add the best decision under the network's own prediction, and its expected utility (Eq. 4)."""
        decision, expected_utility = self.head.decide(self.task.utility, state, self.to_belief(outputs.prediction))
        return Situation(state, truth, inputs, outputs, decision, expected_utility)

    def label(self, now: Situation) -> Labels:
        """What the prediction head should have said."""
        return self.head.labels(self.task, now.state, now.truth, now.inputs)

    def choose(self, now: Situation) -> Choice:
        """Line 6: sample the next design from the policy."""
        return self.sample(now, 1)

    def sample(self, now: Situation, count: int) -> Choice:
        """Draw `count` rows from the policy. Where an episode takes a random one, that is the first."""
        logits = forced = now.outputs.policy.logits
        is_random = self.draw_random_steps()
        if is_random is not None:
            random_row = (uniform(self.rng, *logits.shape) + now.inputs.available).argmax(1, keepdim=True)
            forced = logits.scatter_add(1, random_row, _FORCED * is_random[:, None])
        rows = Softmax(forced).sample(self.rng, count)
        return Choice(rows, take(logits, rows).softmax(1))

    def draw_random_steps(self) -> Tensor | None:
        """Which episodes `(B,)` take a random design at this step, if any may."""
        if self.random_chance is None:
            return None
        return uniform(self.rng, len(self.random_chance)) < self.random_chance

    def actions(self, now: Situation, choice: Choice) -> Tensor:
        """The chosen designs as the simulator takes them: rows `(B, K)` of the pool."""
        return now.inputs.rows.gather(1, choice.designs)

    def run(self, now: Situation, actions: Tensor) -> tuple[Situation, Feedback]:
        """Lines 7 to 10: observe the outcomes of `actions (B, 1)`, add them to the history, and compute the reward."""
        state, cost, observed = simulate_step(self.task, now.state, now.truth, actions[:, 0])
        later = self.assess(state, now.truth, *self.passes.next(state))
        ran, cost = observed.history_mask[:, -1], cost.float()

        priced_cost, harm = self.charges.priced(now.state, cost), self.charges.true_harm(now.truth, observed)
        reward = step_reward(self.gain(now, later) * ran, priced_cost, harm)

        value = later.outputs.value.worth
        goes_on = (state.steps_left > 0) & ((value > 0) | (not self.task.layout.can_stop))
        charge = priced_cost if harm is None else priced_cost + harm
        return later, Feedback(ran, reward, charge, self.duration(now.state, cost), goes_on, value * goes_on)[:, None]

    def duration(self, state: State, cost: Tensor) -> Tensor:
        """How long a step counts for in discounting, `(B,)`: its cost over that of the dearest row."""
        if not self.task.layout.has_costs:
            return torch.ones_like(cost)
        return (cost / state.dearest_cost()[:, 0]).clamp_min(1e-3)

    def gain(self, now: Situation, later: Situation) -> Tensor:
        """Eq. 9: the DUG `(B,)` under the network's own prediction, or the head's estimator of it."""
        estimate = self.head.estimate_gain(now.outputs.prediction, later.outputs.prediction)
        return decision_utility_gain(now.expected_utility, later.expected_utility) if estimate is None else estimate

    def credited_reward(self, now: Situation, choice: Choice, feedback: Feedback) -> Tensor:
        """The reward `(B, K)` that the policy and the value learn from."""
        return feedback.reward

    def _step_record(self, now: Situation, choice: Choice, feedback: Feedback) -> Step:
        value = now.outputs.value
        teaches_acting = (now.state.steps_left[:, None] > 0) & (not self.is_warming_up)
        return Step(
            designs=choice.designs,
            weight=choice.weight * teaches_acting,
            log_prob=now.outputs.policy.log_prob(choice.designs),
            reward=self.credited_reward(now, choice, feedback).float() / self.reward_unit,
            duration=feedback.duration,
            next_value=feedback.next_value,
            goes_on=feedback.goes_on[:, 0],
            value=value.worth,
            value_offset=value.offset,
            value_tolerance=value.tolerance,
        )

    def _have_all_ended(self, state: State) -> bool:
        """Whether budgets have ended every episode on every rank. A GPU would wait for the answer, so it plays on."""
        if self.task.layout.budget is None or not state.steps_left.is_cpu or self.settings.compile:
            return False
        return not agree(float((state.steps_left > 0).any()), state.steps_left.device)

    # Crediting: line 12.

    def smooth(self, labels: Labels, predictions: list[Any]) -> Labels:
        """The episodes' labels `(B, T + 1, ...)`, with less noise where the head knows how."""
        return self.head.smooth_labels(labels, predictions, self.settings.label_lambda)

    def credit(self, steps: Step, is_live: Tensor) -> Credit:
        """What the policy and the value learn in each of the T + 1 states. The last state has no action."""
        advantage, value_target = self.advantages(steps)
        fields = steps.designs, steps.weight, steps.log_prob, advantage, value_target - steps.value_offset
        designs, weight, log_prob, advantage, value_target = (torch.cat([x, 0 * x[:, :1]], 1) for x in fields)
        return Credit(designs, weight, log_prob, advantage, value_target, is_live)

    def advantages(self, steps: Step) -> tuple[Tensor, Tensor]:
        """Each design's advantage `(B, T, K)`, and each state's return `(B, T)`. The paper's advantage is R_t."""
        settings = self.settings
        discount = settings.gamma**steps.duration
        trace = settings.gae_lambda ** steps.duration[..., 0] * steps.goes_on
        returns, state_returns = lambda_returns(steps.reward, steps.next_value, steps.weight, discount, trace)
        is_myopic = self.progress < settings.myopic and settings.gamma > 0
        earned = steps.reward if is_myopic else returns
        advantage = earned - self.baseline(earned, steps, is_myopic)
        if settings.baseline:
            advantage = standardised(advantage / steps.value_tolerance[..., None], steps.weight, self.least_advantage)
        return advantage, state_returns

    def baseline(self, earned: Tensor, steps: Step, is_myopic: bool) -> Tensor | float:
        """What a design was expected to earn: its state's value, which says nothing of an immediate reward."""
        return steps.value[..., None] if self.settings.baseline and not is_myopic else 0.0

    # Updating: line 13.

    def losses(self, outputs: Outputs, labels: Labels, credit: Credit) -> dict[str, Tensor]:
        """Each loss, summed over the states. "loss" is their weighted total, of which the paper has Eq. 7 + Eq. 10."""
        settings, value_head, acted = self.settings, self.network.value_head, credit.weight.sum(1)
        prediction_losses = self.head.losses(outputs.prediction, labels)
        losses = {name: (each * credit.is_live).sum() for name, each in prediction_losses.items()}
        log_prob = outputs.policy.log_prob(credit.designs).where(credit.weight > 0, 0.0)
        losses["policy_loss"] = -(self.policy_objective(log_prob, credit) * credit.weight).sum()
        losses["value_loss"] = (self.value_loss(outputs, credit) * acted).sum()
        losses["entropy"] = (outputs.policy.entropy() * acted).sum()

        entropy_bonus = settings.ent_coef * (1 - self.progress) ** 2 * losses["entropy"]
        total = losses["loss"] + settings.policy_coef * (losses["policy_loss"] - entropy_bonus)
        total = total + settings.vf_coef * losses["value_loss"] + (value_head.stop_loss(outputs.value) * acted).sum()
        return losses | {"loss": total}

    def policy_objective(self, log_prob: Tensor, credit: Credit) -> Tensor:
        """A surrogate `(B, K)` whose sum has the gradient of minus Eq. 10: the advantage times the log probability.

        That is counted from its value when the design was chosen, so the surrogate is 0 in the first minibatch.
        """
        log_ratio = (log_prob - credit.log_prob) * (credit.weight > 0)
        if self.settings.algo == "ppo":
            return clipped_objective(log_ratio.clamp_max(5), credit.advantage, self.settings.clip_range)
        return log_ratio.clamp(-1, 1) * credit.advantage  # leaves a design that earlier minibatches have moved far

    def value_loss(self, outputs: Outputs, credit: Credit) -> Tensor:
        """The error `(B,)` of each state's value, against its return."""
        return self.network.value_head.loss(outputs.value, credit.value_target)

    def backward(self, minibatch: Minibatch) -> dict[str, Tensor]:
        """Leave the clipped gradient of the mean loss in the network, averaged over any ranks. Returns the losses."""
        figures: dict[str, Any] = defaultdict(float)
        self.optimizer.zero_grad()
        for chunk in minibatch.chunks:
            losses = self.losses(*chunk)
            (losses["loss"] / minibatch.n_states).backward()
            for name, value in losses.items():
                figures[name] += value.detach() / minibatch.n_states
        parameters = list(self.network.parameters())
        average([parameter.grad for parameter in parameters if parameter.grad is not None])
        limit = self.settings.max_grad_norm or math.inf
        figures["grad_norm"] = torch.nn.utils.clip_grad_norm_(parameters, limit, foreach=True)
        if not (figures["grad_norm"] + figures["loss"]).isfinite():  # the update's one wait for a GPU
            raise BedError(
                "The loss is not finite, so this update was not applied. "
                "Lower learning_rate, or check the task for outcomes that are huge or NaN."
            )
        return figures

    def compile_now(self) -> None:
        """Run each kind of pass once and learn nothing, so that compiling is over before a budget's clock starts."""
        if not self.passes.is_compiled:
            return
        rng = stream(0, "compiling", device=next(self.network.parameters()).device)
        for progress in (0.0, 1.0):
            rollout = self.collect(rng, progress, lambda _: True)
            assert rollout is not None
            self.backward(next(self.passes.minibatches(rollout, rng)))


def clipped_objective(log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """PPO's pessimistic estimate of the gain, for each action (Schulman et al. 2017, Eq. 7)."""
    ratio = log_ratio.exp()
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip_range, 1 + clip_range) * advantage)
