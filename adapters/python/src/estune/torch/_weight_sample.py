"""The weights and the gradient at the places from which the chain measures an optimizer."""

import base64
import bisect
import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from estune.torch import _private
from estune.torch._vectors import Block, Layout


def _length(param: Tensor) -> int:
    return param.numel() * (1 + param.is_complex())


class _Part(NamedTuple):
    """The parameters of a block that hold a place, and the places once those are laid end to end."""

    params: list[Tensor]
    places: Tensor

    def pick(self, tensors: Sequence[Tensor]) -> Tensor:
        if len(tensors) > 1:
            whole = _private.flatten([t.to_dense() if t.is_sparse else t for t in tensors])
        elif (whole := tensors[0]).is_sparse and not whole.is_complex():  # Only the sampled rows become dense.
            width = whole.numel() // len(whole)
            rows = whole.index_select(0, self.places // width).to_dense().reshape(-1, width)
            return rows.gather(1, self.places[:, None] % width)[:, 0]
        if whole.is_complex():
            whole = torch.view_as_real(whole.to_dense().resolve_conj())
        return whole.take(self.places)

    def gradient(self) -> Tensor:
        grads = [p.grad for p in self.params]
        if len(grads) == 1 and grads[0] is None:
            return torch.zeros_like(self.places, dtype=torch.float32)
        return self.pick([torch.zeros_like(p) if g is None else g for p, g in zip(self.params, grads, strict=True)])


class WeightSample:
    def __init__(self, ask_places: Callable[[int], list[int]]) -> None:
        self._ask_places = ask_places
        self._blocks: list[Block] | None = None
        self._parts: list[_Part] = []
        self.size = 0

    def resume(self, size: int) -> None:
        self.size, self._blocks = size, None

    @torch.no_grad()
    def take(self, layout: Layout, sign: float) -> Tensor:
        """The sampled weights and then the gradient of what is minimized, on the first parameter's device."""
        if layout.blocks is not self._blocks:
            self._place(layout)
        pieces = [part.pick(part.params) for part in self._parts] + [part.gradient() for part in self._parts]
        device = pieces[0].device
        values = torch.cat([piece if piece.device == device else piece.to(device) for piece in pieces]).float()
        if sign < 0:
            values[len(values) // 2 :].neg_()
        return values

    def _place(self, layout: Layout) -> None:
        total = sum(map(_length, layout.params))
        # The chain knows other weights by their other number, so a swap for equally many counts the last one twice.
        is_one_more = self.size == (total + 1 if self._blocks is None else total)
        size = total + is_one_more
        places, parts, start = [min(place, total - 1) for place in self._ask_places(size)], [], 0
        for block in layout.blocks:
            params, within, offset = [], [], 0
            for p in block.params:
                end = start + _length(p)
                if own := places[bisect.bisect_left(places, start) : bisect.bisect_left(places, end)]:
                    params.append(p)
                    within += [place - start + offset for place in own]
                    offset += _length(p)
                start = end
            if params:
                parts.append(_Part(params, torch.tensor(within, device=params[0].device)))
        self.size, self._blocks, self._parts = size, layout.blocks, parts

    def describe(self, values: Tensor) -> dict[str, Any]:
        """The fields of a line's raw part, from what take returned, once that is on the host."""
        data = ctypes.string_at(values.data_ptr(), values.nbytes)  # Tensor.numpy would need NumPy.
        weights, grad = (base64.b64encode(half).decode() for half in (data[: len(data) // 2], data[len(data) // 2 :]))
        return {"size": self.size, "weights": weights, "grad": grad}
