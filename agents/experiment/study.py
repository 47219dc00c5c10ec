"""A user's own table as a problem with no truth, and the states that it goes through."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bed_agents.experiment.thrifty import ThriftyTableGP
from bed_envs.core.layout import MAX_HISTORY, Layout
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.data.encoding import Encoding
from bed_envs.support.errors import BedError, check_int
from bed_envs.utilities.best_arm import BestArm
from bed_envs.utilities.ranking import TopPredicted


class Study(Brief):
    """What agents are built for in an `Experiment`. The pool is the table's distinct designs, so replicates pool.

    It has the id and the identity of Table-v0, so that weights trained there fit it.
    """

    env_id = "Table-v0"
    predictor: ThriftyTableGP

    def __init__(
        self,
        x: np.ndarray,
        encoding: Encoding,
        target: np.ndarray | None,
        top: int,
        minimize: bool,
        costed: bool = False,
    ) -> None:
        _, first, design = np.unique(x, axis=0, return_index=True, return_inverse=True)
        self.first_row = np.sort(first)  # designs in the table's own order, so that a tie goes to the earlier row
        self.design_of = np.searchsorted(self.first_row, first)[design.ravel()]
        self.x, self.target = torch.tensor(x), None if target is None else torch.tensor(target)
        self.pool = self.x[self.first_row][None]
        if target is None and top > len(first):
            raise BedError(f"top={top} is above the table's {len(first)} distinct designs. Ask for fewer.")
        self.layout = Layout(
            design_dim=x.shape[1],
            n_candidates=len(first),
            horizon=1,
            n_arms=encoding.n_arms,
            context_dim=0 if target is None else target.shape[1],
            context_is_design=target is not None,
            k=top if target is None else 0,
            unknown_scale=True,
            has_costs=costed,
        )
        self.utility = TopPredicted(top) if target is None else BestArm(encoding.n_arms)
        self.predictor = ThriftyTableGP(n_arms=encoding.n_arms, widths=encoding.widths)
        identity: dict[str, Any] = {"column encoding": encoding.to_dict(), "value of minimize": minimize}
        self.identity = json.loads(json.dumps(identity))

    def state(self, rows: Sequence[int], y: np.ndarray, available: np.ndarray, steps_left: int) -> State:
        """The state after results `y` for table `rows`. `available` marks the designs that may be chosen."""
        check_int("the number of results", len(rows), 0, MAX_HISTORY)
        index = torch.tensor(list(rows), dtype=torch.long)
        state = State.start(self.pool, steps_left, context=self.target, mask=torch.tensor(available)[None])
        designs = torch.tensor(self.design_of)[index]
        return state.with_results(self.x[index][None], torch.tensor(y, dtype=torch.float32)[None], rows=designs[None])

    def believing(self, state: State, rows: Sequence[int]) -> State:
        """The state as if each of `rows` had returned its predicted mean, which steers the next pick elsewhere."""
        if not rows:
            return state
        x, designs = self.x[list(rows)][None], torch.tensor(self.design_of[list(rows)])[None]
        told = state.with_results(x, self.predictor(state, x).mean, rows=designs)
        return replace(told, steps_left=(state.steps_left - len(rows)).clamp_min(1))
