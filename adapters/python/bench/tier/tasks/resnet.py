"""A fine-tune of a whole pretrained ResNet with a new head, on enlarged pictures of CIFAR-100."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.auto import AutoModelForImageClassification

from ..data import CIFAR_CLASSES, labelled_images
from ..task import Data, Logits, Task

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


class AsImageNet(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, images: Tensor) -> Tensor:
        mean, deviation = images.new_tensor([IMAGENET_MEAN, IMAGENET_DEVIATION])[..., None, None]
        images = (((images + 1) / 2 - mean) / deviation).contiguous(memory_format=torch.channels_last)
        return functional.interpolate(images, self.side, mode="bilinear")


@dataclass(frozen=True, kw_only=True)
class ResNet(Task):
    source = "images"

    checkpoint: str = "microsoft/resnet-18"
    images: int
    side: int

    def data(self, path: Path) -> Data:
        return labelled_images(path, self.images, self.batch, shift=2)

    def model(self) -> nn.Module:
        pretrained = AutoModelForImageClassification.from_pretrained(
            self.checkpoint, num_labels=CIFAR_CLASSES, ignore_mismatched_sizes=True
        )
        return nn.Sequential(AsImageNet(self.side), Logits(pretrained.to(memory_format=torch.channels_last)))

    def group_factor(self, parameter: str) -> float:
        return 10 if "classifier" in parameter else 1
