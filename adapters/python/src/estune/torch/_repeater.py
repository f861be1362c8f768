"""Takes a step's batch at other weights: by replaying what was noted or, where that fails, through the closure."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from estune.torch import _private
from estune.torch._batch import Batch
from estune.torch._isolation import other_weights, owners, sharded_in, undisturbed
from estune.torch._layout import Layout
from estune.torch._probe import Probe
from estune.torch._ranks import Ranks
from estune.torch._replay import Pass, ReplayError
from estune.torch._trace import Tracer, calls_behind, entry_points, unnoted
from estune.torch._vectors import Vector, gradients

_FAILURES_TO_CLOSURE, _MAX_FAILURES = 2, 3
# How far a replay at the present weights may be from the real pass, in its loss and in its slope along the update:
# for the two to count as the same, and for the replay to count as most of the pass.
_SAME, _MOST = (1e-4, 1e-3), (1e-2, 0.5)
_UNSEEN = "its loss was not seen to come from a module: it has none, or a compiled or custom function is in between"


@dataclass
class Route:
    """What the loop has turned out to need."""

    failures: int = 0
    is_checked: bool = False
    with_hooks: bool = False
    """The user's module hooks are part of the model."""
    is_paired: bool = False
    """A replay is not quite the real pass, so the change of the gradient takes one at either end."""
    is_eager: bool = False
    """The modules are called from compiled code, where no hook runs."""


_eager: weakref.WeakKeyDictionary[object, None] = weakref.WeakKeyDictionary()
_stance = contextlib.ExitStack()


def _set_eager(asker: object, is_on: bool) -> None:
    """The compiler has one stance for the whole process, so the first to ask sets it and the last puts it back."""
    if is_on and not _eager:
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    if is_on:
        _eager[asker] = None
    elif _eager.pop(asker, True) is None and not _eager:
        _stance.close()


def _stop(tracer: Tracer) -> None:
    tracer.stop()
    _set_eager(tracer, False)


def _total(terms: Sequence[Tensor | float | None]) -> float:
    return sum(float(term) for term in terms if term is not None)


def all_finite(terms: Sequence[Tensor | float | None]) -> bool:
    return math.isfinite(_total(terms))


class Repeater:
    def __init__(self, layout: Layout, ranks: Ranks, model: nn.Module | None, *, may_decompile: bool) -> None:
        self._layout, self._ranks, self._may_decompile = layout, ranks, may_decompile
        self._model = None if model is None else weakref.ref(model)
        self._owners: list[weakref.ref[nn.Module]] = []
        self._owned: set[int] = set()
        self._called: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._tracer: Tracer | None = None
        self._stop: Callable[[], object] = int
        self.route = Route()
        self.passes: list[Pass | None] = []
        """The passes that were noted and have yet to be replayed."""

    def owners(self, params: Sequence[Tensor] = ()) -> list[nn.Module]:
        params = params or self._layout.params
        if self._model and (model := self._model()) is not None:
            return [model]
        if not self._owned.issuperset(map(id, params)):
            self._owned.update(map(id, params))
            self._owners = list(map(weakref.ref, owners(params)))
            self._called.clear()
        return [module for reference in self._owners if (module := reference()) is not None]

    @property
    def is_noting(self) -> bool:
        return self._tracer is not None

    def needs_closure(self) -> bool:
        return self.route.failures >= _FAILURES_TO_CLOSURE or not self.owners()

    def start(self, announce: Callable[[Tensor], None], *, will_replay: bool) -> None:
        """Follow the coming passes. announce is told of each before it starts."""
        if (
            self._tracer
            or (will_replay and self.route.failures >= _MAX_FAILURES)
            or not (params := self._layout.params)
        ):
            return
        modules = list(self._called) or entry_points(self.owners(), params)
        self._tracer = Tracer(modules, list(dict.fromkeys(p.device for p in params if will_replay)), announce)
        self._stop = weakref.finalize(self, _stop, self._tracer)
        _set_eager(self._tracer, will_replay and self.route.is_eager)

    def stop(self) -> None:
        if self._tracer:
            self._stop()
            self._called, self._tracer = weakref.WeakSet(self._tracer.called), None

    def note(self, loss: Tensor | None) -> None:
        if self._tracer:
            found = None if loss is None else calls_behind(loss)
            self.passes.append(found and Pass(*found))

    @contextlib.contextmanager
    def _at(self, weights: Vector) -> Iterator[None]:
        with other_weights(weights, sharded_in(self.owners()) if self._layout.is_sharded else ()):
            yield

    def run_closure(self, closure: Callable[[], object], weights: Vector, after: Callable[[], object] = int) -> None:
        params = self._layout.params
        with unnoted(), self._at(weights), undisturbed(params, self.owners(), are_all_known=self._model is not None):
            closure()
            after()
        for grad in gradients(params).values():  # Under DDP they may be views of what the closure has filled.
            grad.detach().zero_()

    def _replay(self, noted: Pass, take: Callable[[Vector], object] | None = None) -> Tensor:
        return noted.replay(self._layout.params, take, with_hooks=self.route.with_hooks)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """What fails on one rank fails on all, which so keep to the same route."""
        try:
            yield
        except ReplayError:
            self._ranks.add_up([1.0])
            raise
        if self._ranks.add_up([0.0])[0]:
            raise ReplayError("it cannot be replayed on another rank")

    def _whole(self, passes: Sequence[Pass | None]) -> list[Pass]:
        with self._together():
            if not all(passes):
                raise ReplayError(_UNSEEN)
        return list(filter(None, passes))

    def take_kept_losses(self, batch: Batch, passes: Sequence[Pass | None], weights: Vector) -> None:
        with contextlib.suppress(ReplayError):
            whole = self._whole(passes)
            with self._at(weights):
                batch.kept_losses += [self._replay(noted) for noted in whole]

    def take_probe(self, batch: Batch, passes: Sequence[Pass | None], probe: Probe, *, is_last: bool) -> str | None:
        """Returns the cause, if the loop has now failed too often to be tried again."""
        route = self.route
        try:
            self._take_probe(batch, self._whole(passes), probe, is_last)
        except ReplayError as error:
            self._called.clear()
            if self._may_decompile and not route.is_eager and _private.may_have_compiled() and not route.is_checked:
                route.is_eager = True
                return None
            route.failures += is_last
            return str(error) if route.failures == _MAX_FAILURES else None
        route.failures = 0
        return None

    def _take_probe(self, batch: Batch, passes: list[Pass], probe: Probe, is_last: bool) -> None:
        layout, is_whole = self._layout, len(passes) == len(batch.losses)
        has_moved = probe.has_moved(layout) or any(noted.have_weights_changed() for noted in passes)
        has_moved, is_partial = map(bool, self._ranks.add_up([has_moved, any(map(Pass.is_partial, passes))]))
        if is_partial:  # It may have come through a module that was not called before.
            self._called.clear()
        if is_whole and not self.route.is_checked:
            self._check(passes, probe, None if has_moved else (_total(batch.losses), _total(probe.rise)))
        is_paired = has_moved or is_partial or self.route.is_paired
        if is_paired and not (is_whole and is_last):
            return
        with self._together():
            with self._at(probe.before):
                for noted in passes:
                    self._replay(noted, lambda grads: probe.add(layout, grads, is_swapped=True))
            if is_paired:
                self._pair(passes, batch, probe)
        probe.passes += len(passes)

    @torch.no_grad()
    def _pair(self, passes: list[Pass], batch: Batch, probe: Probe) -> None:
        """Make the gradient at x the real one, less the change between the replays at x and at x + d."""
        layout = self._layout
        for noted in passes:
            self._replay(noted, lambda grads: probe.add(layout, {p: -grad for p, grad in grads.items()}))
        now = _total([term for _, term in layout.grad_norm_sq()])
        factor = math.sqrt(_total(batch.raw_norm_sq) / now) if now > 0 else 1.0  # Clipping and unscaling are undone.
        for p, grad in (grads := gradients(layout.params)).items():
            probe.add(layout, {p: grad * factor})
        probe.rise = [term * factor for term in probe.along(layout, grads)]

    def _measure(self, passes: list[Pass], probe: Probe) -> Sequence[float]:
        """The loss and the slope of a replay at the present weights."""
        slopes: list[Tensor] = []
        with self._together():
            losses = [self._replay(p, lambda grads: slopes.extend(probe.along(self._layout, grads))) for p in passes]
        return self._ranks.add_up([_total(losses), _total(slopes)])

    def _check(self, passes: list[Pass], probe: Probe, real: Sequence[float] | None) -> None:
        """Find, once, how well a replay gives the real pass. real is None if that was at other weights."""
        route, real = self.route, real and self._ranks.add_up(real)
        if real and not (all_finite(real) and real[1]):  # An overflow or a step of 0 proves nothing.
            return
        for route.with_hooks in False, True:
            try:
                again = self._measure(passes, probe)
            except ReplayError:
                if route.with_hooks:
                    raise
                continue
            if real is None or _agree(again, real, _MOST):
                route.is_paired = not (real and _agree(again, real, _SAME))
                if route.is_paired and not _agree(again, self._measure(passes, probe), (_SAME[0], _MOST[0])):
                    break
                route.is_checked = True
                return
        route.with_hooks = False
        raise ReplayError("running its forward pass again gives another result")


def _agree(one: Sequence[float], other: Sequence[float], shares: Sequence[float]) -> bool:
    return all(abs(a - b) <= share * abs(b) for a, b, share in zip(one, other, shares, strict=True))
