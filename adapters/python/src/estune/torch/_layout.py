"""The parameters in blocks, so that an inner product over all of them takes few kernels."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from estune.torch import _private
from estune.torch._private import local
from estune.torch._vectors import (
    CPU_BLOCK,
    DEVICE_BLOCK,
    LARGE,
    Vector,
    in_pieces,
    is_by_rows,
    is_plain,
    norm_sq,
    real,
    sampled,
    shards_of,
    stride_of,
)

_HUGE = 1 << 19


class Scratch:
    """Memory that is used again and again. On a CPU, faulting in a fresh tensor costs more than the sums over it."""

    def __init__(self) -> None:
        self._buffers: dict[object, Tensor] = {}

    def without_repeats(self, sparse: Tensor) -> Tensor:
        """The values of a table's gradient, each row's added up in one of its places. Sorting takes far longer."""
        rows, values = _private.entries(sparse)
        if (places := self._buffers.get(len(sparse))) is None:
            places = self._buffers[len(sparse)] = rows.new_empty(len(sparse))
        places.scatter_(0, rows, torch.arange(len(rows), device=rows.device))
        return torch.zeros_like(values := real(values)).index_add_(0, places.take(rows), values)

    def copies(self, use: str, vector: Mapping[Tensor, Tensor]) -> Vector:
        """A copy of vector, valid until the next of that use."""
        copies = {}
        for p, value in vector.items():
            if value.is_cpu and not value.is_sparse and p.numel() < _HUGE:
                key = use, id(p), value.shape, value.dtype
                if key not in self._buffers:
                    self._buffers[key] = torch.empty_like(value)
                copies[p] = self._buffers[key].copy_(value.detach())
            else:
                copies[p] = value.detach().clone()
        return copies


@dataclass(frozen=True)
class Block:
    """Parameters of one group, device and type, which are measured as one flat tensor."""

    group: int
    params: list[Tensor]
    scratch: Scratch = field(default_factory=Scratch)
    shards: int = 1
    """Each sum over this rank's part is multiplied by it, so that the mean over the ranks is the whole sum."""

    is_sharded: bool = False
    is_large: bool = False
    stride: int = 1

    def whole(self, term: Tensor) -> Tensor:
        return term if self.shards == 1 else term * self.shards

    def dot(self, one: Tensor, other: Tensor) -> Tensor:
        return self.whole(one.dot(other))

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """One tensor for each parameter as a flat one, which may share their memory."""
        if self.is_sharded:
            tensors = list(map(local, tensors))
        if len(tensors) == 1:
            return real(tensors[0]).ravel()
        return real(_private.flatten([t.to_dense() if t.is_sparse else t for t in tensors])).ravel()

    def flat(self, vector: Mapping[Tensor, Tensor]) -> Tensor:
        return self.join([vector[p] if p in vector else torch.zeros_like(local(p)) for p in self.params])

    def sample(self, vector: Mapping[Tensor, Tensor] | None = None) -> Tensor:
        """As flat, but of large parameters only the samples. Without a vector it is that of the weights."""
        if not self.is_large:
            return self.join(self.params) if vector is None else self.flat(vector)
        samples = []
        for p in self.params:
            if (tensor := p if vector is None else vector.get(p)) is None:
                samples.append(torch.zeros_like(sampled(p, local(p))))
            else:
                samples.append(sampled(p, local(tensor)))
        return real(samples[0]).contiguous() if len(samples) == 1 else real(torch.cat(samples))

    @functools.cached_property
    def sample_sizes(self) -> list[int]:
        return [-(-local(p).numel() * (1 + p.is_complex()) // self.stride) for p in self.params]

    @functools.cached_property
    def _repeats(self) -> Tensor:
        return torch.tensor(self.sample_sizes, device=self.params[0].device)

    def spread(self, numbers: Tensor) -> Tensor:
        """Each parameter's number, for each of its sampled elements."""
        return numbers.repeat_interleave(self._repeats.to(numbers.device), output_size=sum(self.sample_sizes))

    def moves(self, origin: Vector, grads: Mapping[Tensor, Tensor] | None = None) -> Iterator[list[Tensor]]:
        """How far the weights are from origin, in flat pieces, each with that of grads. New weights have not moved."""
        vectors = [self.params, [origin.get(p, p) for p in self.params]]
        if grads is not None:
            vectors.append([grads[p] if p in grads else torch.zeros_like(local(p)) for p in self.params])
        wholes = tuple(local(some[0]).to_dense() if self.is_large else self.join(some) for some in vectors)
        for piece in in_pieces(*wholes) if self.is_large else [wholes]:
            now, then, *grad = (real(part).ravel() for part in piece)
            yield [now - then, *grad]

    def inner(self, grad: Tensor, other: Tensor, diagonal: Tensor | None) -> Tensor:
        """The inner product of two gradients in the metric, over the elements given."""
        return self.dot(other, grad if diagonal is None else grad / diagonal)

    def length_sq(self, move: Tensor, diagonal: Tensor | None) -> Tensor:
        return self.dot(move, move if diagonal is None else move * diagonal)

    def grad_norm_sq(self) -> Tensor | None:
        grads = []
        for p in self.params:
            if (grad := p.grad) is not None:
                grads.append(grad.to_dense() if grad.is_sparse and len(self.params) > 1 else grad)
        if not grads:
            return None
        if self.is_sharded:
            grads = list(map(local, grads))
        if len(grads) > 1:
            grad = _private.flatten(grads)
        elif (grad := grads[0]).is_sparse and is_by_rows(grad) and grad.is_cpu and not grad.is_coalesced():
            grad = self.scratch.without_repeats(grad)
        return self.whole(norm_sq(grad))


def _norms_by_block(blocks: Iterable[Block]) -> list[tuple[int, Tensor]]:
    return [(block.group, term) for block in blocks if (term := block.grad_norm_sq()) is not None]


def _bundled(blocks: Iterable[Block]) -> list[tuple[Block, list[Block]]]:
    bundles: list[list[Block]] = []
    filling: dict[object, tuple[list[Block], int]] = {}
    for block in blocks:
        p = block.params[0]
        kind = (block.group, block.stride, block.shards, p.device, p.dtype) if block.is_large else id(block)
        bundle, size = filling.get(kind, ([], 0))
        if not bundle or size + block.sample_sizes[0] > (CPU_BLOCK if p.is_cpu else DEVICE_BLOCK // 4):
            bundles.append(bundle := [])
            size = 0
        bundle.append(block)
        filling[kind] = bundle, size + block.sample_sizes[0]
    return [(replace(some[0], params=[p for block in some for p in block.params]), some) for some in bundles]


def has_queue(device: torch.device) -> bool:
    return device.type == "cuda"


class Layout:
    """An optimizer's trainable parameters in blocks. It follows added groups and unfrozen parameters."""

    def __init__(self) -> None:
        self.params: list[Tensor] = []
        self.blocks: list[Block] = []
        self.large: dict[Tensor, Block] = {}
        self.bundles: list[tuple[Block, list[Block]]] = []
        """The blocks again, each list of them with one that joins their samples."""
        self.scratch = Scratch()
        self.is_sharded = False
        self.queue: torch.device | None = None
        """The device that the host can run ahead of, if all the parameters are on one."""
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
        self.large = {block.params[0]: block for block in self.blocks if block.is_large}
        self.bundles = _bundled(self.blocks)
        self.is_sharded = any(block.is_sharded for block in self.blocks)
        devices = {p.device for p in self.params}
        self.queue = next(filter(has_queue, devices), None) if len(devices) == 1 else None

    def grad_norm_sq(self) -> list[tuple[int, Tensor]]:
        """The terms of ‖g‖², each with its group. A GPU takes a whole group's in a few kernels."""
        if self.queue is None:
            return _norms_by_block(self.blocks)
        terms = []
        for group, blocks in itertools.groupby(self.blocks, lambda block: block.group):
            some = list(blocks)
            grads = [g for b in some for p in b.params if (g := p.grad) is not None]
            if len({g.dtype for g in grads}) == 1 and all(map(is_plain, grads)):
                norms = _private.norms(grads, torch.promote_types(grads[0].dtype, torch.float32))
                terms.append((group, norms.dot(norms)))
            else:
                terms += _norms_by_block(some)
        return terms

    def _add_blocks(self, group: int, params: list[Tensor]) -> None:
        filling: dict[object, tuple[Block, int]] = {}
        for p in params:
            limit = CPU_BLOCK if p.is_cpu else DEVICE_BLOCK
            sharding = shards_of(p), _private.is_sharded(p)
            if p.numel() >= LARGE:
                self.blocks.append(Block(group, [p], self.scratch, *sharding, True, stride_of(p.shape)))
                continue
            block, size = filling.get((p.device, p.dtype, sharding), (None, limit))
            if block is None or size + p.numel() > limit:
                block, size = Block(group, [], self.scratch, *sharding), 0
                self.blocks.append(block)
            block.params.append(p)
            filling[p.device, p.dtype, sharding] = (block, size + p.numel())
