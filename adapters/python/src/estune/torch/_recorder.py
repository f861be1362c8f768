"""Follows the backward passes between two steps, and takes what cannot be measured later."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from estune.torch import _private
from estune.torch._backward import scale_of
from estune.torch._batch import Batch
from estune.torch._isolation import at_other_weights, compiled_owners, owners, same_modules
from estune.torch._kept import Kept
from estune.torch._layers import NoRuleError, find_layers, hook_layers
from estune.torch._probe import Probe
from estune.torch._ranks import Ranks
from estune.torch._sizes import Sizes
from estune.torch._tape import Tape, TapeError, unnoted
from estune.torch._vectors import Layout, gradients, norm_sq

_MAX_TAPE_FAILURES = 3
# A replay may differ from the real pass by this share, as kernels need not be deterministic or in full precision.
_REPLAY_TOLERANCE = 0.05


@dataclass(frozen=True)
class Settings:
    micro_batches: bool
    sample_norms: int | None
    model: nn.Module | None


class Recorder:
    def __init__(
        self, optimizer: Optimizer, sizes: Sizes, ranks: Ranks, settings: Settings, *, by_element: bool
    ) -> None:
        self._ranks = ranks
        self._optimizer, self._sizes, self._settings, self._by_element = optimizer, sizes, settings, by_element
        self.layout = Layout()
        self.measure: Collection[str] = ()
        self.batch = Batch.empty(by_element)
        self.probe: Probe | None = None
        self.kept = Kept()
        self.edits_gradients = True
        self.has_clipped = False
        self.is_at_other_weights = False
        self.tape_failures = 0
        self.notes: list[dict[str, Any]] = []
        self._modules = [] if settings.model is None else [settings.model]
        self._owners: list[weakref.ref[nn.Module]] | None = None
        self._is_at_kept = False
        self._tape: Tape | None = None
        self._is_tape_checked = False
        self._stamps: list[Any] = []
        self._scale: Tensor | None = None
        self._hooks: list[Any] = []
        self._hooked_parts = 0

    def say_once(self, name: str, message: str) -> None:
        self.notes.append({"name": name, "message": message, "once": True})

    def begin_step(self, *, with_tape: bool) -> None:
        self.forget_batch()
        self.start_tape(with_tape)

    def start_tape(self, is_needed: bool) -> None:
        self.stop_tape()
        if is_needed and (self.probe or self._wants_kept_loss()) and self.tape_failures < _MAX_TAPE_FAILURES:
            self.layout.follow(self._optimizer.param_groups)
            self._tape = Tape(self.layout.params)

    def stop_tape(self) -> None:
        if self._tape:
            self._tape.stop()
            self._tape = None

    def forget_batch(self) -> None:
        """Drop the passes so far, as their gradients are gone."""
        self.batch = Batch.empty(self._by_element)
        if self.probe:
            self.probe.forget_batch()

    def keep(self) -> None:
        self.kept.take(self.layout.params, self._optimizer, self._find_owners())

    def mend_statistics(self) -> None:
        self.kept.mend_statistics(self._find_owners())

    def go_back(self) -> None:
        self.kept.put_back(self._optimizer, self._find_owners())
        self.probe = None

    def _find_owners(self) -> list[nn.Module]:
        if self._owners is None:
            self._owners = [weakref.ref(module) for module in self._modules or owners(self.layout.params)]
        return [module for reference in self._owners if (module := reference()) is not None]

    def _wants_kept_loss(self) -> bool:
        return "kept_loss" in self.measure and bool(self.kept.weights)

    def run_at_other_weights(self, closure: Callable[[], object]) -> None:
        """Take what needs other weights through the closure, unless the batch began outside it."""
        if not (self.probe or self._wants_kept_loss()) or self.has_passes():
            return
        self.stop_tape()
        self.layout.follow(self._optimizer.param_groups)
        params, are_all_known = self.layout.params, self._settings.model is not None
        self._modules = self._modules or compiled_owners(params)
        self.is_at_other_weights = True
        try:
            if self.probe:
                self.probe.forget_batch()
                self.probe.run_closure(closure, self.layout, same_modules(self._modules, params, are_all_known))
            if self._wants_kept_loss():
                self._is_at_kept, modules = True, same_modules(self._modules, params, are_all_known)
                with at_other_weights(self.kept.on_devices(), params, modules):
                    closure()
        finally:
            self.is_at_other_weights = self._is_at_kept = False

    def _stamp(self) -> list[Any]:
        """Changes whenever a gradient does."""
        return [
            None if (grad := p.grad) is None else (id(grad), _private.version(grad))
            for group in self._optimizer.param_groups
            for p in group["params"]
        ]

    def has_passes(self) -> bool:
        """Whether the gradients hold passes of this step. Module.zero_grad clears them without telling."""
        if self.batch.losses and self._stamps != self._stamp():
            params = (p for group in self._optimizer.param_groups for p in group["params"])
            if not any(norm_sq(grad) != 0 for grad in gradients(params).values()):
                self.forget_batch()
        return bool(self.batch.losses)

    def before_backward(self, loss: Tensor | None) -> None:
        self._ranks.follow()
        self._scale = None if loss is None else scale_of(loss)
        is_first = self.is_at_other_weights or not self.has_passes()
        self._stamps = self._stamp()
        if not self._wants_parts():
            return
        self.layout.follow(self._optimizer.param_groups)
        if not is_first and not self.batch.squared_passes:
            self._square_first_pass()
        # On one rank, the first pass needs no hook: should a second follow, the gradients still hold the first.
        if not self._hook_layers(loss) and (self._ranks.count > 1 or not is_first):
            self._hook_pass()

    def wants_noise(self) -> bool:
        return "noise" in self.measure or "probe" in self.measure

    def _wants_parts(self) -> bool:
        batch = self.batch
        is_split = not batch.losses or (self._settings.micro_batches and not batch.is_retained and all(batch.sizes))
        return self.wants_noise() and is_split and not self.is_at_other_weights and not batch.samples.parts

    def _square_first_pass(self) -> None:
        batch = self.batch
        batch.squared_passes = batch.passes.parts = 1
        for p, grad in gradients(self.layout.params).items():
            batch.passes.add(p, grad.detach(), 1 / batch.sizes[0])

    def _hook_layers(self, loss: Tensor | None) -> bool:
        limit, samples = self._settings.sample_norms, self._sizes.upcoming()
        if not limit or loss is None:
            return False
        try:
            layers = find_layers(loss, set(self.layout.params), samples)
        except NoRuleError as error:
            self.say_no_samples(str(error))
            return False
        self._hooks, self._hooked_parts = hook_layers(layers, self.batch.passes, samples, limit), samples
        return True

    def say_no_samples(self, cause: str) -> None:
        self.say_once("unavailable", f"{cause}, so the noise is measured across micro-batches, ranks and probes")

    def _hook_pass(self) -> None:
        passes, self._hooked_parts = self.batch.passes, 1

        def add(p: Tensor, weight: float, grad: Tensor) -> None:
            passes.add(p, grad.detach(), weight)

        # A leaf's hook sees this rank's gradient of this pass alone, summed over all uses of the parameter.
        weight = 1 / self._sizes.upcoming()
        trainable = (p for p in self.layout.params if p.requires_grad)
        self._hooks = [p.register_hook(functools.partial(add, p, weight)) for p in trainable]

    def end_backward(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def after_backward(self, loss: Tensor | None, retained: bool) -> None:
        stamps = self._stamp()
        if stamps == self._stamps:  # The pass was another model's.
            return
        self._stamps, batch = stamps, self.batch
        if self._is_at_kept:
            batch.kept_losses.append(None if loss is None else loss.detach().clone())
            return
        if self.is_at_other_weights and self.probe:
            self.probe.take_closure_gradient(self.layout)
            self.probe.passes += 1
            return
        if self._hooks:
            batch.squared_passes += 1
            batch.passes.parts += self._hooked_parts
        self.end_backward()
        is_new = not batch.losses or (self._settings.micro_batches and not batch.is_retained)
        batch.sizes.append(self._sizes.take() if is_new else 0)
        # The loop may yet change the loss in place, and reading it would wait for a device.
        batch.losses.append(None if loss is None else loss.item() if loss.is_cpu else loss.detach().clone())
        batch.loss_scale, batch.is_retained = self._scale, retained
        if self._tape and loss is not None and self._wants_kept_loss():
            with contextlib.suppress(TapeError), unnoted():
                batch.kept_losses.append(self._tape.gradient(loss, self.kept.on_devices())[0])
        if self.probe or self.edits_gradients:
            with torch.no_grad():
                self._measure_pass(loss, retained)

    def note_clipping(self, is_clipped: bool) -> None:
        """Clipping shows in the gradients' versions or, if it goes through .data, in their norms on a probed step."""
        self.has_clipped |= is_clipped
        self.edits_gradients = self.has_clipped or (bool(self.measure) and self._stamps != self._stamp())

    def _measure_pass(self, loss: Tensor | None, retained: bool) -> None:
        self.layout.follow(self._optimizer.param_groups)
        self.batch.raw_norm_sq = [term for block in self.layout.blocks for term in block.grad_norm_sq()]
        if self.probe is None:
            return
        if self._tape:
            self._replay(self._tape, self.probe, loss, retained)
        if self.probe.passes == len(self.batch.losses):
            self.probe.measure_curvature(self.layout)

    def _replay(self, tape: Tape, probe: Probe, loss: Tensor | None, retained: bool) -> None:
        try:
            if loss is None:
                raise TapeError("its backward pass does not start from the loss")
            with unnoted():
                if not self._is_tape_checked and len(self.batch.losses) == 1:
                    self._check(tape, loss)
                probe.add(tape.gradient(loss, probe.before)[1])
            probe.passes += 1
            self.tape_failures = 0
        except TapeError as error:
            if probe.passes == len(self.batch.losses) - 1:
                self.tape_failures += 1
            if self.tape_failures == _MAX_TAPE_FAILURES:
                self.say_once("unavailable", f"the loop cannot be probed, as {error}; give step() a closure")
        if not retained:
            tape.clear()

    def _check(self, tape: Tape, loss: Tensor) -> None:
        """Make sure, once, that a replay at the present weights gives what the real pass gave."""
        again, grads = tape.gradient(loss, {})
        pairs = [(loss.detach(), again)]
        if self._ranks.count == 1:  # Else the real gradient is already the mean over the ranks.
            pairs += [(grad, grads.get(p, 0 * grad)) for p, grad in gradients(self.layout.params).items()]
        for part in pairs[:1], pairs[1:]:
            error = sum(float(norm_sq(real - replayed)) for real, replayed in part)
            size = sum(float(norm_sq(real)) for real, _ in part)
            if error > _REPLAY_TOLERANCE**2 * size:
                raise TapeError("running its forward pass again gives another result")
            if not error < float("inf"):  # An overflow proves nothing either way.
                return
        self._is_tape_checked = True
