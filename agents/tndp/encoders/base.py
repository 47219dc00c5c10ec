"""What every encoder takes (`Inputs`), gives (`Encoding`) and must do (`Encoder`).

Shapes: B states of E episodes, C history slots, Q queries of which P are rows of the pool, and W the width.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from bed_agents.tndp.encoders.attention import Attention
from bed_agents.tndp.encoders.circumstances import Circumstances
from bed_agents.tndp.encoders.scales import Scales
from bed_agents.tndp.settings import Architecture
from bed_envs.core.batch import Batch
from bed_envs.core.charges import price_of
from bed_envs.core.layout import Layout
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.errors import BedError

_PER_EPISODE = ("history", "outcomes", "queries", "context")
_PER_RESULT = ("history", "outcomes", "mask")
_HISTORY_FIELDS = ("history_x", "history_y", "history_mask", "exact_y")
_PER_QUERY = ("queries", "outcome_centre", "outcome_scale", "rule_logits")


@dataclass(frozen=True)
class Inputs(Batch):
    """The features of B states, which need no gradient. The Q queries are any targets, and then P rows of the pool.

    In the paper's words, `history` and `outcomes` are the context set, `queries` the prediction and query sets, and
    `context` and `clock` the global information. The states of one episode may share the first four fields, which then
    have E < B rows.
    """

    history: Tensor  # (E, C, F), features of the designs that were run
    outcomes: Tensor  # (E, C, R), features of their results
    queries: Tensor  # (E, Q, F)
    context: Tensor  # (E, G)
    mask: Tensor  # (B, C), which slots of the history hold a result
    clock: Tensor  # (B, K), features of what is left: steps, and any price or budget; and any circumstances
    outcome_centre: Tensor  # (B, Q), from where a query's outcome is predicted
    outcome_scale: Tensor  # (B, Q), and in what unit
    rule_logits: Tensor  # (B, Q), of a fixed rule that the policy adds its own logits to; 0 if there is none
    rows: Tensor  # (B, P), the queries' row numbers in the pool
    available: Tensor  # (B, P), which of them may be picked

    def padded(self, capacity: int) -> Self:
        """The same inputs, with masked history slots added up to `capacity`."""
        return self.but(**{name: _with_slots(getattr(self, name), capacity) for name in _PER_RESULT})

    def of_queries(self, queries: slice) -> Self:
        """The same states with some of their queries, which are all taken as available."""
        part = self.but(**{name: getattr(self, name)[:, queries] for name in _PER_QUERY})
        return part.but(available=torch.ones_like(part.rule_logits, dtype=torch.bool))


def join_steps(steps: Sequence[Inputs], episodes: Tensor | slice, share_history: bool) -> Inputs:
    """The inputs of some `episodes` over several steps as one batch, episode by episode.

    With `share_history`, all of an episode's states read the last step's history, each through its own mask.
    """
    last, fields = steps[-1], {}
    for name, value in vars(last).items():
        if share_history and name in _PER_EPISODE:
            fields[name] = value[episodes]
            continue
        parts = [getattr(step, name) for step in steps]
        if name in _PER_RESULT:
            parts = [_with_slots(part, last.mask.shape[1]) for part in parts]
        fields[name] = torch.stack(parts, 1)[episodes].flatten(0, 1)
    return type(last)(**fields)


def _with_slots(part: Tensor, capacity: int) -> Tensor:
    missing = max(capacity - part.shape[1], 0)
    return pad(part, (0, 0) * (part.dim() - 2) + (0, missing))


@dataclass(frozen=True)
class Encoding:
    """The vectors that an encoder gives the heads (the paper's lambda)."""

    summary: Tensor  # (B, W), of the whole state
    results: Tensor  # (E, C, W), one for each slot of the history
    queries: Tensor  # (E, Q, W), one for each query
    logit_bias: Tensor | float = 0.0  # (B, Q), `Inputs.rule_logits` times a learned weight
    design_units: Scales | None = None  # in which `Inputs.history` holds the designs, if they are standardised

    def queries_given_history(self) -> Tensor:
        """A vector `(B, Q, W)` for each query that also holds what the results say, as attention's do already."""
        return self.queries


class RunningEncoding(Protocol):
    """Encodes a batch of episodes step by step, at the cost of the newest result alone."""

    def __call__(self, state: State) -> tuple[Inputs, Encoding]:
        """The inputs, which may lack the history, and the encoding of the states one step on.

        There may be K successors of each episode, of which the first is the one that goes on.
        """


class Encoder(nn.Module, ABC):
    """Reads a `State` into `Inputs`, and encodes those for the heads. A subclass gives `read` and `forward`.

    The two are apart so that training can read a state once, and encode it in every epoch.

    Attributes:
        layout: the task that the weights were made for, with the k and any one price of the task that they now serve.
        task: that task itself, if `consults_task`.
        summary_width: the size of `Encoding.summary`; `result_width` and `query_width` are those of the others.
        shares_history: a result's vector never changes, so the states of an episode can share it.
    """

    has_units: ClassVar[bool] = True  # `measure` has work to do
    follows_rule: ClassVar[bool] = False  # its inputs hold a rule that the untrained network follows
    has_query_tokens: ClassVar[bool] = False  # each query passes through attention, and sees no other query
    value_depth: ClassVar[int] = 2  # layers that the value head needs after it
    shares_history = False
    attention: Attention | None
    task: Brief | None = None
    origin: Tensor  # (R,) in float64: a typical result, from which results are counted if float32 would blur them

    def __init__(self, layout: Layout, settings: Architecture) -> None:
        super().__init__()
        self.layout, self.attention = layout, None
        self.price_range = layout.price_range
        self.reads_columns = settings.designs
        self.circumstances = Circumstances(layout, settings.designs)
        self.summary_width = self.result_width = self.query_width = settings.width
        if layout.exact_results:
            self.register_buffer("origin", torch.zeros(math.prod(layout.result_shape), dtype=torch.float64))

    @abstractmethod
    def read(self, state: State, targets: Tensor, whole: bool = True) -> Inputs:
        """The inputs for `targets (B, M, D)` and the pool. Unless `whole`, a shortlist may stand for the pool."""

    @abstractmethod
    def forward(self, inputs: Inputs) -> Encoding:
        """The vectors that the prediction head reads."""

    def with_prediction(self, encoding: Encoding, features: Tensor, inputs: Inputs) -> Encoding:
        """The vectors that the policy and the value read, given `features (B, F)` of the prediction."""
        return encoding

    def read_targets(self, state: State, targets: Tensor) -> Inputs:
        """Inputs whose queries are exactly `targets (B, M, D)`, for predicting their outcomes."""
        if targets.shape != state.candidates.shape:
            raise BedError("A TNDP with this encoder predicts only the rows of its pool.")
        return self.read(state, no_targets(state))

    def point_reader(self, state: State) -> Callable[[Tensor], Inputs]:
        """A function from points `(B, P, D)` of a box to the inputs that have them as the pool."""
        return lambda points: self.read(with_pool(state, points), no_targets(state))

    def running(self, inputs: Inputs) -> RunningEncoding | None:
        """A faster way to encode the states that follow these first ones, if there is one."""
        return None

    def pad_history(self, inputs: Inputs, capacity: int) -> Inputs:
        """The inputs at one shape for all steps, which a compiled network needs."""
        return inputs.padded(capacity)

    def measure(self, state: State) -> None:
        """Take the units of the inputs from states that have just run one random design."""
        self.circumstances.measure(state)
        if self.layout.exact_results:
            self.origin.copy_(state.exact_y[:, -1].mean(0))

    @property
    def consults_task(self) -> bool:
        """Whether acting needs the task itself: here, for its rule on which points of a box are allowed."""
        return self.layout.restricted and self.layout.continuous

    def serve(self, task: Brief) -> None:
        """Prepare to play a task that the weights suit."""
        price = task.layout.price if self.price_range else self.layout.price
        self.layout = replace(self.layout, k=task.layout.k, price=price)
        if self.consults_task:
            self.task = task

    def served_task(self) -> Brief:
        """The task that `serve` was given."""
        if self.task is None:
            raise BedError("These weights consult their task. Use make_agent(path, env) or TNDP.load(path, env).")
        return self.task

    def results_of(self, state: State) -> Tensor:
        """The results as `(B, C, R)` in float32, where R is 1 for a plain number. Exact ones count from `origin`."""
        if not self.layout.exact_results:
            return state.history_y if state.history_y.dim() == 3 else state.history_y[..., None]
        return (state.keeping_digits().exact_y - self.origin).float() * state.history_mask[..., None]

    def clock(self, state: State) -> Tensor:
        """`(B, F)`: the steps left in two forms, any price and share of the budget, and the `circumstances`."""
        steps_left = state.steps_left[:, None]
        parts = [(steps_left / self.layout.horizon).clamp_max(1), 1 / (steps_left + 1), self.price_feature(state)]
        if self.layout.budget is not None:
            parts.append(state.budget_left / max(self.layout.budget, 1e-30))
        return torch.cat([*parts, self.circumstances(state)], 1)

    @property
    def clock_width(self) -> int:
        """How many features `clock` gives."""
        return 2 + bool(self.price_range) + (self.layout.budget is not None) + self.circumstances.width

    def price_feature(self, state: State) -> Tensor:
        """The log price, from -1 to 1 over the range of training: `(B, 1)`, or `(B, 0)` if it never varied."""
        if self.price_range is None:
            return state.context[:, :0]
        low, high = (math.log(end) for end in self.price_range)
        return (2 * price_of(self.layout, state).log() - low - high) / (high - low)


def no_targets(state: State) -> Tensor:
    """An empty set of targets, `(B, 0, D)`."""
    return state.candidates[:, :0]


def with_pool(state: State, designs: Tensor) -> State:
    """The state with `designs (B, P, D)` as its pool, all available."""
    return state.but(candidates=designs, action_mask=torch.ones_like(designs[..., 0], dtype=torch.bool))


def newest_result(state: State) -> State:
    """The state with only the last slot of its history."""
    return state.but(**{name: getattr(state, name)[:, -1:] for name in _HISTORY_FIELDS})


def every_row(state: State) -> Tensor:
    """The numbers `(B, N)` of the pool's rows."""
    return torch.arange(state.action_mask.shape[1], device=state.action_mask.device).expand_as(state.action_mask)


def mlp(inputs: int, width: int, outputs: int, depth: int = 2, kind: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """A multi-layer perceptron: `depth` linear layers, with an activation of the given `kind` between them."""
    sizes = [inputs, *[width] * (depth - 1), outputs]
    layers: list[nn.Module] = []
    for before, after in pairwise(sizes):
        layers += [nn.Linear(before, after), kind()]
    return nn.Sequential(*layers[:-1])
