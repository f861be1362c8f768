"""Batch growth for a loop that cannot change its batches: successive steps become one update."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from estune.torch._batch import Squares
from estune.torch._vectors import Vector, gradients


@dataclass
class Merge:
    """Sums over the steps since the last update, each weighted by its samples."""

    squares: Squares
    grads: Vector = field(default_factory=dict)
    totals: dict[str, float] = field(default_factory=dict)
    steps: int = 0
    samples: int = 0

    @torch.no_grad()
    def add(self, params: Sequence[Tensor], samples: int, *, with_squares: bool) -> None:
        for p, grad in gradients(params).items():
            if p in self.grads:
                self.grads[p].add_(grad, alpha=samples)
            else:  # A sum of many steps needs more digits than half precision has.
                self.grads[p] = grad.to(torch.promote_types(grad.dtype, torch.float32)) * samples
            if with_squares:
                self.squares.add(p, grad, samples)
        self.squares.parts += with_squares
        self.steps, self.samples = self.steps + 1, self.samples + samples

    def add_numbers(self, found: Mapping[str, float], samples: int) -> None:
        """Those of a step whose gradient has been added. From a device they come later."""
        for name, value in found.items():
            self.totals[name] = self.totals.get(name, 0.0) + samples * value

    def means(self) -> defaultdict[str, float]:
        return defaultdict(float, {name: total / self.samples for name, total in self.totals.items()})

    def mean_gradient(self) -> Vector:
        """It takes over the memory of the sum."""
        return {p: total.div_(self.samples).to(p.dtype) for p, total in self.grads.items()}
