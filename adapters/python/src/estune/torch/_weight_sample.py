"""The weights and the gradient at the places from which the chain measures an optimizer."""

import base64
import bisect
import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from estune.torch import _private
from estune.torch._layout import Block, Layout
from estune.torch._private import local
from estune.torch._ranks import Ranks
from estune.torch._tables import elements_of
from estune.torch._vectors import is_by_rows


def _length(param: Tensor) -> int:
    return param.numel() * (1 + param.is_complex())


class _Part(NamedTuple):
    """The parameters of a block that hold a place, and the places once those are laid end to end."""

    params: list[Tensor]
    places: Tensor
    rows_and_columns: tuple[Tensor, Tensor]
    """The same places, for a table."""

    @classmethod
    def of(cls, params: list[Tensor], places: Sequence[int]) -> _Part:
        at, width = torch.tensor(places, device=params[0].device), max(1, math.prod(params[0].shape[1:]))
        return cls(params, at, (at // width, at % width))

    def pick(self, tensors: Sequence[Tensor]) -> Tensor:
        if len(tensors) > 1:
            whole = _private.flatten([t.to_dense() if t.is_sparse else t for t in tensors])
        elif is_by_rows(whole := tensors[0]):
            return elements_of(whole, *self.rows_and_columns)
        elif whole.is_sparse:
            whole = whole.to_dense()
        if whole.is_complex():
            whole = torch.view_as_real(whole.resolve_conj())
        return whole.take(self.places)

    def weights(self) -> Tensor:
        return self.pick(self.params)

    def gradient(self) -> Tensor:
        grads = [p.grad for p in self.params]
        if len(grads) == 1 and grads[0] is None:
            return torch.zeros_like(self.places, dtype=torch.float32)
        return self.pick([torch.zeros_like(p) if g is None else g for p, g in zip(self.params, grads, strict=True)])


class _Shard(NamedTuple):
    """The places of one sharded parameter. Those that other ranks hold have a share of 0."""

    param: Tensor
    places: Tensor
    shares: Tensor

    @classmethod
    def of(cls, p: Tensor, places: Sequence[int], share: float) -> _Shard:
        part, starts = local(p), _private.shard_start(p)
        whole = torch.stack(torch.unravel_index(torch.tensor(places, device="cpu"), p.shape), dim=-1)
        within, sizes = whole - whole.new_tensor(starts), whole.new_tensor(part.shape)
        is_held = ((within >= 0) & (within < sizes)).all(-1)
        flat = (within * whole.new_tensor([math.prod(part.shape[at + 1 :]) for at in range(p.dim())])).sum(-1)
        return cls(p, (flat * is_held).to(part.device), (is_held.float() * share).to(part.device))

    def _pick(self, tensor: Tensor | None) -> Tensor:
        if tensor is None or not local(tensor).numel():
            return torch.zeros_like(self.shares)
        return local(tensor).take(self.places) * self.shares

    def weights(self) -> Tensor:
        return self._pick(self.param)

    def gradient(self) -> Tensor:
        return self._pick(self.param.grad)


class WeightSample:
    def __init__(self, ask_places: Callable[[int], list[int]], ranks: Ranks) -> None:
        self._ask_places, self._ranks = ask_places, ranks
        self._blocks: list[Block] | None = None
        self._parts: list[_Part | _Shard] = []
        self._size, self._are_others = 0, False

    @torch.no_grad()
    def take(self, layout: Layout, sign: float) -> Tensor:
        """The sampled weights and then the gradient of what is minimized, on the first parameter's device."""
        if layout.blocks is not self._blocks:
            self._place(layout)
        pieces = [part.weights() for part in self._parts] + [part.gradient() for part in self._parts]
        device = pieces[0].device
        values = torch.cat([piece if piece.device == device else piece.to(device) for piece in pieces]).float()
        if layout.is_sharded:
            values = values.new_tensor(self._ranks.add_up(values.tolist()))
        if sign < 0:
            values[len(values) // 2 :].neg_()
        return values

    def _place(self, layout: Layout) -> None:
        size = sum(map(_length, layout.params))
        places, start = self._ask_places(size), 0
        places = self._ranks.share(places) if layout.is_sharded else places
        parts: list[_Part | _Shard] = []
        for block in layout.blocks:
            params, within, offset = [], [], 0
            for p in block.params:
                end = start + _length(p)
                if own := places[bisect.bisect_left(places, start) : bisect.bisect_left(places, end)]:
                    if layout.is_sharded:
                        parts.append(_Shard.of(p, [place - start for place in own], block.shards / self._ranks.count))
                    params.append(p)
                    within += [place - start + offset for place in own]
                    offset += _length(p)
                start = end
            if params and not layout.is_sharded:
                parts.append(_Part.of(params, within))
        self._are_others = self._blocks is not None
        self._size, self._blocks, self._parts = size, layout.blocks, parts

    def describe(self, values: Tensor) -> dict[str, Any]:
        """The fields of a line's raw part, from what take returned, once that is on the host."""
        data = ctypes.string_at(values.data_ptr(), values.nbytes)  # Tensor.numpy would need NumPy.
        weights, grad = (base64.b64encode(half).decode() for half in (data[: len(data) // 2], data[len(data) // 2 :]))
        news, self._are_others = {"other_weights": True} if self._are_others else {}, False
        return {"size": self._size, "weights": weights, "grad": grad} | news
