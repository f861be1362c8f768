"""The optimizer that asks estune for each step size."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from estune._pipe import PipeError
from estune.torch import _accelerate, _private, _state
from estune.torch._backward import watch
from estune.torch._batch import Squares
from estune.torch._chain import Chain, logger
from estune.torch._joint import params_of
from estune.torch._kept import Kept, keep_types
from estune.torch._merge import Merge
from estune.torch._observer import Observer
from estune.torch._probe import Probe
from estune.torch._ranks import Ranks
from estune.torch._recorder import Recorder, Settings
from estune.torch._samples import LossFn, measure_samples
from estune.torch._sizes import Sizes
from estune.torch._update import Update
from estune.torch._vectors import gradients
from estune.torch._weight_sample import WeightSample

_Loss = TypeVar("_Loss")


def _shared(name: str) -> Any:
    """An attribute of the wrapped optimizer, which replaces some of them when it loads a state."""
    return property(lambda self: getattr(self.wrapped, name), lambda self, value: setattr(self.wrapped, name, value))


class TunedOptimizer(_private.ScalerAware):
    """What wrap returns. It shares the wrapped optimizer's groups, state and hooks."""

    param_groups, state, defaults = _shared("param_groups"), _shared("state"), _shared("defaults")

    def __init__(self, optimizer: Optimizer, flags: list[str], sizes: Sizes, ranks: Ranks, settings: Settings) -> None:
        self.wrapped = optimizer
        self._update, self._sizes, self._ranks = Update(optimizer), sizes, ranks
        if any(map(_private.is_sharded, self._params())):
            raise TypeError("estune cannot measure sharded parameters; it works with DistributedDataParallel")
        self._recorder = Recorder(optimizer, sizes, ranks, settings, by_element=self._update.is_adam)
        self._chain = Chain(flags, ranks)
        self._sample = WeightSample(self._chain.places)
        self._observer = Observer(self._recorder, self._update, ranks, self._sample)
        self._recorder.measure = self._chain.first_measure
        self._unwatch = watch(self._recorder)
        self._has_closure = self._is_stopped = False
        self._merge: Merge | None = None
        self.step_size = 0.0
        """The learning rate of the latest step, for the group with the largest. It is 0 after a skipped step."""
        self.skipped = False
        """Whether the latest step left the weights alone."""

    def __getattr__(self, name: str) -> Any:
        _accelerate.notice_optimizer(TunedOptimizer, name)
        if _private.is_hook_registry(name):
            return getattr(self.wrapped, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> NoReturn:
        raise TypeError("a wrapped optimizer owns a process and cannot be copied; save its state_dict()")

    def _params(self) -> list[Tensor]:
        return params_of(self.wrapped)

    @property
    def next_batch_size(self) -> int | None:
        """The samples asked of the next step, over all passes and ranks. It is None before the first step."""
        return self._sizes.progress.asked or self._sizes.progress.first or None

    @property
    def done(self) -> bool:
        """Whether the run has used its samples, or a plugin has asked it to stop."""
        return self._is_stopped or self._sizes.is_over()

    @property
    def stopped(self) -> bool:
        """Whether a plugin has asked the run to stop."""
        return self._is_stopped

    @property
    def events(self) -> list[dict[str, Any]]:
        """What happened in the latest step, on the first rank. Events also go to the logger "estune"."""
        return self._chain.events

    def signals(self) -> dict[str, Any]:
        """The estimates known so far, such as L, A, B, C, noise_scale, regime and step_cap, on the first rank."""
        signals: dict[str, Any] = self._chain.ask({"command": "status"}).get("signals", {})
        return signals

    def metrics(self) -> dict[str, float]:
        """The latest step size, the batch size and, on the first rank, the signals that are numbers."""
        known = {"step_size": self.step_size, "batch_size": self.next_batch_size, **self.signals()}
        return {name: float(value) for name, value in known.items() if isinstance(value, int | float)}

    def expect_steps(self, steps: int) -> None:
        """Say how many calls of step are still to come, in place of the length that wrap was given."""
        if steps < 1:
            raise ValueError(f"a run that goes on cannot have {steps} steps left")
        self._sizes.total_steps, self._sizes.total_samples = self._sizes.progress.steps + int(steps), None

    def log_evaluation(self, *, loss: float | None = None, accuracy: float | None = None) -> None:
        """Add a result on held-out data to the log. accuracy is between 0 and 1."""
        self._chain.ask({"command": "eval", "test_loss": loss, "test_accuracy": accuracy})

    def count(self, samples: int) -> None:
        """Say how many samples the coming backward pass has."""
        if samples < 1:
            raise ValueError(f"a backward pass cannot have {samples} samples")
        self._sizes.announced = int(samples)

    def measure_samples(self, model: nn.Module, loss_fn: LossFn, inputs: Tensor, targets: Tensor) -> None:
        """Count the coming backward pass's samples and, on steps that ask, take each one's gradient with torch.func.

        loss_fn(model(inputs), targets) must be the mean loss of those samples.
        """
        self.count(len(inputs))
        self._recorder.layout.follow(self.wrapped.param_groups)
        measure_samples(self._recorder, model, loss_fn, inputs, targets, is_alone=self._ranks.count == 1)

    def refuse_batch(self) -> None:
        """Say that the batch did not fit in memory. It is dropped, and its size is not asked for again.

        In a data-parallel run, every rank must call it.
        """
        if self._sizes.drop_batch():
            self._sizes.follow(self._chain.refuse_batch())
        self.zero_grad()
        self._recorder.begin_step(with_tape=not self._has_closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.wrapped.zero_grad(set_to_none)
        if self._recorder.batch.losses:
            self._recorder.forget_batch()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.wrapped.add_param_group(param_group)

    @overload
    def step(self, closure: None = None, *, loss: Tensor | float | None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _Loss], *, loss: Tensor | float | None = None) -> _Loss: ...

    def step(self, closure: Callable[[], Any] | None = None, *, loss: Tensor | float | None = None) -> Any:
        """Update the weights, unless the step is bad. Returns what closure does.

        For a probe, closure is called a second time, and must use the same batch. loss is needed only where the
        gradients did not come from loss.backward().
        """
        recorder, returned = self._recorder, None
        self._ranks.follow()
        self._has_closure = closure is not None and not recorder.has_passes()
        if closure is not None:
            recorder.run_at_other_weights(closure)
            with torch.enable_grad():
                returned = closure()
        recorder.stop_tape()
        recorder.layout.follow(self.wrapped.param_groups)
        if recorder.batch.losses or self._ranks.count > 1 or gradients(recorder.layout.params):
            self._use_batch(self._loss_to_report(loss, returned))
        recorder.begin_step(with_tape=not self._has_closure)
        return returned

    def flush(self) -> None:
        """Make an update of the steps that are waiting to be merged, if any. Every rank must call it."""
        if self._merge:
            self._update_from(self._merge)
            self._recorder.begin_step(with_tape=not self._has_closure)

    def _loss_to_report(self, given: Tensor | float | None, returned: Any) -> Tensor | float | None:
        """None if the backward passes have shown the loss."""
        batch = self._recorder.batch
        is_seen = bool(batch.losses) and all(loss is not None for loss in batch.losses)
        if not batch.sizes:
            batch.sizes.append(self._sizes.take())
        if given is None and not is_seen:
            given = returned
            if given is None:
                raise RuntimeError("estune has not seen this step's loss; call loss.backward(), or step(loss=loss)")
        return given

    def _use_batch(self, loss: Tensor | float | None) -> None:
        overflow, scale = _private.scaler_state(self)
        if scale is not None:  # The loop has left the unscaling to the optimizer.
            for grad in gradients(self._params()).values():
                grad.detach().mul_(scale.double().reciprocal().float().to(grad.device))
        elif overflow is not None and (scale := self._recorder.batch.loss_scale) is None:
            raise RuntimeError("estune has not seen the loss scale; call scaler.scale(loss).backward()")
        self._update.follow()
        self._sizes.progress.steps += 1
        if not self._merge and self._sizes.steps_to_merge() == 1:
            self._take_step(self._observer.observe(loss, overflow, scale))
            return
        merge = self._merge = self._merge or Merge(Squares(self._update.is_adam))
        self._observer.add_to(merge, loss, overflow, scale)
        self._chain.events, self.skipped = [], False
        if merge.steps >= self._sizes.steps_to_merge() or self._sizes.is_over(merge.samples):
            self._update_from(merge)

    def _update_from(self, merge: Merge) -> None:
        self._merge, own = None, {p: p.grad for p in self._params()}
        try:
            for p, grad in (dict.fromkeys(own) | merge.mean_gradient()).items():
                p.grad = grad
            self._take_step(self._observer.observe_merged(merge))
        finally:
            for p, grad in own.items():
                p.grad = grad

    def _describe(self, line: dict[str, Any]) -> dict[str, Any]:
        self._sizes.describe(line)
        if not (self._sizes.is_known or self._sizes.progress.first):
            self._recorder.say_once("batch_size_unknown", "no batch_size was given, so sizes count backward passes")
        if self._recorder.notes:
            line["notes"], self._recorder.notes = self._recorder.notes, []
        return line

    def _take_step(self, line: dict[str, Any]) -> None:
        recorder, clipping = self._recorder, self._observer.clipping
        decision = self._chain.decide(self._describe(line))
        self.step_size, self.skipped = decision.step_size, decision.skip
        self._is_stopped |= decision.stop
        recorder.measure = decision.measure
        if decision.go_back:
            recorder.go_back()
        if decision.skip:
            if "non_finite" in line:
                recorder.mend_statistics()
            return
        if decision.keep:
            recorder.keep()
        recorder.kept.cover(recorder.layout.params)
        if 0 < self._sizes.budget(0) <= self._sizes.progress.samples:
            recorder.say_once("unavailable", "the run has passed its stated length, where the schedule ends")
        recorder.probe = None
        recorder.note_clipping(clipping != 1)
        if "probe" in decision.measure:
            recorder.probe = Probe.ahead_of_update(recorder.layout, clipping)
        self._update.apply(decision.step_size)
        self._sizes.advance(line["batch_size"], decision.batch_size)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state, with estune's under "estune". Under DDP, save the first rank's."""
        recorder, sampler = self._recorder, self._sizes.sampler
        own = {
            "format": _state.FORMAT,
            "chain": self._save_chain(),
            "grads": gradients(self._params()) if recorder.has_passes() else {},
            "rank": self._ranks.index,
            "kept": recorder.kept,
            "merge": self._merge,
            "sample_size": self._sample.size,
            "sampler": sampler.state_dict() if sampler else None,
            **{name: getattr(holder, name) for holder, name in self._saved_fields()},
        }
        return {**self.wrapped.state_dict(), "estune": _state.pack(own, self._params())}

    def _save_chain(self) -> str | None:
        try:
            return self._chain.ask({"command": "save"}).get("state")
        except PipeError as error:
            logger.warning("%s, so the checkpoint holds only the wrapped optimizer's state", error)
            return None

    def _saved_fields(self) -> Iterator[tuple[object, str]]:
        fields = (
            (self, ("step_size", "skipped", "_has_closure", "_is_stopped")),
            (self._recorder, ("measure", "batch", "probe", "edits_gradients", "has_clipped", "tape_failures", "notes")),
            (self._observer, ("origin",)),
            (self._sizes, ("progress", "is_known")),
        )
        return ((holder, name) for holder, names in fields for name in names)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what state_dict returned, or a plain optimizer's state, from which estune starts afresh."""
        saved = state_dict.get("estune")
        plain = {key: value for key, value in state_dict.items() if key != "estune"}
        if saved is None or (saved.get("rank") == 0 and saved.get("chain") is None):
            self.wrapped.load_state_dict(plain)
            return
        saved = _state.migrate(saved)
        if saved["chain"] is None and self._ranks.index == 0:
            raise ValueError("this state was not saved by the first rank, which alone holds estune's estimates")
        if [len(g["params"]) for g in plain["param_groups"]] != [len(g["params"]) for g in self.wrapped.param_groups]:
            raise ValueError("the saved state is for other parameter groups")
        own = _state.unpack(saved, self._params())
        if not {"grads", "sampler", "sample_size", *(name for _, name in self._saved_fields())} <= own.keys():
            raise ValueError("estune's saved state is damaged: a part is missing")
        if any(p.shape != start.shape for p, start in own["origin"].items()):
            raise ValueError("estune's saved state is for parameters of other shapes")
        self._chain.ask({"command": "restore", "state": own["chain"]})
        self.wrapped.load_state_dict(plain)
        keep_types(self.wrapped, plain, {p for p, start in own["origin"].items() if p.dtype == start.dtype})
        self._sample.resume(own["sample_size"])
        for holder, name in self._saved_fields():
            setattr(holder, name, own[name])
        self._recorder.kept = own.get("kept") or Kept()
        self._merge = own.get("merge")
        for p, grad in own["grads"].items():
            p.grad = grad
        if self._sizes.sampler and own["sampler"]:
            self._sizes.sampler.load_state_dict(own["sampler"])
        self._recorder.start_tape(not self._has_closure)

    def close(self) -> None:
        """End estune's process and finish its log. That also happens when this object or the program ends."""
        self._recorder.stop_tape()
        self._unwatch()
        self._chain.close()
