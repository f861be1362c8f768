"""A GPT from scratch, on the bytes of a text."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from ..data import next_tokens, read_text
from ..task import Data, Task
from .transformer import Transformer

BYTES = 256


@dataclass(frozen=True, kw_only=True)
class Gpt(Task):
    source = "text"

    context: int
    width: int
    depth: int
    heads: int
    held_out_tokens: int

    def data(self, path: Path) -> Data:
        return next_tokens(read_text(path), self.context, self.batch, self.held_out_tokens)

    def model(self) -> nn.Module:
        embedding = nn.Embedding(BYTES, self.width)
        return Transformer(embedding, self.context, self.width, self.depth, self.heads, BYTES, causal=True)

    def group_factor(self, parameter: str) -> float:
        return 4 if "embedding" in parameter else 1
