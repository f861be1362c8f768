"""One run: an ordinary PyTorch loop in bfloat16 autocast, judged on held-out data along the way."""

import math
import time
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional

import estune.torch

from .methods import Method, Stepper, trainable
from .task import Batch, Data, Task

MARKS = {"quarter": 0.25, "half": 0.5, "end": 1.0}
STATISTICS_BATCHES = 50


@dataclass(frozen=True)
class Result:
    loss: dict[str, float | None]  # At each mark; None once the run has diverged.
    accuracy: float | None
    updates: int
    seconds: float  # Of training alone.
    cpu_seconds: float


class Run:
    def __init__(self, task: Task, data: Data, seed: int, device: torch.device) -> None:
        self.task, self.data, self.seed, self.device = task, data, seed, device
        torch.manual_seed(seed)
        self.model = task.model().to(device).train()
        self.watched = trainable(self.model)[-1]

    def train(self, method: Method) -> Result:
        stepper = method(self.task, self.model)
        batches = self.data.batches(torch.Generator().manual_seed(self.seed))
        losses: dict[str, float | None] = {}
        steps, updates, seconds, cpu_seconds = 0, torch.tensor(0, device=self.device), 0.0, 0.0
        for mark, share in MARKS.items():
            start, cpu_start = time.perf_counter(), time.process_time()
            for batch in islice(batches, round(share * self.task.steps) - steps):
                steps += 1
                updates += self.step(stepper, batch)
            torch.get_device_module(self.device).synchronize()
            seconds += time.perf_counter() - start
            cpu_seconds += time.process_time() - cpu_start
            loss, accuracy = self.judge_in_mode(stepper) if stepper.has_modes else self.judge()
            losses[mark] = round(loss, 6) if math.isfinite(loss) else None
        if isinstance(stepper.optimizer, estune.torch.TunedOptimizer):
            stepper.optimizer.close()
        return Result(losses, accuracy, int(updates), round(seconds, 1), round(cpu_seconds, 1))

    def step(self, stepper: Stepper, batch: Batch) -> Tensor:
        """Returns whether the weights moved, which they do not on a step that is skipped or waits to be merged."""
        stepper.optimizer.zero_grad()
        loss_of(*self.predict(batch)).backward()
        if self.task.clip and stepper.clips:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.task.clip)
        before = self.watched.detach().clone()
        stepper.optimizer.step()
        if stepper.scheduler:
            stepper.scheduler.step()
        return (self.watched != before).any()

    def predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        *inputs, targets = (part.to(self.device) for part in batch)
        with torch.autocast(self.device.type, torch.bfloat16):
            return self.model(*inputs).float(), targets

    @torch.no_grad()
    def judge(self) -> tuple[float, float | None]:
        """The held-out loss and, where the targets are classes, the accuracy."""
        self.model.eval()
        loss, right, count = 0.0, 0, 0
        for outputs, targets in map(self.predict, self.data.held_out):
            loss += loss_of(outputs, targets).item() * targets.numel()
            count += targets.numel()
            if not targets.is_floating_point():
                right += int((outputs.argmax(-1) == targets).sum())
        self.model.train()
        return loss / count, None if targets.is_floating_point() else round(right / count, 6)

    @torch.no_grad()
    def judge_in_mode(self, stepper: Stepper) -> tuple[float, float | None]:
        """Schedule-Free's protocol: swap its averaged weights in, and renew batch norm's statistics for them."""
        stepper.optimizer.eval()  # type: ignore[attr-defined]
        if any(isinstance(module, nn.BatchNorm2d) for module in self.model.modules()):
            for batch in islice(self.data.batches(torch.Generator().manual_seed(self.seed)), STATISTICS_BATCHES):
                self.predict(batch)
        scores = self.judge()
        stepper.optimizer.train()  # type: ignore[attr-defined]
        return scores


def loss_of(outputs: Tensor, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return functional.mse_loss(outputs, targets)
    return functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())
