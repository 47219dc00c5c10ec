"""A network's prediction head as the predictor of an env, or of a decision."""

from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor

from bed_agents.tndp.compatibility import another_model
from bed_agents.tndp.model.network import Network
from bed_agents.tndp.tokens.paper import PaperReader
from bed_envs.core.model import Draws
from bed_envs.core.prior import Prior
from bed_envs.core.state import Belief, State
from bed_envs.core.task import Brief
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import sobol
from bed_envs.tasks.model_task import ModelTask
from bed_envs.utilities.parameters import Information

DRAWS_EACH = 32


class NeuralPredictor:
    """It follows the network, so train only between episodes.

    Attributes:
        gives_forecast: it predicts each decision's payoff, or the quantities to estimate.
        gives_draws: it predicts a model's parameters, and the decision is made from those.
    """

    label = "TNDP"
    _density = True  # at the draws; it is slow, and only information needs it
    _priors: tuple[Prior, Prior] | None = (
        None  # the listed rows that the head predicts, and the prior learned from them
    )

    def __init__(self, network: Network, card: Mapping[str, Any] | None = None) -> None:
        self.network, self.card = network, card
        self.gives_forecast = network.labels is not None
        self.gives_draws = network.settings.head == "parameters"
        if network.prior is not None:
            noise = torch.special.ndtri(sobol(DRAWS_EACH // 2, len(network.prior.centre))).float()
            self._noise = torch.cat([noise, -noise])

    def adopt(self, task: Brief) -> Self:
        """The predictor for a task. One that the head was not made for is refused."""
        reason = self.card and self.network.settings.head != "outcomes" and another_model(self.card, task)
        if reason:
            raise BedError(f"This TNDP's head can't be the predictor of {task.env_id}: {reason}.")
        if self.network.settings.hints and self.network.reader.task is None:
            self.network.reader.serve(task)
        self.network.recentre(task)
        adopted = copy(self)
        adopted._density = isinstance(task.utility, Information)
        if isinstance(task, ModelTask) and task.learns_prior and self.network.prior is not None:
            adopted._priors = self._other_reading(task, len(self.network.prior.centre))
        return adopted

    @torch.no_grad()
    def __call__(self, state: State, targets: Tensor | None = None) -> Belief:
        """The belief about `targets (B, M, D)`, the decision's numbers or the parameters, on the state's device."""
        if self.gives_draws:
            return self.draws(state)
        here, network = self._placed(state), self.network
        if isinstance(network.reader, PaperReader) and targets is not None:
            asked = targets.to(here.history_x.device)
            parts = (asked[:, :0], asked) if network.reader.layout.ranks else (asked, asked[:, :0])
            return network.in_chunks(network.reader.read_at(here, *parts)).belief.to(targets.device)
        if not self.gives_forecast and targets is not None and targets.shape != state.candidates.shape:
            raise BedError("A TNDP with summed tokens predicts only the rows of its pool.")
        return network.read(here, whole=not self.gives_forecast)[1].belief.to(state.history_x.device)

    @torch.no_grad()
    def draws(self, state: State) -> Draws:
        """The belief about a model's parameters, on the state's device."""
        if self.network.prior is None:
            raise BedError("This TNDP predicts no parameters. Use one that was trained on this model.")
        return self.draws_of(self.network.read(self._placed(state))[1].summary).to(state.history_x.device)

    def draws_of(self, summary: Tensor) -> Draws:
        """Fixed quasi-random draws of each component of the mixture, with its share."""
        network, posterior = self.network, self.network.posterior(summary)
        assert network.prior is not None
        low, high = (network.prior.centre + reach * network.prior.spread for reach in (-7, 7))
        points = posterior.placed(self._noise.to(summary.device)).clamp(low, high).flatten(1, 2)
        weights = posterior.log_shares.exp().repeat_interleave(DRAWS_EACH, 1) / DRAWS_EACH
        log_posterior = network.log_posterior(posterior, points) if self._density else weights.log()
        if self._priors is not None:
            listed, learned = self._priors
            log_posterior = log_posterior - listed.log_density(points).clamp_min(listed.floor)
            scores = learned.nearest(listed.values(points.flatten(0, 1).cpu()))
            points = scores.unflatten(0, weights.shape).to(summary.device)
            log_posterior = log_posterior + learned.log_density(points)
        return Draws.of(points, weights, log_posterior)

    def _other_reading(self, task: ModelTask, dim: int) -> tuple[Prior, Prior] | None:
        """The two priors, if the head of `dim` coordinates was trained with the task's table enumerated."""
        if self.card is not None and "prior" not in self.card["identity"]:
            return task.stand_in().model.prior, task.model.prior
        if dim != task.model.prior.dim:
            raise BedError(
                "This TNDP's head predicts the rows of a table, and the task has a prior that is learned from it. "
                "To train it further, give ModelTask enumerate_prior=True."
            )
        return None

    def _placed(self, state: State) -> State:
        return state.to(next(self.network.parameters()).device)
