"""The models and the data of the overhead benchmarks."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

Data = list[tuple[Tensor, Tensor]]


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def wide_mlp(width: int = 1024) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )


def deep_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in (1, 16), (16, 32), (32, 64), (64, 128):
        layers += nn.Conv2d(inputs, outputs, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))


def transformer(depth: int = 4) -> nn.Module:
    """Seven patches, and 12 small tensors a block."""
    blocks = (nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(depth))
    patches = nn.Flatten(), nn.Unflatten(1, (7, 112)), nn.Linear(112, 32)
    return nn.Sequential(*patches, *blocks, nn.Flatten(), nn.Linear(224, 10))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()

        def layer(inputs: int, size: int, stride: int) -> list[nn.Module]:
            return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]

        self.path = nn.Sequential(*layer(inputs, 3, outputs // inputs), nn.ReLU(inplace=True), *layer(outputs, 3, 1))
        self.shortcut = nn.Sequential(*(layer(inputs, 1, 2) if outputs > inputs else ()))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.path(x) + self.shortcut(x))


def resnet18(width: int = 64) -> nn.Module:
    """The form for CIFAR."""
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
    blocks = itertools.starmap(Residual, itertools.pairwise(widths))
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, 100))


class GPT(nn.Module):
    """It has 98 million weights."""

    WORDS, LENGTH = 8192, 512

    def __init__(self, depth: int = 12, width: int = 768) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(self.WORDS, width), nn.Parameter(torch.zeros(self.LENGTH, width))
        form: dict[str, Any] = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(width, 12, 4 * width, **form) for _ in range(depth))
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, self.WORDS))

    def forward(self, x: Tensor) -> Any:
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        x = self.words(x) + self.places[: x.shape[1]]
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.out(x).flatten(0, 1)


class LSTM(nn.Module):
    """It reads a picture row by row."""

    def __init__(self) -> None:
        super().__init__()
        self.cells, self.out = nn.LSTM(28, 128, 2, batch_first=True), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Any:
        return self.out(self.cells(x[:, 0])[0][:, -1])


def tokens(words: int, *shape: int) -> Tensor:
    """They follow Zipf's law."""
    return (words ** torch.rand(shape, generator=torch.Generator().manual_seed(1))).long() - 1


def texts(count: int, size: int, length: int) -> Data:
    return [(x[:, :-1], x[:, 1:].flatten()) for x in tokens(GPT.WORDS, count, size, length + 1)]


def batches(count: int, size: int, shape: tuple[int, ...] = (1, 28, 28)) -> Data:
    """Ten overlapping classes, so that the loss falls and the gradient stays noisy."""
    generator = torch.Generator().manual_seed(1)
    centres = torch.randn(10, *shape, generator=generator) / 10
    labels = torch.randint(10, (count, size), generator=generator)
    return [(centres[y] + torch.randn(size, *shape, generator=generator), y) for y in labels]
