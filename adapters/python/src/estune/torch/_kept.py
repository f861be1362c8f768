"""A copy of the run in host memory, to go back to after a collapse."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from estune.torch._vectors import Vector


def _on_host(value: Any, room: Any = None) -> Any:
    """A copy of value, in room if that fits."""
    if not isinstance(value, Tensor):
        return value
    if isinstance(room, Tensor) and (room.shape, room.dtype, room.is_sparse) == (value.shape, value.dtype, False):
        return room.copy_(value.detach()) if not value.is_sparse else value.detach().to("cpu", copy=True)
    return value.detach().to("cpu", copy=True)


def _statistics(modules: Sequence[nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """The buffers that go with the weights. A mask or a cache is the loop's to change, and stays as it is."""
    layers = {layer: None for module in modules for layer in module.modules()}
    for place, layer in enumerate(layers):
        if getattr(layer, "track_running_stats", False):
            yield from ((f"{place}.{name}", buffer) for name, buffer in layer.named_buffers(recurse=False))


@dataclass
class Kept:
    weights: Vector = field(default_factory=dict)
    states: dict[Tensor, dict[str, Any]] = field(default_factory=dict)
    """The optimizer's state for each parameter."""
    statistics: dict[str, Tensor] = field(default_factory=dict)

    def take(self, params: Sequence[Tensor], optimizer: Optimizer, modules: Sequence[nn.Module]) -> None:
        self.weights = {p: _on_host(p, self.weights.get(p)) for p in params}
        self.states = {
            p: {name: _on_host(value, self.states.get(p, {}).get(name)) for name, value in optimizer.state[p].items()}
            for p in params
            if p in optimizer.state
        }
        self.statistics = {name: _on_host(buffer) for name, buffer in _statistics(modules)}

    def cover(self, params: Sequence[Tensor]) -> None:
        """Add the parameters that have joined since the copy was taken, as they are now."""
        if 0 < len(self.weights) < len(params):
            self.weights.update({p: _on_host(p) for p in params if p not in self.weights})

    @torch.no_grad()
    def mend_statistics(self, modules: Sequence[nn.Module]) -> None:
        """Undo what a batch that was not finite did to running statistics, which would never heal."""
        for name, buffer in _statistics(modules):
            fresh = torch.full_like(buffer, name.endswith("var"))
            kept = self.statistics.get(name, fresh)
            buffer.copy_(buffer.where(buffer.isfinite(), kept.to(buffer) if kept.shape == buffer.shape else fresh))

    def on_devices(self) -> Vector:
        return {p: value.to(p) for p, value in self.weights.items() if value.shape == p.shape}

    @torch.no_grad()
    def put_back(self, optimizer: Optimizer, modules: Sequence[nn.Module]) -> None:
        """Write into the tensors in use, which DDP and compiled graphs hold on to."""
        for p, value in self.weights.items():
            p.copy_(value)
            if not (kept := self.states.get(p)):
                optimizer.state.pop(p, None)
                continue
            state = optimizer.state[p]
            for name, old in kept.items():
                if not isinstance(old, Tensor):
                    state[name] = old
                else:
                    state[name] = old.to(state[name].device if name in state else p.device, copy=True)
        for name, buffer in _statistics(modules):
            if name in self.statistics and self.statistics[name].shape == buffer.shape:
                buffer.copy_(self.statistics[name])
        torch.clear_autocast_cache()
