"""Joining the other processes of a `torchrun` launch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist

from bed_envs.support.devices import resolve_device


@contextmanager
def joined(device: str) -> Iterator[tuple[torch.device, bool]]:
    """This process's device, and whether it is the one that writes. Under torchrun, GPUs use NCCL and CPUs gloo."""
    chosen = resolve_device(device)
    with _repeatable() if chosen.type == "cuda" else nullcontext(), _in_group(chosen) as place:
        yield place


@contextmanager
def _repeatable() -> Iterator[None]:
    """Deterministic kernels, without which a resumed run would drift from an unbroken one."""
    was_on, only_warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # it is read once, when cuBLAS starts
    torch.use_deterministic_algorithms(True, warn_only=only_warned or not was_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


@contextmanager
def _in_group(chosen: torch.device) -> Iterator[tuple[torch.device, bool]]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield chosen, True
        return
    if chosen.type == "cuda":
        chosen = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(chosen)
    dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
    try:
        yield chosen, dist.get_rank() == 0
    finally:
        dist.destroy_process_group()


def wait_for_all() -> None:
    """Return once every rank has come this far."""
    if dist.is_initialized():
        dist.barrier()
