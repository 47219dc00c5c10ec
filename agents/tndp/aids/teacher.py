"""The aid `teacher`: the policy first imitates a small greedy rule on a model's particles."""

import warnings
from typing import Any

import torch
from torch import Tensor

from bed_agents.tndp.heads.base import Labels
from bed_agents.tndp.heads.mixture import Mixture
from bed_agents.tndp.heads.rows import Softmax
from bed_agents.tndp.train import Trainer
from bed_agents.tndp.training.records import Choice, Credit, Feedback, Situation, Step
from bed_envs.core.batch import take
from bed_envs.core.charges import price_of
from bed_envs.core.futures import Shortlist
from bed_envs.core.mechanistic.task import Mechanistic
from bed_envs.core.state import Problem
from bed_envs.predictors.sampled.particles import CollapseWarning, Particles
from bed_envs.support.seeding import integers, uniform
from bed_envs.utilities.reweighting import Resolution, reweighted

# A teacher's noise averages out over many states, so it is far smaller than the agent `edug`.
_PARTICLES, _MOVES, _DETAIL = 160, 4, Resolution(draws=48, results=12)
_DESIGNS = 8  # that the network proposes, and as many again that the task does
_SHARPNESS = 6.0  # of the softmax over the designs' gains, in their deviations
_DRAWS_AS_LABELS = 3  # of the posterior, beside the truth


class Teacher(Trainer):
    """A trainer that imitates the designs with the best EDUG, from the end of `warmup` until `myopic`.

    The teacher values the network's own draws beside the task's proposals, so the network can learn to beat both. It
    takes most of the episodes' steps itself at first, and none at the end.
    """

    learns_from_own_passes = False
    task: Mechanistic  # with a likelihood

    @property
    def is_teaching(self) -> bool:
        """Whether the teacher takes part in the present batch."""
        return self.settings.warmup <= self.progress < self.settings.myopic

    def start_batch(self) -> Problem:
        """Draw the problems, and start particles that follow them."""
        problem = super().start_batch()
        if self.is_teaching:
            self.particles = Particles(self.task.model, _PARTICLES, _MOVES, seed=int(integers(self.rng, 2**31)))
        return problem

    def label(self, now: Situation) -> Labels:
        """Take in the state, and add draws of its posterior to the true parameters."""
        labels = super().label(now)
        if not self.is_teaching:
            return labels
        with warnings.catch_warnings(action="ignore", category=CollapseWarning):  # it is rough on purpose
            self.posterior = self.particles(now.state)
        return labels.but(parameters=torch.cat([labels.parameters, self.posterior.thinned(_DRAWS_AS_LABELS)], 1))

    def choose(self, now: Situation) -> Choice:
        """Candidate designs, weighed by the teacher's preferences, with the one to run first."""
        if not self.is_teaching:
            return super().choose(now)
        designs, points, is_allowed = self._candidates(now)
        utility: Any = self.task.utility
        gains = reweighted(utility, self.posterior, Shortlist.of_points(points), _DETAIL).gains()[:, 0].float()
        spread = gains.std(1, keepdim=True)
        net = gains - price_of(self.task.layout, now.state) * self.task.cost_of(points)
        net = net - self.task.expected_harm(now.state, self.posterior, points)
        net = net.where(is_allowed, net.amin(1, keepdim=True) - 10 * spread)
        self.best_net_gain, best = net.max(1, keepdim=True)
        preference = (_SHARPNESS * (net - self.best_net_gain) / spread.clamp_min(1e-20)).clamp_min(-30).softmax(1)

        teacher_leads = uniform(self.rng, len(net), 1) < 1 - self.progress / self.settings.myopic
        first = best * teacher_leads  # candidate 0 is the network's own
        order = (first + torch.arange(net.shape[1], device=net.device)) % net.shape[1]
        return Choice(take(designs, order), preference.gather(1, order))

    def _candidates(self, now: Situation) -> tuple[Tensor, Tensor, Tensor]:
        """The designs as the policy gives them, as points `(B, K, D)`, and which are allowed `(B, K)`."""
        state, policy = now.state, now.outputs.policy
        own = policy.sample(self.rng, _DESIGNS)
        if isinstance(policy, Mixture):
            sources = self.posterior.thinned(_DESIGNS, 0.75).flatten(0, 1)  # as one problem's, so that none are shared
            designs = torch.cat([own, self.task.propose(sources[None], self.rng).reshape(own.shape)], 1)
            points = state.for_subject(designs.clamp(-1, 1))
            return designs, points, self.task.permits(state, points)
        any_open_row = Softmax(1e3 * state.action_mask)
        rows = torch.cat([own, any_open_row.sample(self.rng, _DESIGNS)], 1)
        return rows, take(state.candidates, rows), state.action_mask.gather(1, rows)

    def run(self, now: Situation, actions: Tensor) -> tuple[Situation, Feedback]:
        """Run only the first of the teacher's candidates."""
        return super().run(now, actions[:, :1] if self.is_teaching else actions)

    def credited_reward(self, now: Situation, choice: Choice, feedback: Feedback) -> Tensor:
        """The best candidate's expected gain less its charges, `(B, 1)`."""
        return self.best_net_gain if self.is_teaching else super().credited_reward(now, choice, feedback)

    def advantages(self, steps: Step) -> tuple[Tensor, Tensor]:
        """Imitation needs no advantage, and the value learns the teacher's one-step gain."""
        return (torch.ones_like(steps.weight), steps.reward[..., 0]) if self.is_teaching else super().advantages(steps)

    def policy_objective(self, log_prob: Tensor, credit: Credit) -> Tensor:
        """The candidates' log probabilities, which their weights turn into a cross-entropy."""
        return log_prob if self.is_teaching else super().policy_objective(log_prob, credit)
