"""The gradient of one batch on both sides of the last update."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from estune.torch._isolation import other_weights, same_modules, same_randomness
from estune.torch._vectors import Layout, Vector, gradients


@dataclass
class Probe:
    before: Vector
    """The weights before the update."""
    old_grad: Vector
    """The update's own gradient, which clipping had multiplied by old_clipping."""
    old_clipping: float
    grad_before: Vector = field(default_factory=dict)
    """The new batch's gradient at the weights before, over this many backward passes."""
    passes: int = 0
    curvature: list[Tensor] = field(default_factory=list)

    def forget_batch(self) -> None:
        self.grad_before, self.passes, self.curvature = {}, 0, []

    def add_pass(self, grads: Mapping[Tensor, Tensor]) -> None:
        self.passes += 1
        for p, grad in grads.items():
            self.grad_before[p] = self.grad_before[p] + grad if p in self.grad_before else grad

    def measure_curvature(self, layout: Layout) -> None:
        """Take ⟨g(x+d) − g(x), d⟩ from the gradients as they are now."""
        grads = gradients(layout.params)
        self.curvature = [
            (block.flat(grads) - block.flat(self.grad_before)).dot(block.moved(self.before)) for block in layout.blocks
        ]

    def rehearse(self, closure: Callable[[], object], params: list[Tensor], model: nn.Module | None) -> None:
        """Call closure at the weights before the update, and leave all as if it had not been called."""
        had_grad = set(gradients(params))
        for p in params:
            p.grad = None
        try:
            with same_randomness(params), same_modules(model, params), other_weights(self.before), torch.enable_grad():
                closure()
            if not self.passes:  # The closure sets the gradients without a backward pass.
                self.grad_before = {p: grad.clone() for p, grad in gradients(params).items()}
        finally:
            for p in params:
                if p not in had_grad:
                    p.grad = None
                elif p.grad is None:
                    p.grad = torch.zeros_like(p)
                else:
                    p.grad.detach().zero_()
