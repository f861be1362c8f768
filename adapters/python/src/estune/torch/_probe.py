"""The gradient of one batch on both sides of the last update."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from estune.torch._isolation import at_other_weights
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
    """The weights before the update."""
    old_grad: Vector
    """What is kept of the update's own gradient, which clipping had multiplied by old_clipping."""
    old_clipping: float
    grad_before: Vector = field(default_factory=dict)
    """What is kept of the new batch's gradient at the weights before, over this many backward passes."""
    passes: int = 0
    slopes: list[Tensor] = field(default_factory=list)
    """The terms of −⟨g(x), d⟩ from huge parameters."""
    curvature: list[Tensor] = field(default_factory=list)

    @classmethod
    def ahead_of_update(cls, layout: Layout, clipping: float) -> "Probe":
        weights = layout.scratch.copies("weights", {p: p for p in layout.params})
        return cls(weights, layout.scratch.copies("old", _kept(gradients(layout.params))), clipping)

    def forget_batch(self) -> None:
        self.grad_before, self.passes, self.slopes, self.curvature = {}, 0, [], []

    @torch.no_grad()
    def add(self, grads: Mapping[Tensor, Tensor], *, is_swapped: bool = False) -> None:
        """Add to the gradient at the weights before. While a closure runs, they and the present ones are swapped."""
        for p, grad in _kept(grads).items():
            self.grad_before[p] = self.grad_before[p] + grad if p in self.grad_before else grad
            if p.numel() >= HUGE:
                block = Block(0, [p])
                slope = block.flat(grads).dot(block.moved(self.before))
                self.slopes.append(slope if is_swapped else -slope)

    def take_closure_gradient(self, layout: Layout) -> None:
        """Take the gradients that the closure has accumulated so far, before it can clip them."""
        self.grad_before, self.slopes = {}, []
        self.add(gradients(layout.params), is_swapped=True)
        self.grad_before = layout.scratch.copies("new", self.grad_before)

    @torch.no_grad()
    def measure_curvature(self, layout: Layout) -> None:
        """Take ⟨g(x+d) − g(x), d⟩ from the gradients as they are now."""
        grads, self.curvature = gradients(layout.params), list(self.slopes)
        for block in layout.blocks:
            change = block.flat(grads)
            if not _is_huge(block):
                change = torch.sub(change, block.flat(self.grad_before), out=block.scratch.flat("term", change))
            self.curvature.append(change.dot(block.moved(self.before)))

    def reduce(self, sums: Sums, block: Block, diagonal: Tensor | None, ratio: float) -> None:
        """Add the length of the update, and the inner products of the two batches' gradients."""
        move = block.moved(self.before)
        sums.add("step", block.length_sq(move, diagonal), 1 / ratio)
        if _is_huge(block):
            zeros = torch.zeros_like(move[::_STRIDE])
            old, new = (grads.get(block.params[0], zeros) for grads in (self.old_grad, self.grad_before))
            diagonal, ratio = None if diagonal is None else diagonal[::_STRIDE], ratio * len(move) / len(zeros)
        else:
            old, new = block.flat(self.old_grad), block.flat(self.grad_before)
        for name, one, other in ("old", old, old), ("cross", old, new), ("new", new, new):
            sums.add(name, block.inner(one, other, diagonal), ratio)

    def run_closure(
        self, closure: Callable[[], object], layout: Layout, same_modules: AbstractContextManager[None]
    ) -> None:
        with at_other_weights(self.before, layout.params, same_modules):
            closure()
            if not self.passes:  # The closure sets the gradients without a backward pass.
                self.take_closure_gradient(layout)
