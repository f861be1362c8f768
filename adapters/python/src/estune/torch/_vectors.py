"""Inner products over all parameters, in few kernels and one transfer."""

import itertools
import math
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from estune.torch import _private
from estune.torch._private import local

Vector = dict[Tensor, Tensor]
"""A tensor for each parameter. Of a sharded one it is this rank's part. A missing one counts as zero."""

LARGE = 1 << 15
"""A parameter of this many elements is a block of its own, and is measured from a sample where that is enough."""
_STRIDE, _PER_LINE = 17, 8
_HUGE = 1 << 19
# Joining tensors costs a copy and saves calls. On a CPU a call is worth some ten thousand elements, on a GPU millions.
_CPU_BLOCK, _DEVICE_BLOCK = 1 << 17, 1 << 22
EXACT = (torch.float32, torch.float64)


def real(tensor: Tensor) -> Tensor:
    """The tensor as dense real numbers of at least single precision."""
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    if tensor.dtype in EXACT:
        return tensor
    return real(torch.view_as_real(tensor.resolve_conj())) if tensor.is_complex() else tensor.float()


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_floating_point() and not tensor.is_sparse


def is_by_rows(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_sparse and tensor.sparse_dim() == 1 and tensor.is_floating_point()


def norm_sq(tensor: Tensor) -> Tensor:
    """The sum of squares. It is a dot product, as vector_norm is slower on a CPU and loses digits there."""
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    flat = tensor if tensor.dtype in EXACT else real(tensor)
    if flat.ndim != 1:
        flat = flat.ravel()
    return flat.dot(flat)


def stride_of(p: Tensor) -> int:
    """The sample has one element in this many, and some of each row and column, as a few may hold all that moves."""
    if (count := p.numel()) < LARGE:
        return 1
    wanted = min(_STRIDE, min(len(p), count // len(p)) // _PER_LINE)
    return next(stride for stride in range(wanted | 1, 0, -2) if math.gcd(stride, count) == 1)


def sampled(p: Tensor, tensor: Tensor) -> Tensor:
    """The sample of a tensor like this rank's part of p, which may share its memory. A sample is left as it is."""
    if p.numel() < LARGE or tensor.shape[: p.dim()] != local(p).shape:  # real adds a dimension to a complex one.
        return tensor
    whole = real(tensor) if tensor.is_sparse or tensor.is_complex() else tensor
    return whole.ravel()[:: stride_of(p)]


def is_sample(p: Tensor, tensor: Tensor) -> bool:
    return tensor.shape == sampled(p, torch.empty_like(local(p), device="meta")).shape


def rows_a_piece(tensor: Tensor) -> int:
    """So many rows are few enough that work on them takes little memory of its own."""
    return max(1, (_CPU_BLOCK if tensor.is_cpu else _DEVICE_BLOCK) * len(tensor) // tensor.numel())


def in_pieces(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Tensors of one shape, cut alike."""
    if tensors[0].numel() <= _CPU_BLOCK:
        return [tensors]
    return zip(*(tensor.split(rows_a_piece(tensors[0])) for tensor in tensors), strict=True)


def copied(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy on device. A subclass, such as torchao's quantised state, may have no clone and share what it moves."""
    if type(tensor := tensor.detach()) is not Tensor:
        tensor = pickle.loads(pickle.dumps(tensor))
    return tensor.to(device, copy=True)


def gradients(params: Iterable[Tensor]) -> Vector:
    return {p: local(grad) for p in params if (grad := p.grad) is not None}


def shaped_as(like: Any, part: Tensor) -> Tensor:
    """This rank's part as a tensor that is sharded as like is, if at all."""
    if not _private.is_sharded(like):
        return part
    whole: Tensor = type(like).from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    return whole


def shards_of(p: Any) -> int:
    """The number of different parts that the ranks hold."""
    if not _private.is_sharded(p):
        return 1
    return math.prod(
        size for size, way in zip(p.device_mesh.shape, p.placements, strict=True) if not way.is_replicate()
    )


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
        """As flat, but of a large parameter only the sample. Without a vector it is that of the weights."""
        if not self.is_large:
            return self.join(self.params) if vector is None else self.flat(vector)
        p = self.params[0]
        if vector is not None and p not in vector:
            return torch.zeros_like(self.sample())
        return real(sampled(p, local(p if vector is None else vector[p]))).contiguous()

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


def has_queue(device: torch.device) -> bool:
    return device.type == "cuda"


class Layout:
    """An optimizer's trainable parameters in blocks. It follows added groups and unfrozen parameters."""

    def __init__(self) -> None:
        self.params: list[Tensor] = []
        self.blocks: list[Block] = []
        self.large: dict[Tensor, Block] = {}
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
            limit = _CPU_BLOCK if p.is_cpu else _DEVICE_BLOCK
            sharding = shards_of(p), _private.is_sharded(p)
            if p.numel() >= LARGE:
                self.blocks.append(Block(group, [p], self.scratch, *sharding, True, stride_of(p)))
                continue
            block, size = filling.get((p.device, p.dtype, sharding), (None, limit))
            if block is None or size + p.numel() > limit:
                block, size = Block(group, [], self.scratch, *sharding), 0
                self.blocks.append(block)
            block.params.append(p)
            filling[p.device, p.dtype, sharding] = (block, size + p.numel())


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
