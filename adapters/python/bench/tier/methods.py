"""The ways to step: a schedule at a given rate, estune, and the peers that take no rate."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LRScheduler

import estune.torch

from .task import Task

WARM_UP = 0.05
DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


@dataclass(frozen=True)
class Stepper:
    optimizer: Optimizer
    scheduler: LRScheduler | None = None
    clips: bool = True
    has_modes: bool = False  # The optimizer's own eval() puts the weights to be judged in place.


Method = Callable[[Task, nn.Module], Stepper]


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [p for p in model.parameters() if p.requires_grad]


def own_optimizer(
    task: Task, weights: Any, rate: float, change: Callable[[type], type] = lambda kind: kind
) -> Optimizer:
    kind, settings = (torch.optim.AdamW, {}) if task.optimizer == "adamw" else (torch.optim.SGD, {"momentum": 0.9})
    optimizer: Optimizer = change(kind)(weights, lr=rate, weight_decay=task.weight_decay, fused=True, **settings)
    return optimizer


def schedule(optimizer: Optimizer, steps: int, decay: str) -> LRScheduler:
    return LambdaLR(optimizer, lambda step: min(1, (step + 1) / (WARM_UP * steps)) * DECAYS[decay](step / steps))


def swept(task: Task, model: nn.Module, decay: str, rate: float) -> Stepper:
    optimizer = own_optimizer(task, trainable(model), rate)
    return Stepper(optimizer, schedule(optimizer, task.steps, decay))


def grouped(task: Task, model: nn.Module, decay: str, rate: float) -> Stepper:
    groups: dict[float, list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups.setdefault(task.group_factor(name), []).append(parameter)
    optimizer = own_optimizer(task, [{"params": group, "lr": rate * factor} for factor, group in groups.items()], rate)
    return Stepper(optimizer, schedule(optimizer, task.steps, decay))


def tuned(task: Task, model: nn.Module, method: str, config: Path | None, log: Path | None) -> Stepper:
    return Stepper(
        estune.torch.wrap(
            own_optimizer(task, trainable(model), 1e-3),  # PyTorch's default, which auto mode does not read.
            total_steps=None if method == "unknown-length" else task.steps,
            batch_size=task.batch,
            merge_steps=method == "growth",
            model=model,
            config=config,
            log=log,
        )
    )


def peer(module: str, name: str) -> Any:
    """Imports late, so that a peer need be installed only to be run."""
    return getattr(importlib.import_module(module), name)


def prodigy(task: Task, model: nn.Module) -> Stepper:
    """A rate of 1 under cosine annealing. It is a form of Adam on every task."""
    optimizer = peer("prodigyopt", "Prodigy")(trainable(model), lr=1.0, weight_decay=task.weight_decay)
    return Stepper(optimizer, CosineAnnealingLR(optimizer, task.steps))


def prodigy_schedule_free(task: Task, model: nn.Module) -> Stepper:
    """Its defaults, with no schedule and no clipping."""
    optimizer = peer("prodigyplus", "ProdigyPlusScheduleFree")(trainable(model), weight_decay=task.weight_decay)
    optimizer.train()
    return Stepper(optimizer, clips=False, has_modes=True)


def mechanic(task: Task, model: nn.Module) -> Stepper:
    """The task's own optimizer at a rate of 1, under warm-up and linear decay."""
    optimizer = own_optimizer(task, trainable(model), 1.0, peer("mechanic_pytorch", "mechanize"))
    return Stepper(optimizer, schedule(optimizer, task.steps, "linear"))


ESTUNE = ("auto", "unknown-length", "growth")
PEERS: dict[str, Method] = {"prodigy": prodigy, "prodigy-schedule-free": prodigy_schedule_free, "mechanic": mechanic}
