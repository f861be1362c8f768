import torch
import transformers
from torch import nn
from trainers import network, noisy_rows

from estune.transformers import tune

QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no", "output_dir": "out"}


class Regression(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.net = network(dropout)

    def forward(self, row, x, labels):
        return {"loss": nn.functional.mse_loss(self.net(x), labels)}


class Witness(transformers.Trainer):
    """A subclass with a side effect of its own."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        if model.training:
            vars(self).setdefault("rows", []).extend(inputs["row"].tolist())
        return super().compute_loss(model, inputs, *args, **kwargs)


def plain(dropout=0.0, parts=None, **arguments):
    data = [dict(zip(("row", "x", "labels"), row, strict=True)) for row in zip(*noisy_rows(), strict=True)]
    arguments = QUIET | {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 250} | arguments
    parts = {"model": Regression(dropout), "train_dataset": data, "eval_dataset": data} | (parts or {})
    return Witness(args=transformers.TrainingArguments(**arguments), **parts)


def tuned(log="run.jsonl", **arguments):
    return tune(plain(**arguments), log=log)


def texts():
    """Counting, from a random start."""
    starts = torch.randint(2, 24, (128, 1), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in (starts + torch.arange(8)).tolist()]


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
