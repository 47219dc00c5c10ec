"""The stopwatch, and the name of the machine."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch


def clock(device: torch.device | str = "cpu") -> float:
    """The time in seconds, once `device` has finished what it was given."""
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def median_seconds(work: Callable[[], object], budget: float, device: torch.device | None = None) -> float:
    """The median time of `work`, after one call to warm up, over at least two calls and about `budget` seconds."""
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < budget:
        start = clock(device or "cpu")
        work()
        times.append(clock(device or "cpu") - start)
    return statistics.median(times[1:])


def hardware(device: torch.device) -> str:
    """The processor, the threads in use, the GPU if any, and torch's version."""
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    cpu = names[0] if names else platform.processor() or platform.machine()
    return f"{cpu}, {torch.get_num_threads()} of {os.cpu_count()} threads, {gpu}, torch {torch.__version__}"
