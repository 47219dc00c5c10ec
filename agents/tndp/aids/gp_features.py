"""The aid `gp_features`: the network is told what the task's GP believes, and learns to correct it."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from bed_agents.tndp.encoders.arms import ArmInputs, ComparingArms, nearest_open
from bed_agents.tndp.encoders.base import Encoder, Encoding, Inputs, every_row, mlp
from bed_agents.tndp.encoders.transformer import FirstGuess, Guesser, TransformerEncoder
from bed_agents.tndp.settings import Settings
from bed_envs.core.layout import Layout
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.core.utility import with_each_arm
from bed_envs.predictors.gaussian.improvement import log_expected_improvement
from bed_envs.predictors.gaussian.model import Surrogate
from bed_envs.predictors.gaussian.posterior import Posterior
from bed_envs.predictors.gaussian.table.model import TableGP, table_model

_LOGIT_SCALE = 8  # below minus this, logits are compressed: hopeless rows keep their order, within a network's reach


class ReadsGP(Encoder):
    """An encoder that holds a GP, and starts as that GP's prediction."""

    follows_rule = True
    gp: Surrogate

    def serve(self, task: Brief) -> None:
        """Prepare to play a task. A table's GP is the task's own, since it knows the columns."""
        super().serve(task)
        if isinstance(self.gp, TableGP):
            self.gp = table_model(task.predictor)


class GPFeatureEncoder(ReadsGP, TransformerEncoder):
    """The paper's encoder, whose queries also carry the GP's posterior.

    An untrained network predicts as the GP does, and picks designs by their expected improvement of the decision.
    """

    n_guess_features = 6

    def __init__(self, layout: Layout, settings: Settings, gp: Surrogate) -> None:
        super().__init__(layout, settings)
        self.gp = gp
        self.log_rule_weight = nn.Parameter(torch.zeros(()))

    def forward(self, inputs: Inputs) -> Encoding:
        """The transformer's encoding, with the GP's rule as a bias on the policy's logits."""
        return replace(super().forward(inputs), logit_bias=self.log_rule_weight.exp() * inputs.rule_logits)

    def guesser(self, state: State) -> Guesser:
        """The GP's view of any queries. It is fitted once, and again with any pending results at their means."""
        guess = partial(self._guess, self.gp.fit(state), state)
        if not (self.layout.delay and state.pending_mask.shape[1]):
            return guess
        believed = state.with_pending_results(self.gp(state, state.pending_x).mean)
        return partial(_with_rule_of, partial(self._guess, self.gp.fit(believed), believed), guess)

    def _guess(self, posterior: Posterior, state: State, queries: Tensor, is_target: Tensor) -> FirstGuess:
        """Sum up a design by the gap that its result must cross to change the decision, and how far it can move it."""
        belief, scale = posterior.marginals(queries), posterior.scale
        sd = (belief.var + belief.noise * (1 - is_target)).sqrt().clamp_min(1e-4 * scale)
        if self.layout.ranks:
            gap, move = belief.mean - state.kth_best(self.layout.k), sd
        else:
            gap, move = self._of_treatments(posterior, state, queries, sd)
        gap, move = gap / scale, (move / scale).clamp_min(1e-4)
        logit = -_LOGIT_SCALE * torch.asinh(-log_expected_improvement(gap, move) / _LOGIT_SCALE)
        features = [
            (belief.mean - posterior.shift) / scale,
            (sd / scale).log(),
            gap,
            (gap / move).asinh(),
            logit / 4,
            belief.noise / (belief.var + belief.noise).clamp_min(1e-30),
        ]
        guess = torch.stack(features, -1).clamp(-10, 10), *posterior.unwarped(belief.mean, sd), logit
        return FirstGuess(*(part.to(queries) for part in guess))

    def _of_treatments(self, posterior: Posterior, state: State, queries: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
        """For the arm that each query moves most: minus its margin from the best other arm, and that move `(B, Q)`."""
        arms = with_each_arm(state.context, self.layout.n_arms)
        mean = posterior.marginals(arms).mean
        move, arm = (posterior.covariance(arms, queries).abs().float() / sd[:, None]).max(1)
        top_two = mean.topk(min(2, mean.shape[1])).values
        best, second = top_two[:, :1], top_two[:, -1:]
        margin = torch.where(mean == best, best - second, best - mean)
        return -margin.gather(1, arm), move


class GPArmEncoder(ReadsGP, ComparingArms):
    """An encoder of arms that reads the GP's posterior in place of the results, and so fits any number of columns.

    A row's distance from x* is the share of its arm's variance there that its result would leave.
    """

    def __init__(self, layout: Layout, settings: Settings, n_prediction_features: int, gp: Surrogate) -> None:
        super().__init__(layout, settings)
        self.gp = gp
        self.read_arm = mlp(2, settings.width, settings.width, settings.embedder_depth, nn.SiLU)
        self.add_planner(settings.width, n_prediction_features)

    def forward(self, inputs: Inputs) -> Encoding:
        """A vector for each arm, from its posterior mean and deviation."""
        arms = self.read_arm(inputs.context.unflatten(1, (self.layout.n_arms, 2)))
        return Encoding(arms.mean(1), arms[:, :0], arms)

    def read(self, state: State, targets: Tensor, whole: bool = True) -> ArmInputs:
        """The inputs for the arms at x*, and for the pool."""
        posterior, arms = self.gp.fit(state), with_each_arm(state.context, self.layout.n_arms)
        belief = posterior.marginals(arms)
        sd = belief.var.sqrt().clamp_min(1e-4 * posterior.scale)
        features = torch.stack([(belief.mean - posterior.shift) / posterior.scale, (sd / posterior.scale).log()], 2)
        centre, scale = posterior.unwarped(belief.mean, sd)
        pool, none = self._describe(posterior, arms, sd, state.candidates), state.context[:, :0]
        return ArmInputs(
            history=state.history_x[..., :0],
            outcomes=state.history_x[..., :0],
            queries=pool,
            context=features.clamp(-10, 10).flatten(1).float(),
            mask=state.history_mask,
            clock=self.clock(state),
            outcome_centre=centre.float(),
            outcome_scale=scale.float(),
            rule_logits=none,
            rows=every_row(state),
            available=state.action_mask,
            nearest_open=nearest_open(pool, state.action_mask),
        )

    def _describe(self, posterior: Posterior, arms: Tensor, sd: Tensor, designs: Tensor) -> Tensor:
        """Each of `designs (B, P, D)` as its distance and its arm, `(B, P, 1 + K)`. The arms' `sd` is `(B, K)`."""
        arm = designs[..., -self.layout.n_arms :]
        if not designs.shape[1]:
            return pad(arm, (1, 0))
        result = posterior.marginals(designs)
        covariance = ((posterior.covariance(arms, designs) / sd[..., None]).mT * arm).sum(2)
        share_left = 1 - covariance.square() / (result.var + result.noise).clamp_min(1e-30)
        return torch.cat([share_left.clamp(0, 1).float()[..., None], arm], 2)


def _with_rule_of(rule: Guesser, guess: Guesser, queries: Tensor, is_target: Tensor) -> FirstGuess:
    """One guess at the queries' outcomes, with the logits of another's `rule`."""
    return guess(queries, is_target)._replace(rule_logits=rule(queries, is_target).rule_logits)
