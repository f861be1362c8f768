"""A copy of the run in host memory, to go back to after a collapse."""

import copy
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from estune.torch._joint import members_of, params_of, saves_itself
from estune.torch._private import local
from estune.torch._vectors import Vector, copied, rows_a_piece, shaped_as


def _copy(value: Any, twin: Any, copy_tensor: Callable[[Tensor, Any], Tensor]) -> Any:
    """A copy of nested state. copy_tensor also gets what twin has in the tensor's place, if anything."""
    if isinstance(value, Tensor):
        return copy_tensor(local(value).detach(), twin)
    if isinstance(value, dict):
        twins = twin if isinstance(twin, dict) else {}
        return {key: _copy(item, twins.get(key), copy_tensor) for key, item in value.items()}
    if type(value) in (list, tuple):
        twins = dict(enumerate(twin)) if type(twin) is type(value) else {}
        return type(value)(_copy(item, twins.get(at), copy_tensor) for at, item in enumerate(value))
    return copy.deepcopy(value)


def _on_host(value: Any, room: Any = None, rows: Tensor | None = None) -> Any:
    """A copy of value, in room where that fits. If rows are given, room has the others already."""

    def copy_tensor(tensor: Tensor, room: Any) -> Tensor:
        is_plain = type(room) is type(tensor) is Tensor and not (room.is_sparse or tensor.is_sparse)
        fits = is_plain and (room.shape, room.dtype) == (tensor.shape, tensor.dtype)
        if fits and rows is not None and tensor.dim():
            for some in rows.split(rows_a_piece(tensor)):
                room.index_copy_(0, some.cpu(), tensor.index_select(0, some).cpu())
            return cast(Tensor, room)
        return cast(Tensor, room).copy_(tensor) if fits else copied(tensor, "cpu")

    return _copy(value, room, copy_tensor)


def _beside(value: Any, present: Any, param: Tensor) -> Any:
    """A copy of value on the devices of the present state, or else on param's."""

    def copy_tensor(tensor: Tensor, twin: Any) -> Tensor:
        like = twin if torch.is_tensor(twin) else param
        moved = copied(tensor, local(like).device)
        return shaped_as(like, moved) if moved.shape == local(like).shape else moved

    return _copy(value, present, copy_tensor)


def _holders(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that hold this rank's state. ZeroRedundancyOptimizer has one for its share."""
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    return [cast(Any, member).optim if isinstance(member, zero) else member for member in members_of(optimizer)]


def keep_types(optimizer: Optimizer, loaded: Mapping[str, Any], params: Container[Tensor]) -> None:
    """Undo, for params, load_state_dict's cast of all state to the parameter's type, which ruins quantised state."""
    places = (place for group in loaded["param_groups"] for place in group["params"])
    for place, p in zip(places, params_of(optimizer), strict=True):
        saved = loaded.get("state", {}).get(place)
        if p in params and isinstance(saved, dict) and p in optimizer.state:
            state = optimizer.state[p]
            for name, value in saved.items():
                if torch.is_tensor(value) and torch.is_tensor(now := state.get(name)) and now.dtype != value.dtype:
                    state[name] = copied(value, now.device)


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
    state_dicts: dict[int, dict[str, Any]] = field(default_factory=dict)
    """In place of states, the state_dict of each optimizer that saves itself, less its groups."""

    def take(self, params: Sequence[Tensor], optimizer: Optimizer, modules: Sequence[nn.Module], rows: Vector) -> None:
        """rows has, for some tables, all the rows that have changed since the last copy."""
        self.weights = {p: _on_host(p, self.weights.get(p), rows.get(p)) for p in params}
        states, state_dicts = {}, {}
        for at, member in enumerate(_holders(optimizer)):
            if saves_itself(member):
                state_dicts[at] = {key: value for key, value in member.state_dict().items() if key != "param_groups"}
            else:
                states.update({p: member.state[p] for p in params if p in member.state})
        self.states = {p: _on_host(state, self.states.get(p), rows.get(p)) for p, state in states.items()}
        self.state_dicts = _on_host(state_dicts, self.state_dicts)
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
        return {p: value.to(local(p)) for p, value in self.weights.items() if value.shape == local(p).shape}

    @torch.no_grad()
    def put_back(self, optimizer: Optimizer, modules: Sequence[nn.Module]) -> None:
        """Write into the tensors in use, which DDP and compiled graphs hold on to."""
        for p, value in self.weights.items():
            local(p).copy_(value)
        for at, member in enumerate(_holders(optimizer)):
            params = params_of(member)
            if at in self.state_dicts:
                present = member.state_dict()
                loaded = present | _beside(self.state_dicts[at], present, params[0])
                member.load_state_dict(loaded)
                keep_types(member, loaded, self.weights)
                continue
            for p in params:
                if p in self.states:
                    member.state[p] = _beside(self.states[p], member.state.get(p), p)
                elif p in self.weights:
                    member.state.pop(p, None)
        for name, buffer in _statistics(modules):
            if name in self.statistics and self.statistics[name].shape == buffer.shape:
                buffer.copy_(self.statistics[name])
        torch.clear_autocast_cache()
