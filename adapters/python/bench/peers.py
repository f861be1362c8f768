"""Runs estune and its peers in PyTorch on the tasks of `estune bench --export`, and adds the results to its file.

Needs: pip install prodigyopt dadaptation dog-optimizer schedulefree prodigy-plus-schedule-free mechanic-pytorch
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peers_network import Network, Task
from tier.methods import WARM_UP, peer, schedule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR

import estune.torch

ADAM_DECAY = 0.01
MOMENTUM = {"sgd": 0.0, "momentum": 0.9}


class Run:
    """One seed of one task."""

    def __init__(self, task: Task, seed: int) -> None:
        self.task, self.network, self.batches = task, task.network(seed), task.batches(seed)
        self.steps: int = task.spec["steps"]
        self.optimizer: str = task.spec["optimizer"]
        self.is_adam = self.optimizer == "adamw"
        self.weights = list(self.network.parameters())

    def own_optimizer(self) -> tuple[Any, dict[str, float]]:
        """The class and the settings of the baseline's optimizer."""
        if self.is_adam:
            return torch.optim.AdamW, {"weight_decay": ADAM_DECAY}
        return torch.optim.SGD, {"momentum": MOMENTUM[self.optimizer]}

    def train(self, optimizer: Optimizer, after_step: Callable[[], object] = lambda: None) -> Network:
        @torch.enable_grad()  # Mechanic calls it without.
        def closure(inputs: Tensor, targets: Tensor) -> Any:
            optimizer.zero_grad()
            loss = self.task.loss(self.network(inputs), targets) + self.task.spec["offset"]
            loss.backward()
            return loss

        for inputs, targets in self.batches:
            if not optimizer.step(partial(closure, inputs, targets)).isfinite():  # type: ignore[attr-defined]
                break
            after_step()
        return self.network

    def train_without_schedule(self, optimizer: Any) -> Network:
        """Ends on Schedule-Free's averaged weights, with batch norm's statistics to match."""
        optimizer.train()
        self.train(optimizer)
        optimizer.eval()
        with torch.no_grad():
            for inputs, _ in self.batches[:50]:
                self.network(inputs)
        return self.network


def auto_torch(run: Run) -> nn.Module:
    kind, settings = run.own_optimizer()
    inner = kind(run.weights, **settings)
    return run.train(
        estune.torch.wrap(inner, total_steps=run.steps, batch_size=run.task.spec["batch"], model=run.network)
    )


def prodigy(run: Run) -> nn.Module:
    """A rate of 1 under cosine annealing. Prodigy is a form of Adam on every task."""
    optimizer = peer("prodigyopt", "Prodigy")(run.weights, lr=1.0, weight_decay=ADAM_DECAY * run.is_adam)
    return run.train(optimizer, CosineAnnealingLR(optimizer, run.steps).step)


def d_adaptation(run: Run) -> nn.Module:
    """A rate of 1 under warm-up and cosine decay."""
    if run.is_adam:
        optimizer = peer("dadaptation", "DAdaptAdam")(run.weights, lr=1.0, weight_decay=ADAM_DECAY, decouple=True)
    else:
        optimizer = peer("dadaptation", "DAdaptSGD")(run.weights, lr=1.0, momentum=MOMENTUM[run.optimizer])
    return run.train(optimizer, schedule(optimizer, run.steps, "cosine").step)


def dog(run: Run) -> nn.Module:
    """No schedule, the averaged weights, and a longer first step under batch norm. L-DoG stands in for Adam."""
    first_step = 1e-4 if list(run.network.buffers()) else 1e-6
    optimizer = peer("dog", "LDoG" if run.is_adam else "DoG")(run.weights, reps_rel=first_step)
    averager = peer("dog", "PolynomialDecayAverager")(run.network)
    run.train(optimizer, averager.step)
    averaged: nn.Module = averager.averaged_model
    return averaged


def schedule_free(run: Run, tuned: bool) -> nn.Module:
    """With warm-up, at its default rate or at the multiple of the sweep's best that its authors suggest."""
    settings: dict[str, float] = {"warmup_steps": round(WARM_UP * run.steps), "weight_decay": ADAM_DECAY * run.is_adam}
    if tuned:
        settings["lr"] = run.task.spec["tuned_rate"] * {"sgd": 1, "momentum": 10, "adamw": 3}[run.optimizer]
    optimizer = peer("schedulefree", "AdamWScheduleFree" if run.is_adam else "SGDScheduleFree")(run.weights, **settings)
    return run.train_without_schedule(optimizer)


def prodigy_schedule_free(run: Run) -> nn.Module:
    """Its defaults, with no schedule. It is a form of Adam on every task."""
    kind = peer("prodigyplus", "ProdigyPlusScheduleFree")
    return run.train_without_schedule(kind(run.weights, weight_decay=ADAM_DECAY * run.is_adam))


def mechanic(run: Run) -> nn.Module:
    """The task's own optimizer at a rate of 1, under warm-up and linear decay."""
    kind, settings = run.own_optimizer()
    optimizer = peer("mechanic_pytorch", "mechanize")(kind)(run.weights, lr=1.0, **settings)
    return run.train(optimizer, schedule(optimizer, run.steps, "linear").step)


METHODS: dict[str, Callable[[Run], nn.Module]] = {
    "auto-torch": auto_torch,
    "prodigy": prodigy,
    "d-adaptation": d_adaptation,
    "dog": dog,
    "schedule-free": partial(schedule_free, tuned=False),
    "schedule-free-tuned": partial(schedule_free, tuned=True),
    "prodigy-schedule-free": prodigy_schedule_free,
    "mechanic": mechanic,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the --out folder of `estune bench --export`")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()
    paths = sorted((arguments.folder / "tasks").glob("*.json"))
    if not paths:
        parser.error(f"{arguments.folder} has no tasks; run `estune bench --export` first")
    torch.set_num_threads(1)
    with (arguments.folder / "results.jsonl").open("a") as results:
        for task in map(Task, paths):
            if (optimizer := task.spec["optimizer"]) not in (*MOMENTUM, "adamw"):
                print(f"skipped {task.spec['name']}: the peers have no form of {optimizer}", flush=True)
                continue
            for method in arguments.methods:
                for seed in range(task.spec["seeds"]):
                    line = {
                        "task": task.spec["name"],
                        "fingerprint": task.spec["fingerprint"],
                        "method": method,
                        "seed": seed,
                    }
                    line |= {"updates": task.spec["steps"], **task.score(METHODS[method](Run(task, seed)))}
                    print(json.dumps(line), file=results, flush=True)
            print("finished", task.spec["name"], flush=True)


if __name__ == "__main__":
    main()
