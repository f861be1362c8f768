"""The gradient of one batch on both sides of the last update."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from estune.torch._private import local
from estune.torch._vectors import HUGE, Block, Layout, Sums, Vector, gradients, real

# Of a huge parameter's gradients a probe keeps one element in this many. The error that this adds to the noise sample
# is far below the sample's own, and it saves two copies of the weights. The curvature stays exact.
_STRIDE = 17


def _is_huge(block: Block) -> bool:
    return block.params[0].numel() >= HUGE


def _kept(grads: Mapping[Tensor, Tensor]) -> Vector:
    """What a probe needs of a gradient."""
    return {p: real(grad).ravel()[::_STRIDE].clone() if p.numel() >= HUGE else grad for p, grad in grads.items()}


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
    length_sq: list[Tensor] = field(default_factory=list)
    """The terms of ‖d‖² at the latest pass, which show whether the weights have been moved since."""

    @classmethod
    def ahead_of_update(cls, layout: Layout, clipping: float) -> "Probe":
        weights = layout.scratch.copies("weights", {p: local(p) for p in layout.params})
        return cls(weights, layout.scratch.copies("old", _kept(gradients(layout.params))), clipping)

    def forget_batch(self) -> None:
        self.grad_before, self.passes, self.slopes, self.rise, self.length_sq = {}, 0, [], [], []

    @torch.no_grad()
    def add(self, layout: Layout, grads: Mapping[Tensor, Tensor], *, is_swapped: bool = False) -> None:
        """Add to the gradient at x. is_swapped says that the parameters hold x, and self.before their own values."""
        for p, grad in _kept(grads).items():
            self.grad_before[p] = self.grad_before[p] + grad if p in self.grad_before else grad
        for block in filter(_is_huge, layout.blocks):
            slope = block.dot(block.flat(grads), block.moved(self.before))
            self.slopes.append(slope if is_swapped else -slope)

    def take_closure_gradient(self, layout: Layout) -> None:
        """Take the gradients that the closure has accumulated so far, before it can clip them."""
        self.grad_before, self.slopes = {}, []
        self.add(layout, gradients(layout.params), is_swapped=True)
        self.grad_before = layout.scratch.copies("new", self.grad_before)

    @torch.no_grad()
    def along(self, layout: Layout, grads: Mapping[Tensor, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The terms of ⟨grads, d⟩ and of ‖d‖²."""
        slopes, lengths = [], []
        for block in layout.blocks:
            move = block.moved(self.before)
            slopes.append(block.dot(block.flat(grads), move))
            lengths.append(block.dot(move, move))
        return slopes, lengths

    @torch.no_grad()
    def has_moved(self, layout: Layout) -> bool:
        moves = ((block, block.moved(self.before)) for block in layout.blocks)
        pairs = zip((block.dot(move, move) for block, move in moves), self.length_sq, strict=False)
        return any(not now.isclose(then, rtol=1e-5, atol=0, equal_nan=True) for now, then in pairs)

    @torch.no_grad()
    def curvature(self, layout: Layout) -> list[Tensor]:
        """The terms of ⟨g(x + d) − g(x), d⟩."""
        small = (block for block in layout.blocks if not _is_huge(block))
        falls = [-block.dot(block.flat(self.grad_before), block.moved(self.before)) for block in small]
        return (self.rise or self.along(layout, gradients(layout.params))[0]) + self.slopes + falls

    def reduce(self, sums: Sums, block: Block, diagonal: Tensor | None, ratio: float) -> None:
        """Add the length of the update, and the inner products of the two batches' gradients."""
        move = block.moved(self.before)
        sums.add("step", block.length_sq(move, diagonal), 1 / ratio)
        if _is_huge(block):
            zeros = torch.zeros_like(move[::_STRIDE])
            old, new = (grads.get(block.params[0], zeros) for grads in (self.old_grad, self.grad_before))
            diagonal, ratio = None if diagonal is None else diagonal[::_STRIDE], ratio * len(move) / max(1, len(zeros))
        else:
            old, new = block.flat(self.old_grad), block.flat(self.grad_before)
        for name, one, other in ("old", old, old), ("cross", old, new), ("new", new, new):
            sums.add(name, block.inner(one, other, diagonal), ratio)
