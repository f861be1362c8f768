"""The processes of a data-parallel run. Each step makes the same few small collective calls on every rank."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

_MESSAGE_BYTES = 1024


class Ranks:
    def __init__(self, group: dist.ProcessGroup | bool, device: Callable[[], torch.device] | None = None) -> None:
        self._may_join = group is not False and dist.is_available()
        self._group = None if isinstance(group, bool) else group
        self._device = device
        self.count, self.index = 1, 0
        self.follow()

    def follow(self) -> None:
        """Join the process group, which may have been made since the last call."""
        if self._may_join and dist.is_initialized():
            self._may_join = False
            self.count, self.index = dist.get_world_size(self._group), dist.get_rank(self._group)

    def _place(self) -> torch.device | str:
        # A backend such as NCCL takes only tensors on its accelerator.
        return "cpu" if self._device is None or "cpu" in dist.get_backend_config(self._group) else self._device()

    def add_up(self, values: Sequence[float]) -> Sequence[float]:
        if self.count == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64, device=self._place())
        dist.all_reduce(tensor, group=self._group)
        return tensor.tolist()

    def share[T](self, value: T) -> T:
        """The first rank's value, of any size."""
        values = [value]
        if self.count > 1:
            dist.broadcast_object_list(values, self._first(), self._group, torch.device(self._place()))
        return values[0]

    def _first(self) -> int:
        return dist.get_process_group_ranks(self._group or dist.group.WORLD)[0]

    def from_first(self, message: str) -> str:
        """The first rank's short message. Its room is fixed, which spares a call to agree on its length."""
        data = bytearray(message.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES))
        tensor = torch.frombuffer(data, dtype=torch.uint8).to(self._place())
        dist.broadcast(tensor, self._first(), group=self._group)
        return bytes(tensor.tolist()).decode(errors="ignore").rstrip()
