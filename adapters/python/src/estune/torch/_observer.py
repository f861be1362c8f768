"""Reduces a step's gradients to the line that the chain gets."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from estune.torch._batch import Batch, Squares
from estune.torch._layout import Block
from estune.torch._merge import Merge
from estune.torch._private import is_sharded, local
from estune.torch._probe import Probe
from estune.torch._ranks import Ranks
from estune.torch._recorder import Recorder
from estune.torch._sums import Sums
from estune.torch._tables import is_table
from estune.torch._update import Update
from estune.torch._vectors import Vector, gradients, sampled
from estune.torch._weight_sample import WeightSample

_SHARES = ("has_parts", "is_probed", "is_compared")  # Each is 1 if it holds on every rank and merged step.
_OF_SHARDS = ("metric", "distance", "weights", "step", "old", "cross", "new")
_MEANS = ("loss", "part", "curvature", "grad", "raw", "kept", *_SHARES, *_OF_SHARDS)
_TOTALS = ("samples", "parts")


def _clipping(applied_sq: float, raw_sq: float) -> float:
    """The factor by which the loop has shrunk the gradient since the backward pass. Unscaling alone may round it."""
    is_seen = 0 < applied_sq < math.inf and 0 < raw_sq < math.inf
    return math.sqrt(applied_sq / raw_sq) if is_seen and not math.isclose(applied_sq, raw_sq, rel_tol=2e-4) else 1.0


class Reading(NamedTuple):
    """A step's measurements, which may be on their way from the device."""

    samples: int
    """This rank's."""
    send: Callable[[torch.device], tuple[Tensor, Tensor]]
    """Starts their transfer, and returns the loss and ‖g‖² as the device has them."""
    line: Callable[[], dict[str, Any]]
    """Waits for them. It may be called once, at any time before the next step is observed."""


class Addition(NamedTuple):
    """A step that has gone into a merge, but for its numbers."""

    sums: Sums
    samples: int
    finish: Callable[[], None]


class Observer:
    def __init__(self, recorder: Recorder, update: Update, ranks: Ranks, sample: WeightSample) -> None:
        self._recorder, self._update, self._ranks, self._sample = recorder, update, ranks, sample
        self.origin: Vector = {}
        self._started: tuple[object, object] = None, None
        self.clipping = 1.0

    def observe(self, loss: Tensor | float | None) -> Reading:
        """loss, if given, stands for those of the backward passes."""
        sums, batch = self._new_sums(), self._recorder.batch
        probe, squares = self._usable_probe(), self._best_squares()
        self._reduce_gradient(sums, probe, squares)
        self._add_passes(sums, batch, loss, probe)
        is_noisy = self._ranks.count == 1 or self._recorder.layout.is_sharded
        old = probe.old_clipping if probe and is_noisy else None
        line = functools.partial(self._finish, sums, batch, squares, old, self._update.describe())
        return Reading(max(1, sum(batch.sizes)), functools.partial(self._send, sums), line)

    def _new_sums(self) -> Sums:
        return Sums(is_queued=self._recorder.layout.queue is not None)

    def _loss_on(self, sums: Sums, device: torch.device) -> Tensor:
        loss = sums.on_device("given_loss" if sums.has("given_loss") else "loss", device)
        return loss if self._update.sign > 0 else -loss

    def _send(self, sums: Sums, device: torch.device) -> tuple[Tensor, Tensor]:
        numbers = self._loss_on(sums, device), sums.on_device("grad", device)
        sums.send()
        return numbers

    def _finish(
        self, sums: Sums, batch: Batch, squares: Squares | None, old: float | None, optimizer: dict[str, Any]
    ) -> dict[str, Any]:
        found = self._read(sums)
        if squares is not None:
            found["parts"], found["has_parts"] = squares.parts, 1
            found["part"] *= found["samples"] / found["scale"] ** 2 if squares is batch.passes else 1 / squares.parts
        self._combine_ranks(found)
        self.clipping = _clipping(found["grad"], found["raw"])
        return self._line(found, sums, old, optimizer)

    def observe_overflow(self, batch: Batch) -> dict[str, Any]:
        self._add_passes(sums := Sums(), batch, None, None)
        self._combine_ranks(found := self._read(sums))
        found["grad"] = math.inf
        return self._line(found, sums, None, {})

    def add_to(self, merge: Merge, loss: Tensor | float | None) -> Addition:
        """Put the step in hand aside for a later update."""
        sums, recorder = self._new_sums(), self._recorder
        self._reduce_norms(sums)
        self._add_passes(sums, recorder.batch, loss, self._usable_probe())
        samples = max(1, int(self._ranks.add_up([sum(recorder.batch.sizes)])[0]))
        merge.add(recorder.layout.params, samples, with_squares=recorder.wants_noise())
        return Addition(sums, samples, functools.partial(self._finish_addition, merge, sums, samples))

    def _finish_addition(self, merge: Merge, sums: Sums, samples: int) -> None:
        self._combine_ranks(found := self._read(sums))
        found["raw"] = found["grad"] / _clipping(found["grad"], found["raw"]) ** 2
        names = "loss", "kept", "curvature", "grad", "raw", *_SHARES
        merge.add_numbers({name: found[name] for name in names}, samples)

    def observe_merged(self, merge: Merge, last: Addition | None) -> Reading:
        """The parameters hold the merged gradient. last is the step whose numbers have yet to be added, if any."""
        sums, has_parts, optimizer = self._new_sums(), merge.squares.parts == merge.steps, self._update.describe()
        self._reduce_gradient(sums, self._recorder.probe, merge.squares if has_parts else None)
        merge.grads.clear()

        def send(device: torch.device) -> tuple[Tensor, Tensor]:
            loss, norm_sq = torch.full((), merge.means()["loss"], device=device), sums.on_device("grad", device)
            if last:
                loss = loss + self._loss_on(last.sums, device) * (last.samples / merge.samples)
                last.sums.send()
            sums.send()
            return loss, norm_sq

        def line() -> dict[str, Any]:
            if last:
                last.finish()
            found, reduced = merge.means(), sums.fetch()
            self.clipping = _clipping(found.pop("grad"), found.pop("raw"))
            self._combine_ranks(reduced)
            found.update({name: reduced[name] for name in ("grad", "metric", "distance", "weights", "step")})
            found.update(samples=merge.samples, parts=merge.steps, has_parts=has_parts)
            found["part"] = reduced["part"] / merge.samples / self.clipping**2
            return self._line(found, sums, None, optimizer)

        return Reading(merge.samples, send, line)

    def _reduce_gradient(self, sums: Sums, probe: Probe | None, squares: Squares | None) -> None:
        if (params := self._recorder.layout.params) is not self._started[0] or self.origin is not self._started[1]:
            self._started = params, self.origin
            self.origin.update({p: self.origin[p].to(p.device) if p in self.origin else self._start(p) for p in params})
        self._reduce_norms(sums)
        if self._recorder.measure:
            with torch.no_grad():
                self._reduce(sums, probe, squares)
        if self._update.is_measured and (self._ranks.index == 0 or self._recorder.layout.is_sharded):
            sums.carried = self._sample.take(self._recorder.layout, self._update.sign)

    def _start(self, p: Tensor) -> Tensor:
        """A sample would miss the few rows of a table that are in use, and could not be sharded anew."""
        if is_table(p):
            self._recorder.tables.start(p)
        return (local(p) if is_table(p) or is_sharded(p) else sampled(p, p)).detach().clone()

    def _add_passes(self, sums: Sums, batch: Batch, loss: Tensor | float | None, probe: Probe | None) -> None:
        """Add what the backward passes have shown."""
        sums.extend("loss" if loss is None else "given_loss", batch.losses if loss is None else [loss])
        sums.extend("raw", batch.raw_norm_sq)
        sums.add("samples", sum(batch.sizes))
        if batch.loss_scale is not None:
            sums.add("scale", batch.loss_scale)
        if loss is None and 0 < len(batch.losses) == len(batch.kept_losses):
            sums.extend("kept", batch.kept_losses)
            sums.add("is_compared", 1)
        if probe:
            sums.extend("curvature", probe.curvature(self._recorder.layout))
            sums.add("is_probed", 1)

    def _read(self, sums: Sums) -> defaultdict[str, float]:
        """The sums, with the loss's scale and sign taken out."""
        found, sign = sums.fetch(), self._update.sign
        found["scale"] = factor = found["scale"] or 1.0
        found["loss"] = sign * (found["loss"] / factor + found["given_loss"])
        found["kept"] *= sign / factor
        found["curvature"] *= sign / factor
        found["raw"] /= factor * factor
        return found

    def _usable_probe(self) -> Probe | None:
        probe, passes = self._recorder.probe, len(self._recorder.batch.losses)
        if probe is None or probe.passes != passes or not (passes or probe.grad_before):
            return None
        return probe

    def _best_squares(self) -> Squares | None:
        batch = self._recorder.batch
        if batch.samples.parts and batch.samples.parts == sum(batch.sizes):
            return batch.samples
        return batch.passes if batch.passes.parts and batch.squared_passes == len(batch.sizes) else None

    def _reduce_norms(self, sums: Sums) -> None:
        update = self._update
        for group, term in self._recorder.layout.grad_norm_sq():
            sums.add("grad", term)
            if not (update.is_adam or update.is_measured) and len(update.ratios) > 1:
                sums.add("metric", term, update.ratios[group])

    def _reduce(self, sums: Sums, probe: Probe | None, squares: Squares | None) -> None:
        layout, measure = self._recorder.layout, self._recorder.measure
        grads = gradients(layout.params) if self._update.is_adam else {}
        for block, parts in layout.bundles:
            if not (ratio := self._update.metric_ratio(block.group)):
                continue
            diagonal = None
            if self._update.is_adam:
                grad = block.sample(grads)
                diagonal, factor = self._update.diagonal(block, grad)
                ratio /= factor
                sums.add("metric", block.inner(grad, grad, diagonal), ratio * block.stride)
            if lengths := [name for name in ("distance", "weights") if name in measure]:
                for some in parts if any(map(self._is_table, block.params)) else [block]:
                    self._reduce_lengths(sums, lengths, some, diagonal, ratio)
            if squares is not None:
                _reduce_squares(sums, block, squares, diagonal, ratio)
            if probe is not None:
                sizes = [sum(part.sample_sizes) for part in parts]
                pieces = [None] * len(parts) if diagonal is None else diagonal.split(sizes)
                for part, piece in zip(parts, pieces, strict=True):
                    probe.reduce(sums, part, piece, ratio)

    def _is_table(self, p: Tensor) -> bool:
        return (self._recorder.tables.has(p) or is_table(p)) and self.origin[p].shape == p.shape

    def _reduce_lengths(
        self, sums: Sums, names: list[str], block: Block, diagonal: Tensor | None, ratio: float
    ) -> None:
        if self._is_table(p := block.params[0]):
            for name in names:
                origin = self.origin[p] if name == "distance" else None
                sums.add(name, self._recorder.tables.length_sq(p, name, origin), 1 / ratio)
            return
        weights = block.sample()
        for name in names:
            move = weights - block.sample(self.origin) if name == "distance" else weights
            sums.add(name, block.length_sq(move, diagonal), block.stride / ratio)

    def _combine_ranks(self, found: defaultdict[str, float]) -> None:
        """DDP averages the ranks' gradients, so the loss and the parts are averaged alike."""
        if (count := self._ranks.count) > 1:
            names = (*_MEANS, *_TOTALS)
            for name, value in zip(names, self._ranks.add_up([found[name] for name in names]), strict=True):
                found[name] = value if name in _TOTALS else value / count

    def _line(
        self, found: defaultdict[str, float], sums: Sums, old: float | None, optimizer: dict[str, Any]
    ) -> dict[str, Any]:
        """old is the probe's old_clipping, if its two gradients are of whole batches and so a sample of the noise."""
        measure, size = self._recorder.measure, max(1, int(found["samples"]))
        line: dict[str, Any] = {"batch_size": size, "can_go_back": True}
        if found["is_compared"] == 1:
            line.update(loss=found["loss"], kept_loss=found["kept"])
        if not math.isfinite(found["loss"] + found["grad"]):
            return line | {"non_finite": True}
        line.update(loss=found["loss"], grad_norm_sq=found["grad"], own_step_size=self._update.own_step_size)
        if optimizer:
            line["optimizer"] = optimizer
        if (measure or not self._update.is_adam) and "preconditioned" in optimizer:
            line["metric_grad_norm_sq"] = found["metric"]
        if "distance" in measure:
            line["distance_sq"] = found["distance"]
        if "weights" in measure:
            line["weight_norm_sq"] = found["weights"]
        if found["has_parts"] == 1 and 1 < found["parts"] <= size and math.isfinite(found["part"]):
            line.update(parts=int(found["parts"]), part_norm_sq=found["part"])
        if found["is_probed"] == 1:
            terms = {"curvature": found["curvature"], "step_norm_sq": found["step"]}
            if old:
                scale = found["scale"]
                cross = found["cross"] / (old * scale)
                difference = found["old"] / old / old - 2 * cross + found["new"] / scale / scale
                terms.update(cross=cross, difference_sq=max(difference, 0.0))
            if math.isfinite(sum(terms.values())):
                line["probe"] = terms
        if len(sample_grads := self._recorder.batch.sample_grads) == size:
            line["sample_grads"] = sample_grads
        raw = {} if sums.carried is None else self._sample.describe(sums.carried)
        if self.clipping != 1:
            raw["clipping"] = self.clipping
        if raw:
            line["raw"] = raw
        return line


def _reduce_squares(sums: Sums, block: Block, squares: Squares, diagonal: Tensor | None, ratio: float) -> None:
    if not squares.by_element:
        for p in filter(squares.sums.__contains__, block.params):
            sums.add("part", squares.sums[p].sum(), ratio * block.shards)
        return
    each = block.sample(squares.sums)
    sums.add("part", (each if diagonal is None else each / diagonal).sum(), ratio * block.shards * block.stride)
