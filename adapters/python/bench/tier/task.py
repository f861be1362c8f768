"""What a task is made of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, ...]
"""The model's inputs, then the targets: classes for cross-entropy, or values for the squared error."""


@dataclass(frozen=True)
class Data:
    batches: Callable[[torch.Generator], Iterator[Batch]]  # Without end.
    held_out: list[Batch]


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """Its repr is part of the ledger's key, so a field that does not change a run stays out of that."""

    source: ClassVar[Literal["text", "sentences", "images"]]

    name: str
    steps: int
    batch: int
    optimizer: Literal["adamw", "momentum"] = "adamw"
    weight_decay: float = 0.01
    clip: float | None = 1.0
    first_rate: float = field(repr=False)  # Where the sweep starts.
    held_out: bool = field(default=False, repr=False)

    @abstractmethod
    def data(self, path: Path) -> Data: ...

    @abstractmethod
    def model(self) -> nn.Module: ...

    def group_factor(self, parameter: str) -> float:
        """The multiple of the rate that the method `groups` gives to the parameter of this name."""
        return 1


class Logits(nn.Module):
    """A Hugging Face model that returns only its logits."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: Tensor) -> Tensor:
        logits: Tensor = self.inner(*inputs).logits
        return logits
