"""TopKHPO-v0."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from bed_envs.core.state import Problem, State
from bed_envs.data import hpob
from bed_envs.support.errors import MissingFile
from bed_envs.support.files import PathLike
from bed_envs.support.seeding import normal
from bed_envs.tasks.measured import Measured


class TopKHPO(Measured):
    """Find the k best hyperparameter settings of a learner on a new data set, in HPO-B (TNDP paper, 6.3).

    `data` is the folder of the official files and `space` a name or an id. Test tasks start from the five predefined
    initial sets, and an evaluation visits each task and set once.
    """

    def __init__(
        self,
        data: PathLike | None = None,
        space: str | int = "rpart",
        split: str = "train",
        k: int = 3,
        recommend: str = "observed",
        horizon: int = 50,
        n_initial: int = 5,
        synthetic: float = 0.2,
    ) -> None:
        if data is None:
            raise MissingFile(f"TopKHPO-v0 needs HPO-B's files. {hpob.ADVICE}")
        folder, number = Path(str(data)).expanduser(), hpob.SPACES.get(str(space).strip().lower(), str(space))
        pools = hpob.read_split(folder, number, split)
        super().__init__(pools, k, recommend, horizon, n_initial, synthetic)
        self.identity, self.n_cases = {"space": number}, 5 * len(pools)
        predefined = split == "test" and n_initial == 5
        self.initial_rows = torch.from_numpy(hpob.read_initial_rows(folder, number, pools)) if predefined else None

    def start(self, rng: torch.Generator, problem: Problem, visit: Tensor) -> Problem:
        """Reveal a predefined set of rows on the test split, and random rows elsewhere."""
        if self.initial_rows is None:
            return super().start(rng, problem, visit)
        state, truth = problem
        return Problem(state.with_rows(self.initial_rows.to(rng.device)[truth.group, visit % 5], truth.outcomes), truth)

    def perturb(self, rng: torch.Generator, state: State) -> State:
        """Stretch and shift each column a little, so that the network can't know a training task by its grid."""
        stretch, shift = 0.1 * normal(rng, 2, len(state), 1, self.layout.design_dim)
        x = 0.5 + (state.candidates - 0.5) * stretch.exp() + shift / 2
        return replace(state, candidates=x * state.action_mask[..., None])
