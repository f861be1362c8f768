"""Logistic regression in NumPy, tuned through `estune pipe` with probes, averaging and batch growth.

Usage: python train.py [path of estune]
"""

import json
import subprocess
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
STEPS, FIRST_BATCH = 2000, 16

random = np.random.default_rng(0)
features = random.normal(size=(20_000, 20)) * np.geomspace(0.3, 3, 20)
truth = random.normal(size=20) / 2
labels = (random.random(len(features)) < 1 / (1 + np.exp(-features @ truth))).astype(float)


def mean_loss(weights: Array, x: Array, y: Array) -> float:
    return float(np.mean(np.logaddexp(0, x @ weights) - y * (x @ weights)))


def sample_grads(weights: Array, x: Array, y: Array) -> Array:
    errors: Array = 0.5 + 0.5 * np.tanh(x @ weights / 2) - y
    return x * errors[:, None]


command = [sys.argv[1] if len(sys.argv) > 1 else "estune", "pipe", "--steps", str(STEPS)]
with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as estune:

    def ask(line: dict[str, Any]) -> Any:
        assert estune.stdin and estune.stdout
        print(json.dumps(line), file=estune.stdin, flush=True)
        reply = json.loads(estune.stdout.readline())
        if "error" in reply:
            sys.exit(reply["error"])
        return reply

    start = previous = weights = lead = np.zeros(20)
    reply = ask({"command": "status"})  # It says what the first step should measure.
    while reply["samples"] < STEPS * FIRST_BATCH and not reply.get("stop"):
        batch = random.integers(len(features), size=reply.get("next_batch_size", FIRST_BATCH))
        x, y = features[batch], labels[batch]
        grads = sample_grads(weights, x, y)
        grad = grads.mean(axis=0)
        line = {
            "loss": mean_loss(weights, x, y),
            "batch_size": len(batch),
            "grad_norm_sq": grad @ grad,
            "sample_grad_norm_sq": np.mean(np.sum(grads**2, axis=1)),
            "distance_sq": np.sum((weights - start) ** 2),
            "weight_norm_sq": weights @ weights,
            "can_average": True,
        }
        if "probe" in reply["measure"]:  # This batch again, at the weights before the last update.
            step, grad_before = weights - previous, sample_grads(previous, x, y).mean(axis=0)
            line["probe"] = {"curvature": (grad - grad_before) @ step, "step_norm_sq": step @ step}
        reply = ask(line)
        if not reply.get("skip"):
            update, average = -reply["step_size"] * grad, reply.get("average", {"push": 0, "fade": 1})
            previous, weights = weights, weights + average["push"] * lead + update
            lead = (1 - average["fade"]) * (lead + update)

print(f"updates {reply['step']}, last batch {reply['batch_size']}, L {reply['L']:.3f}")
print(f"loss {mean_loss(weights, features, labels):.4f}, true weights' loss {mean_loss(truth, features, labels):.4f}")
