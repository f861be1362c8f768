"""The gradient of one batch on both sides of the last update."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from estune.torch._layout import Block, Layout
from estune.torch._private import local
from estune.torch._sums import Sums
from estune.torch._tables import rows_of, some_rows, sparse_dot
from estune.torch._vectors import Vector, gradients, is_by_rows, is_sample, real, sampled

_WITNESSES = 61


def _kept(grads: Mapping[Tensor, Tensor]) -> Vector:
    """What a probe needs of a gradient. A sample adds far less error to the noise than two batches leave in it."""
    return {p: grad.coalesce() if is_by_rows(grad) else _own(p, grad) for p, grad in grads.items()}


def _own(p: Tensor, grad: Tensor) -> Tensor:
    return grad if (some := sampled(p, grad)) is grad else real(some).clone()


def _alike(p: Tensor, one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Two kept gradients, of which one may be sparse and the other not."""
    return (one, other) if one.is_sparse and other.is_sparse else (sampled(p, one), sampled(p, other))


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
    """The terms of −⟨g(x), d⟩ from large parameters."""
    rise: list[Tensor] = field(default_factory=list)
    """The terms of ⟨g(x + d), d⟩, from before any clipping."""
    witnesses: list[Tensor] = field(default_factory=list)
    """A few weights at the latest pass, which show whether the loop has moved them since."""

    @classmethod
    def ahead_of_update(cls, layout: Layout, clipping: float, rows: Mapping[Tensor, Tensor]) -> Probe:
        """Of a table, only the rows that the update will change are kept."""
        weights = layout.scratch.copies("weights", {p: local(p) for p in layout.params if p not in rows})
        weights |= {p: some_rows(p, some) for p, some in rows.items()}
        return cls(weights, layout.scratch.copies("old", _kept(gradients(layout.params))), clipping)

    def _moves(self, block: Block, grads: Mapping[Tensor, Tensor] | None = None) -> Iterable[list[Tensor]]:
        """The block's part of d, as Block.moves gives it. Of a table those are only the rows that have moved."""
        p = block.params[0]
        if (before := self.before.get(p)) is None or not before.is_sparse:
            return block.moves(self.before, grads)
        rows = before.indices()[0]
        move = rows_of(p, rows) - real(before.values()).ravel()
        return [[move] if grads is None else [move, rows_of(grads[p], rows)]]

    def _slope(self, block: Block, grads: Mapping[Tensor, Tensor]) -> Tensor:
        return functools.reduce(torch.add, (block.dot(*pair) for pair in self._moves(block, grads)))

    def can_go_on(self) -> bool:
        """False if it was saved with gradients that were sampled in another way, as earlier releases did."""
        old = ((p, grad) for p, grad in self.old_grad.items() if grad.shape != local(p).shape)
        return all(grad.is_sparse or is_sample(p, grad) for p, grad in (*old, *self.grad_before.items()))

    def forget_batch(self) -> None:
        self.grad_before, self.passes, self.slopes, self.rise, self.witnesses = {}, 0, [], [], []

    @torch.no_grad()
    def add(self, layout: Layout, grads: Mapping[Tensor, Tensor], *, is_swapped: bool = False) -> None:
        """Add to the gradient at x. is_swapped says that the parameters hold x, and self.before their own values."""
        for p, grad in _kept(grads).items():
            self.grad_before[p] = torch.add(*_alike(p, self.grad_before[p], grad)) if p in self.grad_before else grad
            if block := layout.large.get(p):
                slope = self._slope(block, {p: grad} if grad.is_sparse else grads)
                self.slopes.append(slope if is_swapped else -slope)

    def take_closure_gradient(self, layout: Layout) -> None:
        """Take the gradients that the closure has accumulated so far, before it can clip them."""
        self.grad_before, self.slopes = {}, []
        self.add(layout, gradients(layout.params), is_swapped=True)
        self.grad_before = layout.scratch.copies("new", self.grad_before)

    @torch.no_grad()
    def along(self, layout: Layout, grads: Mapping[Tensor, Tensor]) -> list[Tensor]:
        """The terms of ⟨grads, d⟩."""
        return [self._slope(block, grads) for block in layout.blocks if any(p in grads for p in block.params)]

    def see_pass(self, layout: Layout) -> None:
        self.rise = self.along(layout, gradients(layout.params))
        self.witnesses = [some.clone() for some in _witnesses(layout)]

    def has_moved(self, layout: Layout) -> bool:
        return not all(map(torch.equal, _witnesses(layout), self.witnesses, strict=False))

    @torch.no_grad()
    def curvature(self, layout: Layout) -> list[Tensor]:
        """The terms of ⟨g(x + d) − g(x), d⟩."""
        small = (block for block in layout.blocks if not block.is_large)
        falls = [-self._slope(block, self.grad_before) for block in small]
        return (self.rise or self.along(layout, gradients(layout.params))) + self.slopes + falls

    def reduce(self, sums: Sums, block: Block, diagonal: Tensor | None, ratio: float) -> None:
        """Add the length of the update, and the inner products of the two batches' gradients."""
        p = block.params[0]
        if diagonal is None or not block.is_large:
            for (move,) in self._moves(block):
                sums.add("step", block.length_sq(move, diagonal), 1 / ratio)
        elif p in self.before:
            sums.add(
                "step", block.length_sq(block.sample() - block.sample(self.before), diagonal), block.stride / ratio
            )
        both = [grads[p] for grads in (self.old_grad, self.grad_before) if p in grads]
        if block.is_large and not both:
            return
        if is_exact := block.is_large and all(map(is_by_rows, both)):
            old, new = (grads.get(p, torch.zeros_like(both[0])) for grads in (self.old_grad, self.grad_before))
        else:
            old, new = block.sample(self.old_grad), block.sample(self.grad_before)
        for name, one, other in ("old", old, old), ("cross", old, new), ("new", new, new):
            term = sparse_dot(one, other) if is_exact else block.inner(one, other, diagonal)
            sums.add(name, term, ratio if is_exact else ratio * block.stride)
