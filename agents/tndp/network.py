"""TNDP's network: an encoder, and then a prediction head, a policy head and a value head (Figure 2a of the paper).

`parts.build_network` picks the four parts.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from bed_agents.tndp.encoders.base import Encoder, Encoding, Inputs, no_targets
from bed_agents.tndp.heads.base import PolicyHead, PredictionHead
from bed_agents.tndp.heads.rows import Softmax
from bed_agents.tndp.heads.value import Value, ValueHead
from bed_envs.core.batch import Batch
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.errors import BedError

TOKENS_IN_CACHE = 6_000  # in one pass on a CPU
_GPU_TOKENS = 200 * TOKENS_IN_CACHE
_FEWEST_QUERIES = 512  # in one pass


@dataclass(frozen=True)
class Outputs(Batch):
    """The three heads' outputs for B states."""

    prediction: Any  # as the prediction head defines it
    policy: Any  # a `heads.base.Policy`
    value: Value


class Network(nn.Module):
    """One network that predicts, proposes the next design, and values going on."""

    def __init__(
        self, encoder: Encoder, prediction_head: PredictionHead, policy_head: PolicyHead, value_head: ValueHead
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.prediction_head = prediction_head
        self.policy_head = policy_head
        self.value_head = value_head

    def forward(self, inputs: Inputs) -> Outputs:
        """Encode the inputs, and then run the three heads (Figure 2a)."""
        return self.heads(self.encoder(inputs), inputs)

    def heads(self, encoding: Encoding, inputs: Inputs) -> Outputs:
        """The heads' outputs. An encoder may pass the prediction on to the policy and the value."""
        prediction = self.prediction_head(encoding, inputs)
        encoding = self.encoder.with_prediction(encoding, self.prediction_head.features(prediction, inputs), inputs)
        policy = self.policy_head(encoding, inputs)
        value = self.value_head(encoding, self.prediction_head.expected_loss(prediction))
        return Outputs(prediction, policy, value)

    def read(self, state: State, whole: bool = False) -> tuple[Inputs, Outputs]:
        """The inputs and outputs for acting in states. Unless `whole`, a shortlist may stand for the pool."""
        self.check_columns(state)
        inputs = self.encoder.read(state, no_targets(state), whole)
        return inputs, self.forward_in_chunks(inputs)

    def predict(self, state: State, targets: torch.Tensor | None) -> Any:
        """The prediction head's answer when it is asked about `targets (B, M, D)`."""
        self.check_columns(state)
        return self.prediction_head.answer(self._prediction, self.encoder, state, targets)

    def _prediction(self, inputs: Inputs) -> Any:
        if self.encoder.has_query_tokens:
            return self.forward_in_chunks(inputs).prediction
        return self.prediction_head(self.encoder(inputs), inputs)

    def forward_in_chunks(self, inputs: Inputs) -> Outputs:
        """`forward`, with a transformer's many queries in chunks that fit the cache."""
        n_states, n_slots = inputs.mask.shape
        n_queries = inputs.queries.shape[1]
        n_tokens = TOKENS_IN_CACHE if inputs.mask.is_cpu else _GPU_TOKENS
        size = max(n_tokens // n_states, 4 * n_slots, _FEWEST_QUERIES)
        if not self.encoder.has_query_tokens or n_queries <= size:
            return self(inputs)
        chunks = [self(inputs.of_queries(slice(start, start + size))) for start in range(0, n_queries, size)]
        logits = _join_queries([chunk.policy for chunk in chunks]).logits
        prediction = _join_queries([chunk.prediction for chunk in chunks])
        return Outputs(prediction, Softmax.over(logits, inputs.available), chunks[0].value)

    def serve(self, task: Brief) -> None:
        """Prepare to play a task that the weights suit."""
        self.encoder.serve(task)
        self.prediction_head.serve(task)

    def check_columns(self, state: State) -> None:
        """Refuse designs of another width than the weights read."""
        given, expected = state.history_x.shape[2], self.encoder.layout.n_columns
        if self.encoder.reads_columns and given != expected:
            raise BedError(f"These weights take designs of {expected} columns, not {given}.")


def _join_queries(chunks: list[Any]) -> Any:
    """Batches whose fields are `(B, Q, ...)`, joined along Q."""
    first = chunks[0]
    return type(first)(**{name: torch.cat([getattr(chunk, name) for chunk in chunks], 1) for name in vars(first)})
