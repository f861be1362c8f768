"""The gradient of one batch on both sides of the last update."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from estune.torch._private import local
from estune.torch._tables import is_by_rows, rows_of, some_rows, sparse_dot
from estune.torch._vectors import HUGE, Block, Layout, Sums, Vector, gradients, real

# Of a huge parameter's gradients a probe keeps one element in this many. The error that this adds to the noise sample
# is far below the sample's own, and it saves two copies of the weights. The curvature stays exact.
_STRIDE = 17
_WITNESSES = 61


def _is_huge(block: Block) -> bool:
    return block.params[0].numel() >= HUGE


def _strided(grad: Tensor) -> Tensor:
    return real(grad).ravel()[::_STRIDE].clone()


def _kept(grads: Mapping[Tensor, Tensor]) -> Vector:
    """What a probe needs of a gradient."""
    return {p: grad if p.numel() < HUGE or is_by_rows(grad) else _strided(grad) for p, grad in grads.items()}


def _alike(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Two kept gradients of a huge parameter, of which one may be sparse and the other not."""
    if one.is_sparse == other.is_sparse:
        return one, other
    return (_strided(one), other) if one.is_sparse else (one, _strided(other))


def _witnesses(layout: Layout) -> list[Tensor]:
    firsts = (local(block.params[0]).detach() for block in layout.blocks)
    return [first.ravel()[:: 1 + first.numel() // _WITNESSES] for first in firsts]


@dataclass
class Probe:
    before: Vector
    """The weights x before the update d."""
    old_grad: Vector
    """What is kept of the update's own gradient, which clipping had multiplied by old_clipping."""
    old_clipping: float
    grad_before: Vector = field(default_factory=dict)
    """What is kept of the new batch's gradient at x, over this many backward passes."""
    passes: int = 0
    slopes: list[Tensor] = field(default_factory=list)
    """The terms of −⟨g(x), d⟩ from huge parameters."""
    rise: list[Tensor] = field(default_factory=list)
    """The terms of ⟨g(x + d), d⟩, from before any clipping."""
    witnesses: list[Tensor] = field(default_factory=list)
    """A few weights at the latest pass, which show whether the loop has moved them since."""

    @classmethod
    def ahead_of_update(cls, layout: Layout, clipping: float, rows: Mapping[Tensor, Tensor]) -> "Probe":
        """Of a table, only the rows that the update will change are kept."""
        weights = layout.scratch.copies("weights", {p: local(p) for p in layout.params if p not in rows})
        weights |= {p: some_rows(p, some) for p, some in rows.items()}
        return cls(weights, layout.scratch.copies("old", _kept(gradients(layout.params))), clipping)

    def _move(self, block: Block) -> tuple[Tensor, Tensor | None]:
        """The block's part of d, and the rows that it has if those are not all."""
        p = block.params[0]
        if (before := self.before.get(p)) is None or not before.is_sparse:
            return block.moved(self.before), None
        rows = before.indices()[0]
        return rows_of(p, rows) - real(before.values()).ravel(), rows

    def _slope(self, block: Block, grads: Mapping[Tensor, Tensor]) -> Tensor:
        move, rows = self._move(block)
        if rows is None:
            return block.dot(block.flat(grads), move)
        grad = grads.get(block.params[0])
        return move.new_zeros(()) if grad is None else rows_of(grad, rows).dot(move)

    def forget_batch(self) -> None:
        self.grad_before, self.passes, self.slopes, self.rise, self.witnesses = {}, 0, [], [], []

    @torch.no_grad()
    def add(self, layout: Layout, grads: Mapping[Tensor, Tensor], *, is_swapped: bool = False) -> None:
        """Add to the gradient at x. is_swapped says that the parameters hold x, and self.before their own values."""
        for p, grad in _kept(grads).items():
            self.grad_before[p] = torch.add(*_alike(self.grad_before[p], grad)) if p in self.grad_before else grad
        for block in filter(_is_huge, layout.blocks):
            slope = self._slope(block, grads)
            self.slopes.append(slope if is_swapped else -slope)

    def take_closure_gradient(self, layout: Layout) -> None:
        """Take the gradients that the closure has accumulated so far, before it can clip them."""
        self.grad_before, self.slopes = {}, []
        self.add(layout, gradients(layout.params), is_swapped=True)
        self.grad_before = layout.scratch.copies("new", self.grad_before)

    @torch.no_grad()
    def along(self, layout: Layout, grads: Mapping[Tensor, Tensor]) -> list[Tensor]:
        """The terms of ⟨grads, d⟩."""
        return [self._slope(block, grads) for block in layout.blocks]

    def see_pass(self, layout: Layout) -> None:
        self.rise = self.along(layout, gradients(layout.params))
        self.witnesses = [some.clone() for some in _witnesses(layout)]

    def has_moved(self, layout: Layout) -> bool:
        return not all(map(torch.equal, _witnesses(layout), self.witnesses))

    @torch.no_grad()
    def curvature(self, layout: Layout) -> list[Tensor]:
        """The terms of ⟨g(x + d) − g(x), d⟩."""
        small = (block for block in layout.blocks if not _is_huge(block))
        falls = [-self._slope(block, self.grad_before) for block in small]
        return (self.rise or self.along(layout, gradients(layout.params))) + self.slopes + falls

    def reduce(self, sums: Sums, block: Block, diagonal: Tensor | None, ratio: float) -> None:
        """Add the length of the update, and the inner products of the two batches' gradients."""
        move = self._move(block)[0]
        sums.add("step", block.length_sq(move, diagonal), 1 / ratio)
        if _is_huge(block):
            p = block.params[0]
            if not (kept := [grads[p] for grads in (self.old_grad, self.grad_before) if p in grads]):
                return
            zeros = torch.zeros_like(kept[0])
            old, new = _alike(self.old_grad.get(p, zeros), self.grad_before.get(p, zeros))
            if not old.is_sparse:
                ratio *= local(p).numel() * (1 + p.is_complex()) / max(1, len(old))
                diagonal = None if diagonal is None else diagonal[::_STRIDE]
        else:
            old, new = block.flat(self.old_grad), block.flat(self.grad_before)
        for name, one, other in ("old", old, old), ("cross", old, new), ("new", new, new):
            sums.add(name, sparse_dot(one, other) if one.is_sparse else block.inner(one, other, diagonal), ratio)
