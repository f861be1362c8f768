"""The tasks that `estune bench --export` writes, rebuilt in PyTorch with the same data, weights and sample order."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

Layer = dict[str, Any]


class Network(nn.Module):
    """Runs a task's list of layers on the weights that gomlx started from."""

    def __init__(self, layers: list[Layer], arrays: dict[str, Tensor]) -> None:
        super().__init__()
        self.layers = layers
        for path, value in arrays.items():
            if path.endswith(("/mean", "/variance")):
                self.register_buffer(path, value.clone())
            else:
                self.register_parameter(path, nn.Parameter(value.clone()))

    def forward(self, x: Tensor) -> Tensor:
        return self._sequence("net", self.layers, x)

    def _sequence(self, path: str, layers: list[Layer], x: Tensor) -> Tensor:
        for i, layer in enumerate(layers):
            x = self._layer(f"{path}/{i}", layer, x)
        return x

    def _layer(self, path: str, layer: Layer, x: Tensor) -> Tensor:
        def weight(name: str) -> Tensor:
            value: Tensor = getattr(self, f"{path}/{name}")
            return value

        match layer["kind"]:
            case "dense":
                return x @ weight("weights") + weight("bias")
            case "conv":
                kernel = weight("weights").permute(3, 2, 0, 1)
                return functional.conv2d(x.movedim(-1, 1), kernel, weight("bias"), stride=2, padding=1).movedim(1, -1)
            case "embedding":
                return functional.embedding(x.long(), weight("weights").view(layer["rows"], layer["size"]))
            case "positions":
                return x + weight("weights")
            case "attention":
                query, key, value = (x @ weight(name) for name in ("query", "key", "value"))
                return functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            case "layer_norm":
                return functional.layer_norm(x, x.shape[-1:], weight("scale"), weight("bias"))
            case "batch_norm":
                mean, variance, gain, offset = map(weight, ("mean", "variance", "gain", "offset"))
                return functional.batch_norm(x.movedim(-1, 1), mean, variance, gain, offset, self.training).movedim(
                    1, -1
                )
            case "residual":
                return x + self._sequence(path, layer["inner"], x)
            case "pair_product":
                return (x[:, 0] * x[:, 1]).sum(1, keepdim=True)
            case "flatten":
                return x.flatten(1)
            case "relu":
                return x.relu()
            case "tanh":
                return x.tanh()
        raise ValueError(f"unknown layer {layer['kind']!r}")


class Task:
    """One exported task."""

    def __init__(self, path: Path) -> None:
        self.spec: dict[str, Any] = json.loads(path.read_text())
        with np.load(path.with_suffix(".npz")) as arrays:
            self.arrays = {name: torch.from_numpy(arrays[name]) for name in arrays}

    def network(self, seed: int) -> Network:
        prefix = f"seed{seed}/"
        weights = {name.removeprefix(prefix): value for name, value in self.arrays.items() if name.startswith(prefix)}
        return Network(self.spec["layers"], weights)

    def batches(self, seed: int) -> list[tuple[Tensor, Tensor]]:
        rows = self.arrays[f"order{seed}"].long()
        inputs, targets = (
            self.arrays[name][rows].split(self.spec["batch"]) for name in ("train_inputs", "train_targets")
        )
        return list(zip(inputs, targets, strict=True))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        match self.spec["loss"]:
            case "softmax":
                return functional.cross_entropy(outputs.flatten(0, -2), targets.flatten().long())
            case "squared":
                return functional.mse_loss(outputs, targets) / 2
            case "binary":
                return functional.binary_cross_entropy_with_logits(outputs, targets)
            case "gaussian":
                mean, log_spread = outputs.split(1, dim=1)
                return torch.mean(((targets - mean) * (-log_spread).exp()).square() / 2 + log_spread)
        raise ValueError(f"unknown loss {self.spec['loss']!r}")

    @torch.no_grad()
    def score(self, network: nn.Module) -> dict[str, float | bool]:
        """The outcome fields of a line of results.jsonl."""
        network.eval()
        loss = self.loss(network(self.arrays["train_inputs"]), self.arrays["train_targets"]).item()
        if not math.isfinite(loss):
            return {"diverged": True}
        score: dict[str, float | bool] = {"loss": loss - self.spec["floor"]}
        if "test_inputs" in self.arrays:
            predicted = network(self.arrays["test_inputs"]).argmax(-1).flatten()
            score["accuracy"] = (predicted == self.arrays["test_targets"].flatten()).float().mean().item()
        return score
