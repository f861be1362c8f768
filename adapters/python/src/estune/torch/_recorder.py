"""Follows the backward passes between two steps, and takes what cannot be measured later."""

import functools
import threading
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from estune.torch import _private
from estune.torch._backward import Listener, Watch
from estune.torch._batch import Batch, Squares
from estune.torch._isolation import sharded_in
from estune.torch._joint import params_of
from estune.torch._kept import Kept
from estune.torch._layers import NoRuleError, find_layers, hook_layers
from estune.torch._layout import Layout
from estune.torch._probe import Probe
from estune.torch._ranks import Ranks
from estune.torch._repeater import Repeater, all_finite
from estune.torch._replay import Pass
from estune.torch._sizes import Sizes
from estune.torch._tables import Tables
from estune.torch._vectors import gradients, norm_sq


@dataclass(frozen=True)
class Settings:
    mode: str | None
    micro_batches: bool
    sample_norms: int | None
    model: nn.Module | None


def _call_weakly(method: weakref.WeakMethod[Any], *arguments: Any) -> None:
    if bound := method():
        bound(*arguments)


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    """A method that does not keep its object, and so estune's process, alive."""
    return functools.partial(_call_weakly, weakref.WeakMethod(method))


def _add_square(squares: Squares, weight: float, p: Tensor, grad: Tensor) -> None:
    squares.add(p, grad.detach(), weight)


class Recorder:
    def __init__(
        self,
        optimizer: Optimizer,
        sizes: Sizes,
        ranks: Ranks,
        settings: Settings,
        on_overflow: Callable[[Batch], None],
        *,
        by_element: bool,
    ) -> None:
        self._optimizer, self._sizes, self._ranks, self._settings = optimizer, sizes, ranks, settings
        self._by_element, self._on_overflow = by_element, on_overflow
        self.layout = Layout()
        self.tables = Tables(optimizer)
        self.repeater = Repeater(self.layout, ranks, settings.model, may_decompile=settings.mode != "monitor")
        self.measure: Collection[str] = ()
        self.batch = Batch.empty(by_element)
        self.probe: Probe | None = None
        self.kept = Kept()
        self.scaler: torch.amp.GradScaler | None = None
        self.edits_gradients = True
        self.has_clipped = self.has_closure = self.is_at_other_weights = False
        self.notes: list[dict[str, Any]] = []
        self._watch, self._watched = Watch(self), list[object]()
        self._overflow: tuple[Batch, list[Pass | None]] | None = None
        self._is_at_kept = False
        self._stamps: list[Any] = []
        self._layer_hooks: list[Any] = []
        self._hooked_parts = 0
        self.watch()

    def watch(self) -> bool:
        """Follow the optimizer's parameters. Returns whether any is new, so that its passes have not been seen."""
        self._watch.home = threading.get_ident()
        groups = (group["params"] for group in self._optimizer.param_groups)
        if (key := [id(self.layout.params), *((len(some), id(some[0])) for some in groups if some)]) == self._watched:
            return False
        self._watched, params = key, params_of(self._optimizer)
        is_sharded = any(map(_private.is_sharded, params))
        return self._watch.follow(params, sharded_in(self.repeater.owners(params)) if is_sharded else ())

    def close(self) -> None:
        self.repeater.stop()
        self._watch.close()

    def say_once(self, name: str, message: str) -> None:
        self.notes.append({"name": name, "message": message, "once": True})

    def begin_step(self) -> None:
        self.repeater.stop()
        self._clear()

    def start_noting(self) -> None:
        will_replay = bool(self.probe or self._wants_kept_loss())
        wants_layers = self._settings.sample_norms and self.wants_noise()
        if will_replay or wants_layers:
            self.layout.follow(self._optimizer.param_groups)
            will_replay = will_replay and not (self.has_closure and self.repeater.needs_closure())
        if will_replay or wants_layers:
            self.repeater.start(weakly(self._hook_layers), will_replay=will_replay)

    def _clear(self) -> None:
        self.batch, self.repeater.passes = Batch.empty(self._by_element), []
        if self.probe:
            self.probe.forget_batch()

    def note_zeroing(self) -> None:
        self.watch()
        if self.batch.losses:
            self.forget_batch()
            self.report_overflow()

    def note_scaler(self, scaler: torch.amp.GradScaler | None) -> None:
        """scaler is the one that has called step."""
        self.scaler = scaler if scaler and scaler.is_enabled() else None
        self.batch.loss_scale = self.scaler.get_scale() if self.scaler else None

    def forget_batch(self) -> None:
        """Drop the passes so far, as their gradients are gone."""
        if self.has_overflowed():
            self._overflow = self.batch, self.repeater.passes
        self._clear()

    def has_overflowed(self) -> bool:
        """Whether the passes in hand are not finite, on every rank alike. GradScaler then leaves out the step."""
        is_alike = self._ranks.count == 1 or (self.scaler is not None and not self.layout.is_sharded)
        return is_alike and not all_finite(self.batch.raw_norm_sq)

    def report_overflow(self) -> None:
        if self._overflow:
            (batch, passes), self._overflow = self._overflow, None
            self._take_kept_losses(batch, passes)
            self._on_overflow(batch)
            self.start_noting()

    def keep(self) -> None:
        rows = {p: some for p in self.layout.params if (some := self.tables.changed_rows(p, "kept")) is not None}
        self.kept.take(self.layout.params, self._optimizer, self.repeater.owners(), rows)

    def mend_statistics(self) -> None:
        self.kept.mend_statistics(self.repeater.owners())

    def go_back(self) -> None:
        self.kept.put_back(self._optimizer, self.repeater.owners())
        self.tables.forget()
        self.probe = None

    def _wants_kept_loss(self) -> bool:
        return "kept_loss" in self.measure and bool(self.kept.weights)

    def run_closure_at_other_weights(self, closure: Callable[[], object]) -> None:
        """For a loop that cannot be replayed. The closure must hold the whole batch."""
        if not ((probe := self.probe) or self._wants_kept_loss()) or not self.has_closure:
            return
        self.layout.follow(self._optimizer.param_groups)
        if not self.repeater.needs_closure():
            return
        self.is_at_other_weights = True
        try:
            if probe:
                probe.forget_batch()
                self.repeater.run_closure(closure, probe.before, functools.partial(self._take_unseen_gradient, probe))
            if self._wants_kept_loss():
                self._is_at_kept = True
                self.repeater.run_closure(closure, self.kept.on_devices())
        finally:
            self.is_at_other_weights = self._is_at_kept = False

    def _take_unseen_gradient(self, probe: Probe) -> None:
        if not probe.passes:  # The closure sets the gradients without a backward pass.
            probe.take_closure_gradient(self.layout)

    def replay(self, *, is_last: bool) -> None:
        """Take the passes that were noted at the other weights that this step asks for."""
        passes, self.repeater.passes, batch = self.repeater.passes, [], self.batch
        if not self.repeater.is_noting:
            return
        if is_last:
            self.repeater.stop()
        if not ((self.probe or self._wants_kept_loss()) and self.has_closure and self.repeater.needs_closure()):
            passes = passes if batch.losses else [None]
            if self.probe and (cause := self.repeater.take_probe(batch, passes, self.probe, is_last=is_last)):
                advice = "" if self.has_closure else "; give step() a closure"
                self.say_once("unavailable", f"the loop cannot be probed, as {cause}{advice}")
            self._take_kept_losses(batch, passes)

    def _take_kept_losses(self, batch: Batch, passes: list[Pass | None]) -> None:
        if self._wants_kept_loss():
            self.repeater.take_kept_losses(batch, passes, self.kept.on_devices())

    def _stamp(self) -> list[Any]:
        """Changes when the gradients are zeroed or clipped. Each group's first and last stand for all."""
        stamps: list[int] = []
        for group in self._optimizer.param_groups:
            for params in group["params"], reversed(group["params"]):
                for p in params:
                    if (grad := p.grad) is not None:
                        stamps += id(grad), _private.version(grad)
                        break
        return stamps

    def has_passes(self) -> bool:
        """Whether the gradients hold passes of this step. Module.zero_grad clears them without telling."""
        if self.batch.losses and self._stamps != self._stamp() and self._are_gradients_zero():
            self.forget_batch()
        return bool(self.batch.losses)

    def _are_gradients_zero(self) -> bool:
        return not any(norm_sq(grad) != 0 for grad in gradients(params_of(self._optimizer)).values())

    def has_stale_gradients(self) -> bool:
        """Whether there are none but those of the latest pass."""
        return self._stamps == self._stamp() or self._are_gradients_zero()

    def wants_noise(self) -> bool:
        return "noise" in self.measure or "probe" in self.measure

    def _wants_parts(self) -> bool:
        if not self.wants_noise() or self.is_at_other_weights:
            return False
        batch = self.batch
        self.layout.follow(self._optimizer.param_groups)
        is_split = not batch.losses or (self._settings.micro_batches and not batch.is_retained and all(batch.sizes))
        return is_split and not batch.samples.parts and not self.layout.is_sharded

    def before_backward(self) -> Listener | None:
        self._ranks.follow()
        is_first = self.is_at_other_weights or not self.has_passes()
        batch = self.batch
        if self._layer_hooks or not self._wants_parts():
            return None
        if not is_first and not batch.squared_passes:
            self._square_first_pass()
        # On one rank, the first pass needs no squares: should a second follow, the gradients still hold the first.
        self._hooked_parts = int(self._ranks.count > 1 or not is_first)
        return functools.partial(_add_square, batch.passes, 1 / self._sizes.upcoming()) if self._hooked_parts else None

    def _square_first_pass(self) -> None:
        batch = self.batch
        batch.squared_passes = batch.passes.parts = 1
        for p, grad in gradients(self.layout.params).items():
            batch.passes.add(p, grad.detach(), 1 / batch.sizes[0])

    def _hook_layers(self, loss: Tensor) -> None:
        self._unhook_layers()
        if not (limit := self._settings.sample_norms):
            return
        is_first = not self.has_passes()
        if not self._wants_parts():
            return
        if not is_first and not self.batch.squared_passes:
            self._square_first_pass()
        samples = self._sizes.upcoming()
        try:
            layers = find_layers(loss, set(self.layout.params), samples)
        except NoRuleError as error:
            self.say_no_samples(str(error))
            return
        self._layer_hooks, self._hooked_parts = hook_layers(layers, self.batch.passes, samples, limit), samples

    def _unhook_layers(self) -> None:
        self._hooked_parts = 0
        while self._layer_hooks:
            self._layer_hooks.pop().remove()

    def say_no_samples(self, cause: str) -> None:
        self.say_once("unavailable", f"{cause}, so the noise is measured across micro-batches, ranks and probes")

    def after_backward(self, loss: Tensor | None, retained: bool) -> None:
        batch, parts = self.batch, self._hooked_parts
        self._unhook_layers()
        if self._is_at_kept:
            batch.kept_losses.append(None if loss is None else loss.detach().clone())
            return
        if self.is_at_other_weights and self.probe:
            self.probe.take_closure_gradient(self.layout)
            self.probe.passes += 1
            return
        self.tables.coalesce()
        self._stamps = self._stamp()
        batch.squared_passes += parts > 0
        batch.passes.parts += parts
        is_new = not batch.losses or (self._settings.micro_batches and not batch.is_retained)
        batch.sizes.append(self._sizes.take() if is_new else 0)
        # The loop may yet change the loss in place, and reading it would wait for a device.
        is_at_hand = loss is not None and loss.is_cpu and self.layout.queue is None
        batch.losses.append(None if loss is None else loss.item() if is_at_hand else loss.detach().clone())
        batch.is_retained = retained
        if self.scaler and loss is not None:
            batch.loss_scale = self.scaler.scale(loss.new_ones((), dtype=torch.float32))
        self.repeater.note(loss)
        if self.probe or self.edits_gradients:
            self._measure_pass()
        self.report_overflow()

    def note_clipping(self, is_clipped: bool) -> None:
        """Clipping shows in the gradients' versions or, if it goes through .data, in their norms on a probed step."""
        self.has_clipped |= is_clipped
        is_edited = self.has_clipped or self.scaler is not None or self.layout.is_sharded
        self.edits_gradients = is_edited or (bool(self.measure) and self._stamps != self._stamp())

    def note_edits(self) -> None:
        """note_clipping for a step whose norms are not known yet."""
        self.edits_gradients = self.edits_gradients or self._stamps != self._stamp()

    @torch.no_grad()
    def _measure_pass(self) -> None:
        layout = self.layout
        layout.follow(self._optimizer.param_groups)
        self.batch.raw_norm_sq = [term for _, term in layout.grad_norm_sq()]
        if self.probe:
            self.probe.see_pass(layout)
