"""Joining the other processes of a `torchrun` launch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from bed_envs.support.devices import resolve_device


@contextmanager
def joined(device: str) -> Iterator[tuple[torch.device, bool]]:
    """This process's device, and whether it is the one that writes. Under torchrun, GPUs use NCCL and CPUs gloo."""
    chosen = resolve_device(device)
    if chosen.type == "cuda":  # or a resumed run would drift from an unbroken one
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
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
