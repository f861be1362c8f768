"""The optimizer that asks estune for each step size."""

import os
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn, TypeVar, overload

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from estune._pipe import PipeError
from estune.torch import _state
from estune.torch._backward import watch
from estune.torch._chain import Chain, logger
from estune.torch._observer import Observer
from estune.torch._probe import Probe, kept
from estune.torch._ranks import Ranks
from estune.torch._recorder import Recorder, Settings
from estune.torch._sampler import BatchSampler
from estune.torch._samples import couples_samples, sample_gradients
from estune.torch._sizes import Sizes
from estune.torch._tape import unnoted
from estune.torch._update import Update
from estune.torch._vectors import gradients, real, weights

_Loss = TypeVar("_Loss")
_MAX_SAMPLE_GRAD_VALUES = 2_000_000  # What fits on one line of the pipe.


def wrap(
    optimizer: Optimizer,
    *,
    mode: Literal["auto", "guard", "monitor"] | None = None,
    total_steps: int | None = None,
    total_samples: int | None = None,
    batch_size: int | None = None,
    sampler: BatchSampler | None = None,
    grow: bool | None = None,
    micro_batches: bool = True,
    sample_norms: int | None = None,
    model: nn.Module | None = None,
    schedule: Literal["constant", "harmonic", "polynomial", "cosine"] | None = None,
    log: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    distributed: "dist.ProcessGroup | bool" = True,
) -> "TunedOptimizer":
    """Return an optimizer that takes optimizer's steps at the size that estune chooses.

    Args:
        optimizer: SGD, Adam or AdamW. The learning rates of its groups keep their ratios.
        mode: "auto" (the default) finds the step size, "guard" follows the optimizer's own while that is safe, and
            "monitor" only measures.
        total_steps: The length of the run, in batches of the first size.
        total_samples: The length of the run in samples, in place of total_steps.
        batch_size: The samples of one backward pass on one rank. Without it, a sampler or count(), a pass counts as
            one sample.
        sampler: The DataLoader's batch sampler, which then follows batch growth.
        grow: Whether the batch may grow. The default is True with a sampler. Without one, the loop reads
            next_batch_size and reports its sizes.
        micro_batches: Whether each backward pass of a step has samples of its own. Pass False if the passes are terms
            of one loss, as for a GAN's real and fake images.
        sample_norms: Take the noise from the gradient norms of up to this many samples of each pass, at little cost.
            It is for dense layers and convolutions, under a loss in which each sample has a term of its own.
        model: The model, which spares probes the search for its running statistics.
        schedule: The decay of the step size.
        log: A file to which the run's events are added, for `estune report`.
        config: A configuration file that names plugins and their settings.
        distributed: The process group that averages the gradients, True for the default group if there is one, or
            False if this process trains alone. Every rank must call wrap and step.
    """
    counts = {
        "total_steps": total_steps,
        "total_samples": total_samples,
        "batch_size": batch_size,
        "sample_norms": sample_norms,
    }
    for name, value in counts.items():
        if value is not None and not (value >= 1 and value == int(value)):
            raise ValueError(f"{name} is {value!r}; it must be a whole number, at least 1")
    if total_steps and total_samples:
        raise ValueError("give total_steps or total_samples, not both")
    can_grow = mode != "monitor" and (sampler is not None if grow is None else grow)
    steps, samples, per_pass, norms = (value and int(value) for value in counts.values())
    settings = {"mode": mode, "schedule": schedule, "log": log, "config": config}
    flags = [f"--{name}={os.fspath(value)}" for name, value in settings.items() if value is not None]
    sizes = Sizes(per_pass, sampler, can_grow, steps, samples)
    ranks = Ranks(distributed, optimizer.param_groups[0]["params"][0].device)
    return TunedOptimizer(optimizer, flags, sizes, ranks, Settings(micro_batches, norms, model, ranks.count > 1))


def _shared(name: str) -> Any:
    """An attribute of the wrapped optimizer, which replaces some of them when it loads a state."""
    return property(lambda self: getattr(self.wrapped, name), lambda self, value: setattr(self.wrapped, name, value))


class TunedOptimizer(Optimizer):
    """What wrap returns. It shares the wrapped optimizer's groups, state and hooks."""

    # GradScaler then calls step after an overflow too, and tells it the scale.
    _step_supports_amp_scaling = True
    param_groups, state, defaults = _shared("param_groups"), _shared("state"), _shared("defaults")

    def __init__(self, optimizer: Optimizer, flags: list[str], sizes: Sizes, ranks: Ranks, settings: Settings) -> None:
        self.wrapped = optimizer
        self._update, self._sizes, self._ranks = Update(optimizer), sizes, ranks
        if any(hasattr(p, "device_mesh") or hasattr(p, "_fsdp_flattened") for p in self._params()):
            raise TypeError("estune cannot measure sharded parameters; it works with DistributedDataParallel")
        self._recorder = Recorder(optimizer, sizes, settings, by_element=self._update.is_adam)
        self._observer = Observer(self._recorder, self._update, ranks)
        self._chain = Chain(flags, ranks)
        self._recorder.measure = self._chain.first_measure
        self._unwatch = watch(self._recorder)
        self._has_closure = self._is_stopped = False
        self.step_size = 0.0
        """The learning rate of the latest step, for the group with the largest. It is 0 after a skipped step."""
        self.skipped = False
        """Whether the latest step left the weights alone."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_optimizer_"):  # The registries of hooks.
            return getattr(self.wrapped, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> NoReturn:
        raise TypeError("a wrapped optimizer owns a process and cannot be copied; save its state_dict()")

    def _params(self) -> list[Tensor]:
        return [p for group in self.wrapped.param_groups for p in group["params"]]

    @property
    def next_batch_size(self) -> int | None:
        """The samples asked of the next step, over all passes and ranks. It is None before the first step."""
        asked = self._sizes.progress.asked
        return asked[-1] if asked else None

    @property
    def done(self) -> bool:
        """Whether the run has used its samples, or a plugin has asked it to stop."""
        return self._is_stopped or 0 < self._sizes.budget(0) <= self._sizes.progress.samples

    @property
    def events(self) -> list[dict[str, str]]:
        """What happened in the latest step, on the first rank. Events also go to the logger "estune"."""
        return self._chain.events

    def signals(self) -> dict[str, Any]:
        """The estimates known so far, such as L, A, B, C, noise_scale, regime and step_cap, on the first rank."""
        signals: dict[str, Any] = self._chain.ask({"command": "status"}).get("signals", {})
        return signals

    def count(self, samples: int) -> None:
        """Say how many samples the coming backward pass has."""
        if samples < 1:
            raise ValueError(f"a backward pass cannot have {samples} samples")
        self._sizes.announced = int(samples)

    def measure_samples(
        self, model: nn.Module, loss_fn: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, targets: Tensor
    ) -> None:
        """Count the coming backward pass's samples and, on steps that ask, take each one's gradient with torch.func.

        loss_fn(model(inputs), targets) must be the mean loss of those samples.
        """
        self.count(len(inputs))
        recorder = self._recorder
        if recorder.is_rehearsing or not {"noise", "sample_grads"}.intersection(recorder.measure):
            return
        if couples_samples(model):
            recorder.say_no_samples("batch norm leaves a sample no gradient of its own")
            return
        recorder.has_passes()
        recorder.layout.follow(self.wrapped.param_groups)
        params, batch = recorder.layout.params, recorder.batch
        sends_grads = "sample_grads" in recorder.measure and self._ranks.count == 1
        if (
            sends_grads
            and (batch.samples.parts + len(inputs)) * sum(map(torch.numel, params)) > _MAX_SAMPLE_GRAD_VALUES
        ):
            recorder.say_once("unavailable", "the samples' gradients are too large to pass on to a plugin")
            sends_grads = False
        with unnoted():
            for stacks in sample_gradients(model, loss_fn, inputs, targets, params):
                for p, stack in stacks.items():
                    batch.samples.add(p, stack, 1.0)
                if sends_grads:
                    rows = [real(stack).reshape(len(stack), -1) for stack in stacks.values()]
                    batch.sample_grads += torch.cat(rows, dim=1).tolist()
        batch.samples.parts += len(inputs)

    def refuse_batch(self) -> None:
        """Say that the batch did not fit in memory. It is dropped, and its size is not asked for again."""
        self._sizes.refuse()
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
        self._has_closure = closure is not None and not recorder.has_passes()
        if closure is not None:
            recorder.rehearse(closure)
            with torch.enable_grad():
                returned = closure()
        recorder.stop_tape()
        recorder.layout.follow(self.wrapped.param_groups)
        if recorder.batch.losses or self._ranks.count > 1 or gradients(recorder.layout.params):
            self._take_step(self._observe(self._loss_to_report(loss, returned)))
        recorder.begin_step(with_tape=not self._has_closure)
        return returned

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

    def _observe(self, loss: Tensor | float | None) -> dict[str, Any]:
        overflow, scale = self.__dict__.get("found_inf"), self.__dict__.get("grad_scale")
        if scale is not None:  # The loop has left the unscaling to the optimizer.
            for grad in gradients(self._params()).values():
                grad.detach().mul_(scale.double().reciprocal().float().to(grad.device))
        elif overflow is not None and (scale := self._recorder.batch.loss_scale) is None:
            raise RuntimeError("estune has not seen the loss scale; call scaler.scale(loss).backward()")
        self._update.follow()
        line = self._observer.observe(loss, overflow, scale)
        self._sizes.describe(line)
        if not self._sizes.is_known:
            self._recorder.say_once("batch_size_unknown", "no batch_size was given, so sizes count backward passes")
        if self._recorder.notes:
            line["notes"], self._recorder.notes = self._recorder.notes, []
        return line

    def _take_step(self, line: dict[str, Any]) -> None:
        recorder, clipping = self._recorder, self._observer.clipping
        decision = self._chain.decide(line)
        self.step_size, self.skipped = decision.step_size, decision.skip
        self._is_stopped |= decision.stop
        if decision.skip:
            return
        if decision.step_size == 0 and line["own_step_size"] and self.done:
            recorder.say_once("unavailable", "the run has passed its stated length, where the step size is 0")
        recorder.probe = None
        recorder.measure = decision.measure
        recorder.note_clipping(clipping.log_usual != 0)
        if "probe" in decision.measure:
            params = recorder.layout.params
            recorder.probe = Probe(weights(params), kept(gradients(params)), clipping.latest)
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
            (self._recorder, ("measure", "batch", "probe", "edits_gradients", "tape_failures", "notes", "said")),
            (self._observer, ("origin", "clipping")),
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
        if saved.get("format") != _state.FORMAT:
            raise ValueError(
                f"estune's saved state has format {saved.get('format')}; this release reads {_state.FORMAT}"
            )
        if saved["chain"] is None and self._ranks.index == 0:
            raise ValueError("this state was not saved by the first rank, which alone holds estune's estimates")
        if [len(g["params"]) for g in plain["param_groups"]] != [len(g["params"]) for g in self.wrapped.param_groups]:
            raise ValueError("the saved state is for other parameter groups")
        own = _state.unpack(saved, self._params())
        if not {"grads", "sampler", *(name for _, name in self._saved_fields())} <= own.keys():
            raise ValueError("estune's saved state is damaged: a part is missing")
        if any(p.shape != start.shape for p, start in own["origin"].items()):
            raise ValueError("estune's saved state is for parameters of other shapes")
        self._chain.ask({"command": "restore", "state": own["chain"]})
        self.wrapped.load_state_dict(plain)
        for holder, name in self._saved_fields():
            setattr(holder, name, own[name])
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
