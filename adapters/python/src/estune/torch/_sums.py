"""Brings a step's numbers from the device in one transfer."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from estune.torch._vectors import real


class Sums:
    """Named sums of numbers that may still be on their device."""

    def __init__(self, *, is_queued: bool = False) -> None:
        self._is_queued = is_queued
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._waiting: list[tuple[str, Tensor, float]] = []
        self._sent: Tensor | None = None
        self._arrival: torch.cuda.Event | None = None
        self.carried: Tensor | None = None
        """A flat float32 tensor that fetch brings to the host along with the sums."""

    def add(self, name: str, value: Tensor | float, weight: float = 1.0) -> None:
        if not isinstance(value, Tensor):
            self._totals[name] += weight * float(value)
        elif value.is_cpu and not self._is_queued:
            self._totals[name] += weight * value.item()
        else:
            self._waiting.append((name, value, weight))

    def extend(self, name: str, values: Iterable[Tensor | float | None]) -> None:
        for value in values:
            if value is not None:
                self.add(name, value)

    def has(self, name: str) -> bool:
        return name in self._totals or any(key == name for key, _, _ in self._waiting)

    def on_device(self, name: str, device: torch.device) -> Tensor:
        """A sum of unweighted terms, as the very number that fetch will give."""
        terms = [real(value.detach().to(device)).reshape(()) for key, value, _ in self._waiting if key == name]
        if name in self._totals or not terms:
            terms.append(torch.full((), self._totals.pop(name, 0.0), dtype=torch.float64, device=device))
        total = terms[0] if len(terms) == 1 else torch.stack(terms).sum()
        self._waiting = [(name, total, 1.0), *(term for term in self._waiting if term[0] != name)]
        return total

    def send(self) -> None:
        """Start the one transfer to the host. It does not wait for a GPU."""
        if self._sent is not None or not self._waiting:
            return
        device = self._waiting[0][1].device
        values = torch.stack([value.detach().to(device).reshape(()) for _, value, _ in self._waiting])
        if self.carried is not None:
            values = torch.cat([values, self.carried.to(device)])
        self._sent = values.to("cpu", non_blocking=values.is_cuda)
        if values.is_cuda:
            self._arrival = torch.cuda.current_stream(device).record_event()

    def fetch(self) -> defaultdict[str, float]:
        """Wait for the numbers, but for no work that was queued after send, and add them up in double precision."""
        self.send()
        if self._arrival is not None:
            self._arrival.synchronize()
        if self._sent is not None:
            count = len(self._waiting)
            for (name, _, weight), value in zip(self._waiting, self._sent[:count].tolist(), strict=True):
                self._totals[name] += weight * value
            self.carried = None if self.carried is None else self._sent[count:]
        if self.carried is not None:
            self.carried = self.carried.to("cpu", torch.float32)
        return self._totals
