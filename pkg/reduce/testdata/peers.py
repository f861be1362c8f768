"""Times NumPy and PyTorch on the job of Batch.Finish: the mean gradient, its squared norm and the mean squared norm.

It reads lines of "rows width dtype" and answers each with the least seconds that NumPy and PyTorch took. Each gets
the fastest of several spellings, and accumulates in the gradients' own type, which is less exact than estune.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[np.floating]


def least_seconds(job: Callable[[], object], values: int) -> float:
    """Returns the best of several timings, each long enough for the clock."""
    calls = max(1, 300_000 // values)
    job()
    times: list[float] = []
    while len(times) < 3 or sum(times) * calls < 0.1:
        start = time.perf_counter()
        for _ in range(calls):
            job()
        times.append((time.perf_counter() - start) / calls)
    return min(times)


def measure(rows: int, width: int, dtype: str) -> tuple[float, float]:
    """Returns the seconds of NumPy and of PyTorch."""
    grads: Array = np.full((rows, width), 0.5, dtype)
    share: Array = np.full(rows, 1 / rows, dtype)
    mean: Array = np.empty(width, dtype)
    flat = grads.reshape(-1)
    t_grads, t_share, t_mean, t_flat = (torch.from_numpy(a) for a in (grads, share, mean, flat))
    with_numpy: list[Callable[[], object]] = [
        lambda: (share.dot(grads, out=mean), mean.dot(mean), flat.dot(flat) / rows),
        lambda: (grads.mean(0, out=mean), mean.dot(mean), np.einsum("ij,ij->", grads, grads) / rows),
    ]
    with_torch: list[Callable[[], object]] = [
        lambda: (torch.mv(t_grads.T, t_share, out=t_mean), t_mean.dot(t_mean), t_flat.dot(t_flat)),
        lambda: (torch.mean(t_grads, 0, out=t_mean), t_mean.dot(t_mean), torch.linalg.vector_norm(t_grads, dim=1)),
    ]
    seconds = []
    for jobs in with_numpy, with_torch:
        seconds.append(min(least_seconds(job, grads.size) for job in jobs))
        time.sleep(0.15)  # Their threads spin for a while, which would slow whoever comes next.
    return seconds[0], seconds[1]


for line in sys.stdin:
    n, d, name = line.split()
    print(*measure(int(n), int(d), name), flush=True)
