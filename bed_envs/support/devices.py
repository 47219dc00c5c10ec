"""Choosing a torch device."""

from contextlib import AbstractContextManager, nullcontext

import torch

from bed_envs.support.errors import BedError, check_int


def resolve_device(device: torch.device | str) -> torch.device:
    """The device called "cpu", "cuda" or "cuda:N"; "auto" is CUDA where there is one."""
    name = str(device)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    count = torch.cuda.device_count()
    known = ["cpu", *["cuda"] * (count > 0), *(f"cuda:{index}" for index in range(count))]
    if name not in known:
        raise BedError(f"Device {name!r} is not available on this machine. Choose from: auto, {', '.join(known)}.")
    return torch.device(name)


def cpu_by_default() -> AbstractContextManager[object]:
    """A context in which new tensors are on the CPU. Torch's own slows every call, so it is used only if need be."""
    return nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")


def set_threads(threads: int | None) -> None:
    """Limit torch to this many CPU threads; None leaves its own choice."""
    if threads is not None:
        torch.set_num_threads(check_int("threads", threads, 1, 1024))
