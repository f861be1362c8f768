"""LoRA on a pretrained GPT-2, whose own weights are frozen in bfloat16."""

from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.models.auto import AutoModelForCausalLM, AutoTokenizer

from ..data import next_tokens
from ..task import Data, Logits, Task


@dataclass(frozen=True, kw_only=True)
class Lora(Task):
    source = "text"

    checkpoint: str = "distilbert/distilgpt2"
    rank: int = 8
    context: int
    held_out_tokens: int

    def data(self, path: Path) -> Data:
        text = path.read_text(encoding="utf-8", errors="replace")
        tokens = AutoTokenizer.from_pretrained(self.checkpoint)(text, verbose=False)["input_ids"]
        return next_tokens(torch.tensor(tokens), self.context, self.batch, self.held_out_tokens)

    def model(self) -> nn.Module:
        frozen = AutoModelForCausalLM.from_pretrained(
            self.checkpoint, dtype=torch.bfloat16, attn_implementation="eager", use_cache=False
        )
        adapters = LoraConfig(r=self.rank, lora_alpha=2 * self.rank, target_modules=["c_attn"], fan_in_fan_out=True)
        return Logits(get_peft_model(frozen, adapters))

    def group_factor(self, parameter: str) -> float:
        return 4 if "lora_B" in parameter else 0.5
