"""What the backward passes of one step have shown so far."""

from dataclasses import dataclass, field

from torch import Tensor

from estune.torch._vectors import Vector, norm_sq, real, sampled


@dataclass
class Squares:
    """Sums of squared gradients: one for each parameter, or each sampled element if Adam's metric is to come."""

    by_element: bool
    sums: Vector = field(default_factory=dict)
    parts: int = 0

    def add(self, param: Tensor, grads: Tensor, weight: float) -> None:
        """Add the squares of one gradient of param, or of a stack of them."""
        if not self.by_element:
            self.add_sum(param, norm_sq(grads), weight)
            return
        is_stack = grads.dim() > param.dim()
        squares = real(grads).square().sum(0) if is_stack else real(sampled(param, grads)).square()
        self.add_sum(param, squares, weight)

    def add_sum(self, param: Tensor, squares: Tensor, weight: float) -> None:
        squares = sampled(param, squares) * weight
        self.sums[param] = squares.add_(sampled(param, self.sums[param])) if param in self.sums else squares


@dataclass
class Batch:
    passes: Squares
    """Each pass's gradient, or each sample's share of it, squared and divided by its number of samples."""
    samples: Squares
    """Each sample's own gradient, squared."""
    losses: list[Tensor | float | None] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """The samples of each pass: 0 for one that went over the samples of the pass before."""
    squared_passes: int = 0
    loss_scale: Tensor | float | None = None
    raw_norm_sq: list[Tensor] = field(default_factory=list)
    """The terms of ‖g‖² straight after the latest pass, before any clipping."""
    sample_grads: list[list[float]] = field(default_factory=list)
    is_retained: bool = False
    kept_losses: list[Tensor | None] = field(default_factory=list)
    """Each pass's loss at the kept weights, if that was asked for."""

    @classmethod
    def empty(cls, by_element: bool) -> Batch:
        return cls(Squares(by_element), Squares(by_element))
