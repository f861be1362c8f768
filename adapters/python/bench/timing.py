"""The clock that the overhead benchmarks share."""

import ctypes
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

Step = Callable[[Tensor, Tensor], object]


def steady_allocator() -> None:
    """Stop glibc from returning freed memory, which by the luck of the heap slows any one contestant by a third."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 25)


def seeded(make: Callable[[], nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    return make()


def cpu_seconds() -> float:
    """The CPU time of this process and its running children, which holds up on a busy Linux machine."""
    children = [pid for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split()]
    threads = [file for pid in children for file in Path("/proc", pid, "task").glob("*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in threads) / 1e9 + time.process_time()


def wall_seconds() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


CLOCKS = {"wall": wall_seconds, "cpu": cpu_seconds}


def race(steps: Mapping[str, Step], data: list[tuple[Tensor, Tensor]], count: int, clock: str) -> dict[str, float]:
    """Seconds a step for each contestant, over count steps that they take in turns."""
    totals, now, turn = dict.fromkeys(steps, 0.0), CLOCKS[clock], max(1, count // 20)
    for first in range(0, count, turn):
        for name, step in steps.items():
            start = now()
            for k in range(first, min(first + turn, count)):
                step(*data[k % len(data)])
            totals[name] += (now() - start) / count
    return totals
