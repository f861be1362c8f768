"""estune for Hugging Face's Trainer and its subclasses: `estune.transformers.tune(trainer)`, before `train()`."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from transformers import (
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from estune._trainer_run import Run, samples_in
from estune.torch import _accelerate, wrap

__all__ = ["tune"]


def tune[T: Trainer](
    trainer: T,
    *,
    mode: Literal["auto", "guard", "monitor"] | None = None,
    log: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    **options: Any,
) -> T:
    """Let estune choose the step size and the batch size of each train(), and return the trainer.

    The arguments are those of estune.torch.wrap. merge_steps=False keeps the batch as it is.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"tune takes a transformers.Trainer, not {type(trainer).__name__}")
    callbacks = trainer.callback_handler.callbacks
    if any(isinstance(callback, _Tuning) for callback in callbacks):
        raise ValueError("this trainer is tuned already")
    _check(trainer)
    options = {"merge_steps": True, "mode": mode, "log": log, "config": config} | options
    callbacks += [_Tuning(trainer, options), _Brief()]
    return trainer


def _check(trainer: Trainer) -> None:
    args = trainer.args
    if trainer.is_deepspeed_enabled:
        raise ValueError("estune cannot tune under DeepSpeed, which takes the optimizer's steps itself; use FSDP2")
    if trainer.optimizer is None and any(name in args.optim for name in ("lomo", "layerwise")):
        raise ValueError("estune cannot tune LOMO or a layerwise optimizer, which update during the backward pass")
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise ValueError("estune needs each rank to have samples of its own, unlike tensor or context parallelism")


def _place(callback: TrainerCallback) -> int:
    """All callbacks get one dict of logs. The trackers must see it after _Tuning, and the console after _Brief."""
    if isinstance(callback, PrinterCallback | ProgressCallback):
        return 3
    return {_Tuning: 0, _Brief: 2}.get(type(callback), 1)


class _Brief(TrainerCallback):
    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        for key in [key for key in given["logs"] if key.startswith("estune/") and key != "estune/batch_size"]:
            del given["logs"][key]


class _Tuning(TrainerCallback):
    """No callback sees the optimizer before a checkpoint is loaded into it, or a batch, so two methods are extended."""

    def __init__(self, trainer: Trainer, options: dict[str, Any]) -> None:
        self._trainer, self._options = trainer, options
        self._run: Run | None = None
        self._prepared: Any = None
        self._create_scheduler, self._training_step = trainer.create_scheduler, trainer.training_step
        vars(trainer).update(create_scheduler=self.create_scheduler, training_step=self.training_step)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """train() calls it once the optimizer is final."""
        scheduler, trainer = self._create_scheduler(*args, **kwargs), self._trainer
        if trainer.is_in_train and trainer.optimizer is not None:
            self._end_run()  # One that raised, as under auto_find_batch_size.
            found = {"distributed": trainer.args.world_size > 1, "model": trainer.model}
            self._prepared = wrap(trainer.optimizer, **found | self._options)
            self._run = Run(self._prepared.optimizer, self._options)
            trainer.callback_handler.callbacks.sort(key=_place)
        return scheduler

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._run:
            trainer = self._trainer
            passes = trainer.args.gradient_accumulation_steps * trainer.args.world_size
            usual = trainer.get_total_train_batch_size(trainer.args) // passes
            self._run.optimizer.count(samples_in(inputs, usual, trainer.accelerator.gradient_state.end_of_dataloader))
        return self._training_step(model, inputs, *args, **kwargs)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._run is None:
            raise RuntimeError("estune cannot reach the optimizer of a train() that does not call create_scheduler")

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._run:
            self._run.expect_steps(state.max_steps - state.global_step)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._run:
            control.should_training_stop |= self._run.optimizer.stopped

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        if self._run is None:
            return
        logs, added = given["logs"], {}
        if "learning_rate" in logs:
            added = {"learning_rate": self._run.rates()[0]} | self._run.take_metrics()
        elif "train_runtime" in logs:
            added = self._run.take_events()
        logs.update(added)
        state.log_history[-1].update(added)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        if self._run:
            self._run.log_evaluation(given["metrics"].get("eval_loss"), given["metrics"].get("eval_accuracy"))

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._end_run()

    def _end_run(self) -> None:
        if self._run:
            self._run.optimizer.close()
            _accelerate.put_inside(self._prepared, self._run.optimizer.wrapped)
        self._run = self._prepared = None
