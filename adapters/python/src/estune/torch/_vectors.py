"""Tensors for each parameter, whole or sampled, and whatever their type."""

import functools
import math
import pickle
from collections.abc import Iterable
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
# Joining tensors costs a copy and saves calls. On a CPU a call is worth some ten thousand elements, on a GPU millions.
CPU_BLOCK, DEVICE_BLOCK = 1 << 17, 1 << 22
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


@functools.cache
def stride_of(shape: torch.Size) -> int:
    """The sample has one element in this many, and some of each row and column, as a few may hold all that moves."""
    if (count := shape.numel()) < LARGE:
        return 1
    wanted = min(_STRIDE, min(shape[0], count // shape[0]) // _PER_LINE)
    return next(stride for stride in range(wanted | 1, 0, -2) if math.gcd(stride, count) == 1)


def sampled(p: Tensor, tensor: Tensor) -> Tensor:
    """The sample of a tensor like this rank's part of p, which may share its memory. A sample is left as it is."""
    if p.numel() < LARGE or tensor.shape[: p.dim()] != local(p).shape:  # real adds a dimension to a complex one.
        return tensor
    whole = real(tensor) if tensor.is_sparse or tensor.is_complex() else tensor
    return whole.ravel()[:: stride_of(p.shape)]


def is_sample(p: Tensor, tensor: Tensor) -> bool:
    return tensor.shape == sampled(p, torch.empty_like(local(p), device="meta")).shape


def rows_a_piece(tensor: Tensor) -> int:
    """So many rows are few enough that work on them takes little memory of its own."""
    return max(1, (CPU_BLOCK if tensor.is_cpu else DEVICE_BLOCK) * len(tensor) // tensor.numel())


def in_pieces(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Tensors of one shape, cut alike."""
    if tensors[0].numel() <= CPU_BLOCK:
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
