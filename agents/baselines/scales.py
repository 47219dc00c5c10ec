"""The units in which a network sees a mechanistic task."""

import torch
from torch import Tensor, nn

from bed_envs.core.model import Mechanistic
from bed_envs.support.seeding import integers, stream, uniform

_DRAWS = 512


class Scales(nn.Module):
    """The means and deviations of random designs and of their results. They are saved with the weights."""

    centre: Tensor  # (D + 1,), with the result last
    spread: Tensor  # (D + 1,)

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(dim + 1))
        self.register_buffer("spread", torch.ones(dim + 1))

    def measure(self, task: Mechanistic) -> None:
        """Take the units from a fixed sample of the task."""
        rng = stream(0, "scales")
        if task.layout.continuous:
            x = task.random_designs(_DRAWS, rng)
        else:
            x = task.candidates[integers(rng, len(task.candidates), _DRAWS)]
        y = task.model.simulate(task.model.prior.sample(_DRAWS, rng), x[:, None], uniform(rng, _DRAWS, 1))
        spread, centre = torch.std_mean(torch.cat([x, y], 1), 0)
        self.centre.copy_(centre)
        self.spread.copy_(torch.where(spread > 0, spread, 1.0))

    def designs(self, x: Tensor) -> Tensor:
        """`x (..., D)`, standardised."""
        return (x - self.centre[:-1]) / self.spread[:-1]

    def natural(self, designs: Tensor) -> Tensor:
        """The inverse of `designs`."""
        return self.centre[:-1] + self.spread[:-1] * designs

    def results(self, y: Tensor) -> Tensor:
        """`y (...)` standardised, and its signed log, which keeps small results apart: `(..., 2)`."""
        standard = ((y - self.centre[-1]) / self.spread[-1]).clamp(-20, 20)
        return torch.stack([standard, (100 * y / self.spread[-1]).asinh() / 5], -1)
