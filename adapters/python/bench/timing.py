"""The models and the clock that the overhead benchmarks share."""

import ctypes
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

Step = Callable[[Tensor, Tensor], object]


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def wide_mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    )


def deep_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in (1, 16), (16, 32), (32, 64), (64, 128):
        layers += nn.Conv2d(inputs, outputs, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))


def transformer(depth: int = 4) -> nn.Module:
    """Seven patches, and 12 small tensors a block."""
    blocks = (nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(depth))
    patches = nn.Flatten(), nn.Unflatten(1, (7, 112)), nn.Linear(112, 32)
    return nn.Sequential(*patches, *blocks, nn.Flatten(), nn.Linear(224, 10))


def steady_allocator() -> None:
    """Stop glibc from returning freed memory, which by the luck of the heap slows any one contestant by a third."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 25)


def seeded(make: Callable[[], nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    return make()


def batches(count: int, size: int, shape: tuple[int, ...] = (1, 28, 28)) -> list[tuple[Tensor, Tensor]]:
    """Ten overlapping classes, so that the loss falls and the gradient stays noisy."""
    generator = torch.Generator().manual_seed(1)
    centres = torch.randn(10, *shape, generator=generator) / 10
    labels = torch.randint(10, (count, size), generator=generator)
    return [(centres[y] + torch.randn(size, *shape, generator=generator), y) for y in labels]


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
