"""The processes of a data-parallel run. Each step makes the same two small collective calls on every rank."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    def __init__(self, group: "dist.ProcessGroup | bool", device: torch.device | None = None) -> None:
        is_parallel = group is not False and dist.is_available() and dist.is_initialized()
        self._group = None if isinstance(group, bool) else group
        self._device = device
        self.count = dist.get_world_size(self._group) if is_parallel else 1
        self.index = dist.get_rank(self._group) if is_parallel else 0

    def _tensor(self, values: Sequence[float]) -> Tensor:
        # A backend such as NCCL takes only tensors on its accelerator.
        has_cpu = "cpu" in dist.get_backend_config(self._group)
        return torch.tensor(values, dtype=torch.float64, device="cpu" if has_cpu else self._device)

    def add_up(self, values: Sequence[float]) -> Sequence[float]:
        if self.count == 1:
            return values
        tensor = self._tensor(values)
        dist.all_reduce(tensor, group=self._group)
        return tensor.tolist()

    def from_first(self, values: Sequence[float]) -> Sequence[float]:
        """The first rank's values, bit for bit. Every rank passes equally many."""
        return self.add_up(values if self.index == 0 else [0.0] * len(values))
