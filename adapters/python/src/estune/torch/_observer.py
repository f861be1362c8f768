"""Reduces a step's gradients to the line that the chain gets."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from estune.torch._batch import Squares
from estune.torch._probe import Probe
from estune.torch._ranks import Ranks
from estune.torch._recorder import Recorder
from estune.torch._update import Update
from estune.torch._vectors import Block, Sums, Vector, gradients, real
from estune.torch._weight_sample import WeightSample


def _clipping(applied_sq: float, raw_sq: float) -> float:
    """The factor by which the loop has shrunk the gradient since the backward pass. Unscaling alone may round it."""
    is_seen = 0 < applied_sq < math.inf and 0 < raw_sq < math.inf
    return math.sqrt(applied_sq / raw_sq) if is_seen and not math.isclose(applied_sq, raw_sq, rel_tol=2e-4) else 1.0


class Observer:
    def __init__(self, recorder: Recorder, update: Update, ranks: Ranks, sample: WeightSample) -> None:
        self._recorder, self._update, self._ranks, self._sample = recorder, update, ranks, sample
        self.origin: Vector = {}
        self._started: list[Tensor] = []
        self.clipping = 1.0

    def observe(self, loss: Tensor | float | None, overflow: Tensor | None, scale: Tensor | None) -> dict[str, Any]:
        """loss, if given, stands for those of the backward passes, which carry the factor scale."""
        batch, sums = self._recorder.batch, Sums()
        if (params := self._recorder.layout.params) is not self._started:
            self._started = params
            self.origin.update({p: p.detach().clone() for p in params if p not in self.origin})
        probe, squares = self._usable_probe(), self._best_squares()
        has_metric = not self._update.is_adam or bool(self._recorder.measure)
        self._reduce_norms(sums)
        if has_metric and self._recorder.measure:
            with torch.no_grad():
                self._reduce(sums, probe, squares)
        for value in batch.losses if loss is None else [loss]:
            if value is not None:
                sums.add("loss", value)
        is_compared = loss is None and len(batch.kept_losses) == len(batch.losses) and len(batch.losses) > 0
        for value in batch.kept_losses if is_compared else ():
            if value is not None:
                sums.add("kept", value)
        for value in batch.raw_norm_sq:
            sums.add("raw", value)
        if overflow is not None and scale is not None:
            sums.add("overflow", overflow)
            sums.add("scale", scale)
        if self._update.is_measured and self._ranks.index == 0:
            sums.carried = self._sample.take(self._recorder.layout, self._update.sign)
        found = sums.fetch()
        found["scale"] = factor = found.get("scale") or 1.0
        found["loss"] *= self._update.sign / (factor if loss is None else 1.0)
        found["kept"], found["compared"] = found["kept"] * self._update.sign / factor, is_compared
        found["samples"], found["probes"] = sum(batch.sizes), probe is not None
        self.clipping = _clipping(found["grad"], found["raw"] / factor / factor)
        if squares is not None:
            found["parts"], found["ranks_with_parts"] = squares.parts, 1
            found["part"] *= found["samples"] / factor / factor if squares is batch.passes else 1 / squares.parts
        if self._ranks.count > 1:
            self._combine_ranks(found)
        line = self._line(found, probe, has_metric)
        raw = {} if sums.carried is None else self._sample.describe(sums.carried)
        if self.clipping != 1:
            raw["clipping"] = self.clipping
        if raw and "non_finite" not in line:
            line["raw"] = raw
        return line

    def _usable_probe(self) -> Probe | None:
        probe, passes = self._recorder.probe, len(self._recorder.batch.losses)
        if probe is None or probe.passes != passes or not (passes or probe.grad_before):
            return None
        if not passes:
            probe.measure_curvature(self._recorder.layout)
        return probe

    def _best_squares(self) -> Squares | None:
        batch = self._recorder.batch
        if batch.samples.parts and batch.samples.parts == sum(batch.sizes):
            return batch.samples
        return batch.passes if batch.passes.parts and batch.squared_passes == len(batch.sizes) else None

    def _reduce_norms(self, sums: Sums) -> None:
        update = self._update
        for block in self._recorder.layout.blocks:
            for term in block.grad_norm_sq():
                sums.add("grad", term)
                if not (update.is_adam or update.is_measured):
                    sums.add("metric", term, update.ratios[block.group])

    def _reduce(self, sums: Sums, probe: Probe | None, squares: Squares | None) -> None:
        layout, measure = self._recorder.layout, self._recorder.measure
        grads = gradients(layout.params) if self._update.is_adam else {}
        for block in layout.blocks:
            if not (ratio := self._update.metric_ratio(block.group)):
                continue
            diagonal = None
            if self._update.is_adam:
                grad = block.flat(grads)
                diagonal, factor = self._update.diagonal(block, grad)
                ratio /= factor
                sums.add("metric", block.inner(grad, grad, diagonal), ratio)
            if "distance" in measure:
                sums.add("distance", block.length_sq(block.moved(self.origin), diagonal), 1 / ratio)
            if "weights" in measure:
                sums.add("weights", block.length_sq(block.join(block.params), diagonal), 1 / ratio)
            if squares is not None:
                _reduce_squares(sums, block, squares, diagonal, ratio)
            if probe is not None:
                probe.reduce(sums, block, diagonal, ratio)
        for term in probe.curvature if probe else ():
            sums.add("curvature", term, self._update.sign)

    def _combine_ranks(self, found: defaultdict[str, float]) -> None:
        """DDP averages the ranks' gradients, so the loss and the parts are averaged alike."""
        means, totals = (
            ("loss", "part", "curvature", "grad", "kept"),
            ("samples", "parts", "ranks_with_parts", "probes"),
        )
        names = (*means, *totals, "overflow", "compared")
        for name, value in zip(names, self._ranks.add_up([found[name] for name in names]), strict=True):
            found[name] = value / self._ranks.count if name in means else value

    def _line(self, found: defaultdict[str, float], probe: Probe | None, has_metric: bool) -> dict[str, Any]:
        ranks, measure, size = self._ranks.count, self._recorder.measure, max(1, int(found["samples"]))
        line: dict[str, Any] = {"batch_size": size, "can_go_back": True}
        if found["compared"] == ranks:
            line.update(loss=found["loss"], kept_loss=found["kept"])
        if found["overflow"] or not math.isfinite(found["loss"] + found["grad"]):
            return line | {"non_finite": True}
        line.update(loss=found["loss"], grad_norm_sq=found["grad"], own_step_size=self._update.own_step_size)
        if optimizer := self._update.describe():
            line["optimizer"] = optimizer
        if has_metric and "preconditioned" in optimizer:
            line["metric_grad_norm_sq"] = found["metric"]
        if "distance" in measure:
            line["distance_sq"] = found["distance"]
        if "weights" in measure:
            line["weight_norm_sq"] = found["weights"]
        if found["ranks_with_parts"] == ranks and 1 < found["parts"] <= size and math.isfinite(found["part"]):
            line.update(parts=int(found["parts"]), part_norm_sq=found["part"])
        if probe is not None and found["probes"] == ranks:
            scale, old = found["scale"], probe.old_clipping
            terms = {"curvature": found["curvature"] / scale, "step_norm_sq": found["step"]}
            if ranks == 1:
                cross = found["cross"] / (old * scale)
                difference = found["old"] / old / old - 2 * cross + found["new"] / scale / scale
                terms.update(cross=cross, difference_sq=max(difference, 0.0))
            if math.isfinite(sum(terms.values())):
                line["probe"] = terms
        if len(sample_grads := self._recorder.batch.sample_grads) == size:
            line["sample_grads"] = sample_grads
        return line


def _reduce_squares(sums: Sums, block: Block, squares: Squares, diagonal: Tensor | None, ratio: float) -> None:
    if diagonal is None:
        terms = [squares.sums[p] for p in block.params if p in squares.sums]
    else:
        each = [squares.sums[p] if p in squares.sums else real(torch.zeros_like(p)) for p in block.params]
        terms = [(block.join(each) / diagonal).sum()]
    for term in terms:
        sums.add("part", term, ratio)
