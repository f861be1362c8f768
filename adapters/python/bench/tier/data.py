"""Reads the three kinds of data, and deals them into batches."""

import tarfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from .task import Batch, Data

CIFAR_CLASSES = 100
CIFAR_RECORD = 2 + 3 * 32 * 32
EVALUATION_BATCH = 100


class DataError(ValueError):
    """A file is not what the task needs."""


def read_text(path: Path) -> Tensor:
    """The file's bytes."""
    return torch.tensor(bytearray(path.read_bytes()), dtype=torch.uint8)


def read_sentences(path: Path) -> tuple[list[str], Tensor]:
    """Lines of a sentence, a tab and a label of 0 or 1."""
    sentences, labels = [], []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").split("\n"), 1):
        if line.strip():
            sentence, _, label = line.rstrip().rpartition("\t")
            if not sentence or label not in ("0", "1"):
                raise DataError(
                    f"{path}, line {number}: want a sentence, a tab, and 0 or 1, but it ends {line[-30:]!r}"
                )
            sentences.append(sentence)
            labels.append(int(label))
    if not sentences:
        raise DataError(f"{path} has no sentences")
    return sentences, torch.tensor(labels)


def read_images(path: Path, split: str, limit: int) -> tuple[Tensor, Tensor]:
    """The first pictures of a split of cifar-100-binary.tar.gz, from −1 to 1, and their fine labels."""
    try:
        with tarfile.open(path) as archive:
            file = archive.extractfile(f"cifar-100-binary/{split}.bin")
            content = bytearray(file.read(limit * CIFAR_RECORD) if file else b"")
        records = torch.frombuffer(content, dtype=torch.uint8).view(-1, CIFAR_RECORD)
    except (tarfile.TarError, EOFError, KeyError, ValueError, RuntimeError) as error:
        raise DataError(f"{path} is not an archive of CIFAR-100 in its binary layout") from error
    return records[:, 2:].reshape(-1, 3, 32, 32) / 127.5 - 1, records[:, 1].long()


def epochs(count: int, batch: int, generator: torch.Generator) -> Iterator[Tensor]:
    """The rows of full batches, from one shuffled epoch after another."""
    if count < batch:
        raise DataError(f"{count} samples are too few for a batch of {batch}")
    while True:
        yield from torch.randperm(count, generator=generator)[: count - count % batch].split(batch)


def next_tokens(tokens: Tensor, context: int, batch: int, held_out_tokens: int) -> Data:
    """Windows from anywhere in the first nine tenths, and evenly spaced ones from the rest to judge by."""
    train, rest = tokens.tensor_split([len(tokens) * 9 // 10])
    if len(rest) <= context:
        raise DataError(f"the text has {len(tokens)} tokens, and needs more than {10 * context}")

    def windows(part: Tensor, starts: Tensor) -> Batch:
        rows = part[starts[:, None] + torch.arange(context + 1)].long()
        return rows[:, :-1], rows[:, 1:]

    def batches(generator: torch.Generator) -> Iterator[Batch]:
        while True:
            yield windows(train, torch.randint(len(train) - context, (batch,), generator=generator))

    count = held_out_tokens // context
    starts = torch.arange(count) * (len(rest) - context) // count
    return Data(batches, [windows(rest, some) for some in starts.split(batch)])


def labelled_images(path: Path, count: int, batch: int, shift: int) -> Data:
    """Training pictures are mirrored at random, and moved by up to `shift` pixels."""
    images, labels = read_images(path, "train", count)
    padded = functional.pad(images, [shift] * 4, mode="reflect").unfold(2, 32, 1).unfold(3, 32, 1)

    def batches(generator: torch.Generator) -> Iterator[Batch]:
        for rows in epochs(len(images), batch, generator):
            down, right = torch.randint(2 * shift + 1, (2, batch), generator=generator)
            moved = padded[rows, :, down, right]
            mirrored = torch.rand(batch, 1, 1, 1, generator=generator) < 0.5
            yield torch.where(mirrored, moved.flip(3), moved), labels[rows]

    return Data(batches, in_batches(*read_images(path, "test", max(1000, count // 5))))


def in_batches(*columns: Tensor) -> list[Batch]:
    return list(zip(*(column.split(EVALUATION_BATCH) for column in columns), strict=True))
