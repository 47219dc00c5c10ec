"""What agents may rely on in a task that is given by a mechanistic model."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bed_envs.core.mechanistic.model import Model
from bed_envs.core.task import Task
from bed_envs.support.seeding import stream


class Mechanistic(Task):
    """A task whose results come from a `Model`, and whose belief is about its parameters. `ModelTask` is one."""

    model: Model
    candidates: Tensor  # (N, D), with no rows in a box
    cheapest_design: Tensor  # (D,)
    harm_function: Callable[[Any, Tensor], Tensor] | None = None  # the user's

    def with_covariates(self, designs: Tensor) -> Tensor:
        """`designs (N, D)` as the model takes them, each for another typical subject: `(N, D + V)`."""
        subjects = self.typical_subjects(len(designs))
        if not subjects.shape[1]:
            return designs
        order = torch.randperm(len(designs), generator=stream(0, "subjects"), device="cpu")
        return torch.cat([designs, subjects[order].to(designs)], 1)

    @abstractmethod
    def propose(self, points: Tensor, rng: torch.Generator) -> Tensor:
        """A point of the action box `(B, S, D)` that is worth trying, for each of the parameters `points (B, S, P)`."""

    @abstractmethod
    def harms(self, points: Tensor, designs: Tensor) -> Tensor:
        """The harm `(B, P, S)` of each of `designs (B, P, D)`, under each of the parameters `points (B or 1, S, P)`."""
