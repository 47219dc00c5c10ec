"""Perimetry: map an eye's sensitivity at 52 places from 40 yes/no answers, with a prior learned from past eyes."""

import torch
from torch.distributions import Bernoulli

from bed_envs import ModelTask, register_task

ROWS = {21: 9, 15: 15, 9: 21, 3: 27, -3: 27, -9: 21, -15: 15, -21: 9}  # of the 24-2 grid: y, and its reach in degrees
PLACES = [(x, y) for y, reach in ROWS.items() for x in range(-reach, min(reach, 21) + 1, 6) if (x, abs(y)) != (15, 3)]
LEVELS = (4, 10, 16, 20, 24, 27, 30, 33)  # dB; a higher one is dimmer


def made_up_eyes(count: int = 2000) -> torch.Tensor:
    """Sensitivities `(count, 52)` in dB: a hill of vision, less a loss around one place that is often slight."""
    rng, places = torch.Generator().manual_seed(0), torch.tensor(PLACES, dtype=torch.float32)
    overall, depth, size, *noise = torch.randn(55, count, 1, generator=rng, dtype=torch.float32)
    distances = torch.cdist(places[torch.randint(52, (count,), generator=rng)], places)
    loss = 40 * (2 * depth - 1).sigmoid() * torch.exp(-((distances / (14 * (0.3 * size).exp())) ** 2))
    return (33 - 0.25 * places.norm(dim=1) + 2 * overall - loss + torch.cat(noise, 1)).clamp(0, 40)


def seen(eye: dict[str, torch.Tensor], stimulus: torch.Tensor) -> Bernoulli:
    """Whether the patient sees a `stimulus (..., 2)`, which is a place's number and a level."""
    sensitivity = eye["field"].take_along_dim(stimulus[..., :1].long(), -1)[..., 0]
    return Bernoulli(0.03 + 0.94 * torch.special.ndtr((sensitivity - stimulus[..., 1]) / 2))


def perimetry(past: torch.Tensor | None = None, new: torch.Tensor | None = None, **options: object) -> ModelTask:
    """The prior is learned from the `past` fields `(N, 52)`. Agents are scored on `new` ones, or on a fifth of them."""
    table = {"field": made_up_eyes() if past is None else past}
    stimuli = [(place, level) for place in range(len(PLACES)) for level in LEVELS]
    terms = {"candidates": stimuli, "repeats": True, "horizon": 40, "held_out": 0.2 if new is None else {"field": new}}
    return ModelTask(table, seen, estimate=lambda eye: eye["field"], **terms | options)


register_task("Perimetry-v0", perimetry)
