"""estune for Lightning: `lightning.Trainer(callbacks=[estune.lightning.Tune()])`."""

from __future__ import annotations

import functools
import importlib.util
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

from estune._trainer_run import Run, samples_in
from estune.torch import TunedOptimizer, wrap

__all__ = ["Tune"]

# Lightning comes under two names, and the trainer of each takes only its own classes.
_NAMES = [name for name in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(name.split(".")[0])]
_PACKAGES = [importlib.import_module(name) for name in _NAMES or ["lightning.pytorch"]]
if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = type("Callback", tuple(package.Callback for package in _PACKAGES), {})
_MONITORS = tuple(package.callbacks.LearningRateMonitor for package in _PACKAGES)
_DEEPSPEED = tuple(package.strategies.DeepSpeedStrategy for package in _PACKAGES)
_DEFAULT_EPOCHS = 1000
_MONITOR_HOOKS = ("on_train_start", "on_train_epoch_start", "on_train_batch_start")


class Tune(Callback):
    """Lets estune choose the step size and the batch size of each fit(). The module keeps its plain optimizer.

    The arguments are those of estune.torch.wrap. merge_steps=False keeps the batch as it is.
    """

    def __init__(
        self,
        *,
        mode: Literal["auto", "guard", "monitor"] | None = None,
        log: str | os.PathLike[str] | None = None,
        config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._options: dict[str, Any] = {"merge_steps": True, "mode": mode, "log": log, "config": config} | options
        self._run: Run | None = None
        self._monitors: list[Callback] = []
        self._samples, self._global_step = 1, 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The optimizer exists by now, and no checkpoint has been loaded into it."""
        if isinstance(trainer.strategy, _DEEPSPEED):
            raise ValueError("estune cannot tune under DeepSpeed, which takes the optimizer's steps itself; use FSDP2")
        if pl_module.device_mesh is not None and pl_module.device_mesh["tensor_parallel"].size() > 1:
            raise ValueError("estune needs each rank to have samples of its own, unlike tensor parallelism")
        if len(trainer.optimizers) != 1:
            raise ValueError(
                f"Tune takes one optimizer, not {len(trainer.optimizers)}. In configure_optimizers, call "
                "estune.torch.wrap on each, or on their list if they share one loss, and leave Tune out"
            )
        # Under manual optimization, a step's backward passes may be terms of one loss.
        found: dict[str, Any] = {"micro_batches": pl_module.automatic_optimization}
        found |= {"distributed": trainer.world_size > 1, "model": pl_module}
        self._run = Run(wrap(trainer.optimizers[0], **found | self._options), self._options)
        trainer.optimizers = [self._run.optimizer]
        self._monitors = [c for c in trainer.callbacks if isinstance(c, _MONITORS)]  # type: ignore[attr-defined]
        for monitor in self._monitors:
            for name in _MONITOR_HOOKS:
                setattr(monitor, name, functools.partial(_at_true_rates, self._run, getattr(monitor, name)))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._samples = samples_in(batch, getattr(trainer.train_dataloader, "batch_size", None), trainer.is_last_batch)
        self._global_step = trainer.global_step
        if self._run:
            self._run.expect_steps(_steps_left(trainer, batch_idx))

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._run:
            self._run.optimizer.count(self._samples)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._run is None or trainer.global_step == self._global_step:
            return
        trainer.should_stop |= self._run.optimizer.stopped
        trainer.progress_bar_metrics["step_size"] = self._run.known_step_size()
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if trainer.loggers and every and trainer.global_step % every == 0:
            _log(trainer, self._run.take_metrics())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run and not trainer.sanity_checking:
            self._run.log_evaluation(_validated(trainer, "loss"), _validated(trainer, "acc(uracy)?"))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            _log(trainer, self._run.take_events())

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_run()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end_run()

    def _end_run(self) -> None:
        """The closed optimizer stays with the trainer, which can still save a checkpoint."""
        for monitor in self._monitors:
            for name in _MONITOR_HOOKS:
                delattr(monitor, name)
        if self._run:
            self._run.optimizer.close()
        self._run, self._monitors = None, []


def _steps_left(trainer: Trainer, batch_idx: int) -> float:
    """Unlike estimated_stepping_batches, it holds when the accumulation or the data change during the run."""
    steps = trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else math.inf
    batches, epochs, together = trainer.num_training_batches, trainer.max_epochs or -1, trainer.accumulate_grad_batches
    is_default = epochs == _DEFAULT_EPOCHS and trainer.early_stopping_callback  # Its warm-up would outlast the run.
    if batches == math.inf or epochs < 0 or is_default:
        return steps
    return min(steps, (epochs - trainer.current_epoch) * math.ceil(batches / together) - batch_idx // together)


def _log(trainer: Trainer, metrics: dict[str, float]) -> None:
    for logger in trainer.loggers if metrics else ():
        logger.log_metrics(metrics, step=trainer.global_step - 1)  # Lightning's own logs count from 0.


def _validated(trainer: Trainer, name: str) -> Tensor | None:
    pattern = re.compile(f"val(id|idation)?[_/ ]{name}")
    return next((value for key, value in trainer.callback_metrics.items() if pattern.fullmatch(key)), None)


class _PlainTrainer:
    """The trainer with its plain optimizer, after whose class a LearningRateMonitor names its series."""

    def __init__(self, trainer: Trainer, optimizer: TunedOptimizer) -> None:
        self._trainer, self.optimizers = trainer, [optimizer.wrapped]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


def _at_true_rates(run: Run, hook: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """A LearningRateMonitor reads the groups, which otherwise keep the rates that the schedulers work on."""
    groups = run.optimizer.param_groups
    own = [group["lr"] for group in groups]
    try:
        for group, rate in zip(groups, run.rates(), strict=True):
            group["lr"] = rate
        hook(_PlainTrainer(trainer, run.optimizer), *args, **kwargs)
    finally:
        for group, rate in zip(groups, own, strict=True):
            group["lr"] = rate
