"""Keeping the processes of a `torch.distributed` run in step. In one process, both functions do nothing."""

import torch
import torch.distributed as dist
from torch import Tensor


def agree(value: float, device: torch.device) -> float:
    """The largest of the ranks' values, so that all take the same branch."""
    if not dist.is_initialized():
        return value
    shared = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.item()


def average(tensors: list[Tensor]) -> None:
    """Replace each tensor by its mean over the ranks, in one exchange."""
    if dist.is_initialized():
        joined = torch.cat([tensor.flatten() for tensor in tensors]) / dist.get_world_size()
        dist.all_reduce(joined)
        for tensor, mean in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view_as(tensor))
