"""A U-Net from scratch that predicts the noise in pictures of CIFAR-100, under the cosine noise schedule."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..data import epochs, in_batches, read_images
from ..task import Batch, Data, Task

FREQUENCIES = 16


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = convolution(width, width), convolution(width, width)
        self.time = nn.Sequential(nn.Linear(2 * FREQUENCIES, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(x) + self.time(time)[..., None, None])
        return x + change


class Level(nn.Module):
    """One resolution of the U, with the coarser ones inside it."""

    def __init__(self, width: int, *coarser: int) -> None:
        super().__init__()
        self.before = Residual(width)
        self.inner = Level(*coarser) if coarser else None
        if coarser:
            self.down, self.up = nn.Conv2d(width, coarser[0], 2, 2), nn.Conv2d(coarser[0], width, 1)
            self.after = Residual(width)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        fine: Tensor = self.before(x, time)
        if self.inner:
            coarse = self.up(self.inner(self.down(fine), time))
            fine = self.after(fine + functional.interpolate(coarse, scale_factor=2), time)
        return fine


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.stem, self.levels, self.head = (
            nn.Conv2d(3, widths[0], 3, padding=1),
            Level(*widths),
            convolution(widths[0], 3),
        )

    def forward(self, images: Tensor, times: Tensor) -> Tensor:
        angles = times[:, None] * torch.logspace(0, 2, FREQUENCIES, device=times.device)
        x = self.stem(images.contiguous(memory_format=torch.channels_last))
        noise: Tensor = self.head(self.levels(x, torch.cat([angles.sin(), angles.cos()], 1)))
        return noise


def noised(images: Tensor, generator: torch.Generator) -> Batch:
    times, noise = torch.rand(len(images), generator=generator), torch.randn(images.shape, generator=generator)
    angles = times.view(-1, 1, 1, 1) * torch.pi / 2
    return angles.cos() * images + angles.sin() * noise, times, noise


@dataclass(frozen=True, kw_only=True)
class Diffusion(Task):
    source = "images"

    images: int
    widths: tuple[int, ...]

    def data(self, path: Path) -> Data:
        train, _ = read_images(path, "train", self.images)
        held_out, _ = read_images(path, "test", self.images // 10)

        def batches(generator: torch.Generator) -> Iterator[Batch]:
            return (noised(train[rows], generator) for rows in epochs(len(train), self.batch, generator))

        return Data(batches, in_batches(*noised(held_out, torch.Generator().manual_seed(0))))

    def model(self) -> nn.Module:
        return UNet(self.widths)
