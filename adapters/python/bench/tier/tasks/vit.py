"""A vision transformer from scratch, on CIFAR-100."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from ..data import CIFAR_CLASSES, labelled_images
from ..task import Data, Task
from .transformer import Transformer


class Patches(nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images).flatten(2).mT


@dataclass(frozen=True, kw_only=True)
class Vit(Task):
    source = "images"

    images: int
    patch: int
    width: int
    depth: int
    heads: int

    def data(self, path: Path) -> Data:
        return labelled_images(path, self.images, self.batch, shift=4)

    def model(self) -> nn.Module:
        patches, count = Patches(3, self.width, self.patch, self.patch), (32 // self.patch) ** 2
        return Transformer(patches, count, self.width, self.depth, self.heads, CIFAR_CLASSES, causal=False)
