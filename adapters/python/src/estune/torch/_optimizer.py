"""The optimizer that users hold. Trainers subclass it on the fly for their proxies, so it keeps no state itself."""

from collections.abc import Callable
from typing import Any, NoReturn, overload

from torch import Tensor, nn
from torch.optim import Optimizer

from estune.torch import _accelerate, _checkpoint, _private
from estune.torch._hooks import step_with_hooks
from estune.torch._run import Run
from estune.torch._samples import LossFn, measure_samples


def _shared(name: str) -> Any:
    """An attribute of the wrapped optimizer, which replaces some of them when it loads a state."""
    return property(lambda self: getattr(self.wrapped, name), lambda self, value: setattr(self.wrapped, name, value))


class TunedOptimizer(Optimizer):
    """What wrap returns. It shares the wrapped optimizer's groups, state, hooks and other public members."""

    param_groups, state, defaults = _shared("param_groups"), _shared("state"), _shared("defaults")

    def __init__(self, run: Run) -> None:
        self.wrapped, self._run = run.optimizer, run

    def __getattr__(self, name: str) -> Any:
        _accelerate.notice_optimizer(TunedOptimizer, name)
        if _private.is_hook_registry(name) or not (name.startswith("_") or name == "wrapped"):
            return getattr(self.wrapped, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> NoReturn:
        raise TypeError("a wrapped optimizer owns a process and cannot be copied; save its state_dict()")

    def _settled(self) -> Run:
        self._run.settle()
        return self._run

    @property
    def step_size(self) -> float:
        """The learning rate of the latest update, for the group with the largest. It is 0 after a skipped step."""
        return 0.0 if self.skipped else self._run.step_size

    @property
    def skipped(self) -> bool:
        """Whether the latest step was left out, by estune or by a GradScaler. One that waits to be merged was not."""
        return self._settled().skipped or self._run.recorder.has_overflowed()

    @property
    def next_batch_size(self) -> int | None:
        """The samples asked of the next update, over all passes and ranks. It is None before the first."""
        progress = self._run.sizes.progress
        return progress.asked or progress.first or None

    @property
    def done(self) -> bool:
        """Whether the run has its stated length, or a plugin has asked it to stop."""
        return self._run.chain.is_stopped or self._run.sizes.is_over()

    @property
    def stopped(self) -> bool:
        """Whether a plugin has asked the run to stop."""
        return self._run.chain.is_stopped

    @property
    def events(self) -> list[dict[str, Any]]:
        """What happened in the latest step, on the first rank. Events also go to the logger "estune"."""
        self._settled().chain.catch_up()
        return self._run.chain.events

    def signals(self) -> dict[str, Any]:
        """The estimates known so far, such as L, A, B, C, noise_scale, regime and step_cap, on the first rank."""
        signals: dict[str, Any] = self._settled().chain.ask({"command": "status"}).get("signals", {})
        return signals

    def metrics(self) -> dict[str, float]:
        """The latest step size, the batch size and, on the first rank, the signals that are numbers."""
        known = {**self.signals(), "step_size": self.step_size, "batch_size": self.next_batch_size}
        return {name: float(value) for name, value in known.items() if isinstance(value, int | float)}

    def expect_steps(self, steps: int) -> None:
        """Say how many calls of step are still to come, in place of the length that wrap was given."""
        if steps < 1:
            raise ValueError(f"a run that goes on cannot have {steps} steps left")
        sizes = self._run.sizes
        sizes.total_steps, sizes.total_samples = sizes.progress.steps + int(steps), None

    def log_evaluation(self, *, loss: float | None = None, accuracy: float | None = None) -> None:
        """Add a result on held-out data to the log. accuracy is between 0 and 1."""
        self._settled().chain.ask({"command": "eval", "test_loss": loss, "test_accuracy": accuracy})

    @_private.outside_compiler
    def count(self, samples: int) -> None:
        """Say how many samples the coming backward pass has."""
        if samples < 1:
            raise ValueError(f"a backward pass cannot have {samples} samples")
        self._run.sizes.announced = int(samples)

    def measure_samples(self, model: nn.Module, loss_fn: LossFn, inputs: Tensor, targets: Tensor) -> None:
        """Count the coming backward pass's samples and, on steps that ask, take each one's gradient with torch.func.

        loss_fn(model(inputs), targets) must be the mean loss of those samples.
        """
        self.count(len(inputs))
        recorder = self._run.recorder
        recorder.layout.follow(self.wrapped.param_groups)
        measure_samples(recorder, model, loss_fn, inputs, targets, is_alone=self._run.ranks.count == 1)

    def refuse_batch(self) -> None:
        """Say that the batch did not fit in memory. It is dropped, and its size is not asked for again.

        In a data-parallel run, every rank must call it.
        """
        run = self._settled()
        if run.sizes.drop_batch():
            run.sizes.follow(run.chain.refuse_batch())
        self.zero_grad()
        run.begin_step()

    @_private.outside_compiler
    def zero_grad(self, set_to_none: bool = True) -> None:
        self.wrapped.zero_grad(set_to_none)
        self._run.recorder.note_zeroing()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.wrapped.add_param_group(param_group)
        self._run.recorder.watch()

    @overload
    def step(self, closure: None = None, *, loss: Tensor | float | None = None) -> None: ...

    @overload
    def step[Loss](self, closure: Callable[[], Loss], *, loss: Tensor | float | None = None) -> Loss: ...

    @_private.outside_compiler
    def step(self, closure: Callable[[], Any] | None = None, *, loss: Tensor | float | None = None) -> Any:
        """Update the weights, unless the step is bad. Returns what closure does.

        If the model cannot be probed otherwise, closure is called again for that, and must use the same batch. loss is
        needed only where the gradients did not come from loss.backward().
        """
        return step_with_hooks(self.wrapped, self._run.step, closure, loss)

    def flush(self) -> None:
        """Make an update of the steps that are waiting to be merged, if any. Every rank must call it."""
        self._run.flush()

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state and estune's. Save the first rank's; with sharded weights, all must call it."""
        return _checkpoint.save(self._run)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what state_dict returned, or a plain optimizer's state, from which estune starts afresh."""
        _checkpoint.load(self._run, state_dict)

    def close(self) -> None:
        """End estune's process and finish its log. That also happens when this object or the program ends."""
        self._run.close()
