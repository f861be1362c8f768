"""Trains the problem of parity_test.go in PyTorch, once with each optimizer, and logs each run beside the problem."""

import json
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import estune.torch

folder = Path(sys.argv[1])
problem = json.loads((folder / "problem.json").read_text())
torch.set_default_dtype(torch.float64)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.out = (nn.Parameter(torch.tensor(problem[name])) for name in ("Hidden", "Out"))

    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(x @ self.hidden) @ self.out


for name in ("sgd", "momentum", "adamw"):
    model = Network()
    optimizer = {
        "sgd": torch.optim.SGD(model.parameters()),
        "momentum": torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=0.01),
        "adamw": torch.optim.AdamW(model.parameters(), eps=1e-7, weight_decay=0.01),
    }[name]
    size = len(problem["X"][0])
    opt = estune.torch.wrap(optimizer, total_steps=len(problem["X"]), batch_size=size, log=folder / f"{name}.jsonl")
    for x, y in zip(problem["X"], problem["Y"], strict=True):
        opt.zero_grad()
        inputs, targets = torch.tensor(x), torch.tensor(y)
        opt.measure_samples(model, nn.functional.mse_loss, inputs, targets)  # As gomlx does by itself.
        nn.functional.mse_loss(model(inputs), targets).backward()
        opt.step()
    opt.close()
