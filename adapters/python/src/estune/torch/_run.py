"""One training run: each step is measured, put to the chain, and applied."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from estune._pipe import PipeError
from estune.torch import _private
from estune.torch._ahead import can_carry_out, carry_out
from estune.torch._average import can_average
from estune.torch._batch import Batch, Squares
from estune.torch._callers import calling_scaler
from estune.torch._chain import Chain, Decision
from estune.torch._joint import params_of
from estune.torch._merge import Merge
from estune.torch._observer import Addition, Observer, Reading
from estune.torch._probe import Probe
from estune.torch._ranks import Ranks
from estune.torch._recorder import Recorder, Settings, weakly
from estune.torch._sizes import Sizes
from estune.torch._update import Update
from estune.torch._vectors import gradients, shaped_as
from estune.torch._weight_sample import WeightSample


class Run:
    def __init__(self, optimizer: Optimizer, flags: list[str], sizes: Sizes, ranks: Ranks, settings: Settings) -> None:
        self.optimizer, self.sizes, self.ranks, self._mode = optimizer, sizes, ranks, settings.mode
        self._update = Update(optimizer)
        if any(map(_private.is_flattened, params_of(optimizer))):
            raise TypeError("estune cannot measure FullyShardedDataParallel's flat parameters; use fully_shard")
        self.chain = Chain(flags, ranks)
        on_overflow = weakly(self._skip_overflow)
        self.recorder = Recorder(optimizer, sizes, ranks, settings, on_overflow, by_element=self._update.is_adam)
        self.observer = Observer(self.recorder, self._update, ranks, WeightSample(self.chain.places, ranks))
        self.recorder.measure = self.chain.first_measure
        self.average = self._update.average
        self.merge: Merge | None = None
        self._unread: Callable[[], None] | None = None
        self.step_size = 0.0
        self.skipped = False
        self._has_followed = settings.mode in ("guard", "monitor")
        self.begin_step()

    def begin_step(self) -> None:
        self.recorder.begin_step()
        self.recorder.start_noting()

    def step(self, closure: Callable[[], Any] | None, loss: Tensor | float | None) -> Any:
        recorder, returned = self.recorder, None
        self.ranks.follow()
        has_new_params = recorder.watch()
        recorder.has_closure = closure is not None and not recorder.has_passes()
        if closure is not None:
            recorder.run_closure_at_other_weights(closure)
            with torch.enable_grad():
                returned = closure()
        self.settle()  # The device now has this step's gradient to work on.
        recorder.note_scaler(calling_scaler())
        recorder.layout.follow(self.optimizer.param_groups)
        self._update.follow()
        if self._update.has_dropped and not self._has_followed:
            cause = "the optimizer's rate was cut, as by ReduceLROnPlateau, which has no effect in auto mode"
            recorder.say_once("unavailable", f'{cause}; mode="guard" follows it')
        batch = recorder.batch
        if loss is None and not (batch.losses and all(seen is not None for seen in batch.losses)):
            loss = returned
            if loss is None:
                self._step_without_loss(has_new_params)
                return returned
        if batch.losses or self.ranks.count > 1 or gradients(recorder.layout.params):
            if not batch.sizes:
                batch.sizes.append(self.sizes.take())
            recorder.replay(is_last=True)
            self._use_batch(loss)
        self.recorder.begin_step()
        if not self.sizes.is_just_over():  # Else the model is about to be saved or exported, and should have no hooks.
            recorder.start_noting()
        return returned

    def _step_without_loss(self, has_new_params: bool) -> None:
        """Checkpoint loaders and others step on no new gradient. The chain has nothing to learn from that."""
        is_idle = self._update.own_step_size == 0
        if self.recorder.batch.losses or not (has_new_params or is_idle or self.recorder.has_stale_gradients()):
            raise RuntimeError("estune has not seen this step's loss; call loss.backward(), or step(loss=loss)")
        self._update.apply(self._update.own_step_size if is_idle or self._mode == "monitor" else self.step_size)

    def _use_batch(self, loss: Tensor | float | None) -> None:
        self.sizes.progress.steps += 1
        if not self.merge and self.sizes.steps_to_merge() == 1:
            self._update_by(self.observer.observe(loss))
            return
        merge = self.merge = self.merge or Merge(Squares(self._update.is_adam or self.recorder.layout.is_sharded))
        added = self.observer.add_to(merge, loss)
        self.chain.events, self.skipped = [], False
        if merge.steps >= self.sizes.steps_to_merge() or self.sizes.is_over(merge.samples):
            self._update_from(merge, added)
        elif self.recorder.layout.queue is None or self.ranks.count > 1:
            added.finish()
        else:
            added.sums.send()
            self._unread = added.finish

    def _update_by(self, reading: Reading) -> None:
        if not self._run_ahead(reading):
            self._take_step(reading.line())

    def _skip_overflow(self, batch: Batch) -> None:
        self.settle()
        self.sizes.progress.steps += 1
        self._take_step(self.observer.observe_overflow(batch))

    def flush(self) -> None:
        if self.merge:
            self.settle()
            self.recorder.layout.follow(self.optimizer.param_groups)
            self._update.follow()
            self._update_from(self.merge, None)
            self.begin_step()

    def _update_from(self, merge: Merge, last: Addition | None) -> None:
        self.merge, own, merged = None, {p: p.grad for p in params_of(self.optimizer)}, merge.mean_gradient()
        try:
            for p in own:
                p.grad = shaped_as(p, merged[p]) if p in merged else None
            self._update_by(self.observer.observe_merged(merge, last))
        finally:
            for p, grad in own.items():
                p.grad = grad

    def _describe(self, line: dict[str, Any]) -> dict[str, Any]:
        recorder, sizes = self.recorder, self.sizes
        sizes.describe(line)
        if self._mode not in ("guard", "monitor") and can_average(recorder.layout.params):
            line["can_average"] = True
        if not (sizes.is_known or sizes.progress.first):
            recorder.say_once("batch_size_unknown", "no batch_size was given, so sizes count backward passes")
        if sizes.is_ignored():
            recorder.say_once("unavailable", "the loop does not take the larger batch; merge_steps=True needs no help")
        if recorder.notes:
            line["notes"], recorder.notes = recorder.notes, []
        return line

    def _run_ahead(self, reading: Reading) -> bool:
        """Queue the update by the chain's plan, if there is one that the device can carry out."""
        recorder = self.recorder
        if (plan := self.chain.plan) is None or (device := recorder.layout.queue) is None:
            return False
        if self.ranks.count > 1 or recorder.scaler or recorder.layout.is_sharded or self.sizes.is_over(reading.samples):
            return False
        grads, described = gradients(recorder.layout.params), self._describe({"batch_size": reading.samples})
        if not (plan.is_for(described) and can_carry_out(plan, self.optimizer, grads)):
            recorder.notes = described.get("notes", [])
            return False
        loss, norm_sq = reading.send(device)
        recorder.kept.cover(recorder.layout.params)
        recorder.note_edits()
        carry_out(plan, self.optimizer, self._update, grads, loss, norm_sq)
        self._unread = functools.partial(weakly(self._report_late), reading, described)
        return True

    def _report_late(self, reading: Reading, described: dict[str, Any]) -> None:
        decision = self._decide(line := reading.line() | described | {"late": True})
        if not decision.skip:
            self.recorder.has_clipped |= self.observer.clipping != 1
            self.sizes.advance(line["batch_size"], decision.batch_size)
        elif "non_finite" in line:
            self.recorder.mend_statistics()

    def settle(self) -> None:
        """Read the numbers that the latest step has sent from the device. No decision depends on when that is."""
        if read := self._unread:
            self._unread = None
            read()

    def close(self) -> None:
        with contextlib.suppress(PipeError):
            self.settle()
        self.recorder.close()
        self.chain.close()

    def _decide(self, line: dict[str, Any]) -> Decision:
        decision = self.chain.decide(line)
        self.step_size, self.skipped = self.step_size if decision.skip else decision.step_size, decision.skip
        self._has_followed |= 0 < decision.step_size == self._update.own_step_size
        self.recorder.measure = decision.measure
        return decision

    def _take_step(self, line: dict[str, Any]) -> None:
        recorder, clipping = self.recorder, self.observer.clipping
        decision = self._decide(self._describe(line))
        if decision.go_back:
            recorder.go_back()
            self.average.lead.clear()
            self.merge = None
        if decision.skip:
            if "non_finite" in line:
                recorder.mend_statistics()
            return
        rows = recorder.tables.coming_rows(recorder.layout.large)
        if decision.keep:
            recorder.keep()
        recorder.kept.cover(recorder.layout.params)
        if 0 < self.sizes.budget(0) <= self.sizes.progress.samples:
            recorder.say_once("unavailable", "the run has passed its stated length, where the schedule ends")
        recorder.probe = None
        recorder.note_clipping(clipping != 1)
        if "probe" in decision.measure:
            recorder.probe = Probe.ahead_of_update(recorder.layout, clipping, rows)
        recorder.tables.before_update(rows)
        if decision.average is None:
            self.average.lead.clear()
        self._update.apply(decision.step_size, decision.average)
        recorder.tables.after_update(rows)
        self.sizes.advance(line["batch_size"], decision.batch_size)
