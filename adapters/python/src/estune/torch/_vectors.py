"""Inner products over all parameters, in few kernels and one transfer."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Vector = dict[Tensor, Tensor]
"""A tensor for each parameter. A parameter that is missing counts as zero."""

# Joining tensors costs a copy and saves calls. On a CPU a call is worth a few thousand elements, on a GPU millions.
_CPU_ALONE, _CPU_BLOCK, _DEVICE_BLOCK = 1 << 14, 1 << 17, 1 << 22
HUGE = 1 << 19
"""A parameter of this many elements is a block of its own on every device."""
_EXACT = (torch.float32, torch.float64)


def real(tensor: Tensor) -> Tensor:
    """The tensor as dense real numbers of at least single precision."""
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    if tensor.dtype in _EXACT:
        return tensor
    return real(torch.view_as_real(tensor.resolve_conj())) if tensor.is_complex() else tensor.float()


def norm_sq(tensor: Tensor) -> Tensor:
    """The sum of squares. It is a dot product, as vector_norm is slower on a CPU and loses digits there."""
    flat = real(tensor.coalesce().values() if tensor.is_sparse else tensor).reshape(-1)
    return flat.dot(flat)


def over(grad: Tensor, diagonal: Tensor | None) -> Tensor:
    return grad if diagonal is None else grad / diagonal


def length_sq(move: Tensor, diagonal: Tensor | None) -> Tensor:
    return move.dot(move if diagonal is None else move * diagonal)


def gradients(params: Iterable[Tensor]) -> Vector:
    return {p: p.grad for p in params if p.grad is not None}


def weights(params: Iterable[Tensor]) -> Vector:
    """A copy of the parameters' values."""
    return {p: p.detach().clone() for p in params}


@dataclass(frozen=True)
class Block:
    """Parameters of one group, device and type, which are measured as one flat tensor."""

    group: int
    params: list[Tensor]

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """One tensor for each parameter as a flat one, which may share their memory."""
        if len(tensors) == 1:
            return real(tensors[0]).reshape(-1)
        joined = torch._utils._flatten_dense_tensors([t.to_dense() if t.is_sparse else t for t in tensors])
        return real(joined).reshape(-1)

    def flat(self, vector: Mapping[Tensor, Tensor]) -> Tensor:
        return self.join([vector[p] if p in vector else torch.zeros_like(p) for p in self.params])

    def moved(self, origin: Mapping[Tensor, Tensor]) -> Tensor:
        """How far the weights are from origin. A parameter that origin lacks has not moved."""
        return self.join(self.params) - self.join([origin.get(p, p) for p in self.params])

    def grad_norm_sq(self) -> Tensor | None:
        grads = [grad for p in self.params if (grad := p.grad) is not None]
        if not grads:
            return None
        return norm_sq(grads[0] if len(grads) == 1 else self.join(grads))


class Layout:
    """An optimizer's trainable parameters in blocks. It follows added groups and unfrozen parameters."""

    def __init__(self) -> None:
        self.params: list[Tensor] = []
        self.blocks: list[Block] = []
        self._key: list[list[int]] = []

    def follow(self, groups: Sequence[Mapping[str, Any]]) -> None:
        key = [[id(p) for p in group["params"] if p.requires_grad or p.grad is not None] for group in groups]
        if key == self._key:
            return
        self._key, self.blocks = key, []
        for index, (group, ids) in enumerate(zip(groups, key, strict=True)):
            trainable = set(ids)
            self._add_blocks(index, [p for p in group["params"] if id(p) in trainable])
        self.params = [p for block in self.blocks for p in block.params]

    def _add_blocks(self, group: int, params: list[Tensor]) -> None:
        filling: dict[tuple[torch.device, torch.dtype], tuple[Block, int]] = {}
        for p in params:
            alone, limit = (_CPU_ALONE, _CPU_BLOCK) if p.is_cpu else (HUGE, _DEVICE_BLOCK)
            if p.numel() >= alone:
                self.blocks.append(Block(group, [p]))
                continue
            block, size = filling.get((p.device, p.dtype), (None, limit))
            if block is None or size + p.numel() > limit:
                block, size = Block(group, []), 0
                self.blocks.append(block)
            block.params.append(p)
            filling[p.device, p.dtype] = (block, size + p.numel())


class Sums:
    """Named sums of numbers that are still on their device."""

    def __init__(self) -> None:
        self._terms: list[tuple[str, float]] = []
        self._values: list[Tensor] = []

    def add(self, name: str, value: Tensor, weight: float = 1.0) -> None:
        self._terms.append((name, weight))
        self._values.append(value)

    def fetch(self) -> defaultdict[str, float]:
        """Bring all the numbers to the host together, and add them up there in double precision."""
        remote = [value for value in self._values if not value.is_cpu]
        fetched = iter(torch.stack([value.to(remote[0].device) for value in remote]).tolist() if remote else ())
        totals: defaultdict[str, float] = defaultdict(float)
        for (name, weight), value in zip(self._terms, self._values, strict=True):
            totals[name] += weight * (value.item() if value.is_cpu else next(fetched))
        return totals
