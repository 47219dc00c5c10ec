"""A user's numbers, in whatever container, as a tensor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bed_envs.support.errors import BedError


def numbers_of(what: str, cells: Any) -> Tensor:
    """A copy of a user's finite numbers on the CPU, in float32 unless they are whole numbers or flags."""
    try:
        array = cells if torch.is_tensor(cells) else np.array(cells)
        array = np.array(array.tolist()) if array.dtype == object else array  # a column whose cells are arrays
        numbers = torch.as_tensor(array, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise BedError(f"{what} must be numbers, or equally long rows of them, not {cells!r:.200}.") from error
    dtype = torch.float32 if numbers.is_floating_point() else torch.bool if numbers.dtype == torch.bool else torch.long
    numbers = numbers.to(dtype, copy=True)
    for place in (~numbers.isfinite()).nonzero()[:1].tolist():
        raise BedError(
            f"{what} must be finite numbers, but has {float(numbers[*place])}{f' at {place}' * bool(place)}."
        )
    return numbers
