"""A fine-tune of a whole pretrained encoder, on the sentences of SST-2 (Socher et al., 2013)."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto import AutoModelForSequenceClassification, AutoTokenizer

from ..data import EVALUATION_BATCH, epochs, read_sentences
from ..task import Batch, Data, Logits, Task

SORTED_BATCHES = 8


class Sentences:
    def __init__(self, path: Path, checkpoint: str) -> None:
        texts, self.labels = read_sentences(path)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        self.tokens = [torch.tensor(row) for row in tokenizer(texts, truncation=True)["input_ids"]]
        self.lengths = torch.tensor([len(row) for row in self.tokens])

    def by_length(self, rows: Tensor, size: int) -> list[Batch]:
        """Batches of sentences of like length, which need little padding."""
        return [self.padded(some) for some in rows[self.lengths[rows].argsort(stable=True)].split(size)]

    def padded(self, rows: Tensor) -> Batch:
        tokens = pad_sequence([self.tokens[row] for row in rows], batch_first=True)
        return tokens, torch.arange(tokens.shape[1]) < self.lengths[rows, None], self.labels[rows]


@dataclass(frozen=True, kw_only=True)
class Encoder(Task):
    source = "sentences"

    checkpoint: str = "sentence-transformers/all-MiniLM-L6-v2"

    def data(self, path: Path) -> Data:
        train, held_out = (Sentences(path / name, self.checkpoint) for name in ("train.tsv", "dev.tsv"))

        def batches(generator: torch.Generator) -> Iterator[Batch]:
            for rows in epochs(len(train.labels), SORTED_BATCHES * self.batch, generator):
                alike = train.by_length(rows, self.batch)
                yield from (alike[i] for i in torch.randperm(len(alike), generator=generator))

        return Data(batches, held_out.by_length(torch.arange(len(held_out.labels)), EVALUATION_BATCH))

    def model(self) -> nn.Module:
        return Logits(AutoModelForSequenceClassification.from_pretrained(self.checkpoint, attn_implementation="eager"))

    def group_factor(self, parameter: str) -> float:
        return 10 if "classifier" in parameter else 1
