"""Probes for a loop without a closure.

On a step that asks for a probe, the differentiable operations that lead from the parameters to the loss are noted as
they run. After the backward pass has freed its memory they are run again, from the earlier weights. None of the
user's code runs twice, and the weights and buffers are never touched.
"""

import bisect
import contextlib
import functools
import itertools
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from estune.torch import _private
from estune.torch._isolation import RandomState
from estune.torch._vectors import HUGE, Vector

# A forward pass that no backward pass follows must not be kept for ever.
_MAX_OPERATIONS = 100_000
_MAX_HELD_BYTES = 2 << 30
# Small constants are copied: batch norm updates its statistics in place without raising their version.
_MAX_COPIED = 1 << 16
# The results that a replay recomputes, in copies of the weights. Not all would have been kept, and the last still are.
_RECOMPUTED_COPIES = 4
_RANDOM = re.compile("dropout|rrelu|attention|lstm|gru|rnn|gumbel|fractional|normal|uniform|bernoulli")
_IN_PLACE = re.compile("[^_]_$|^__(setitem|iadd|isub|imul|itruediv|idiv|ipow)__$")


class TapeError(Exception):
    """The forward pass cannot be run again. The message says why."""


@dataclass(frozen=True)
class _Slot:
    index: int


@dataclass(frozen=True)
class _Constant:
    tensor: Tensor
    version: int


@dataclass
class _Operation:
    function: Callable[..., Any]
    arguments: Any
    reads: list[int]
    autocast: tuple[str, torch.dtype] | None
    randomness: RandomState | None
    writes: list[int | None] = field(default_factory=list)
    result_bytes: int = 0

    def repeat(self, values: Mapping[int, Tensor]) -> Any:
        def value_of(item: _Slot | _Constant) -> Tensor:
            if isinstance(item, _Slot):
                return values[item.index]
            if _private.version(item.tensor) != item.version:
                raise TapeError("it overwrites an input before the backward pass")
            return item.tensor

        args, kwargs = _mapped(self.arguments, value_of)
        if _traits(getattr(self.function, "__name__", ""))[1] and not args[0].requires_grad:
            args = (args[0].clone(), *args[1:])
        if self.randomness:
            self.randomness.restore()
        with torch.autocast(*self.autocast, cache_enabled=False) if self.autocast else contextlib.nullcontext():
            return _outcome(self.function, args, self.function(*args, **kwargs))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _mapped(value: Any, leaf: Callable[[Any], Any]) -> Any:
    if isinstance(value, Tensor | _Slot | _Constant):
        return leaf(value)
    if isinstance(value, dict):
        return {key: _mapped(item, leaf) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return (list if isinstance(value, list) else tuple)(_mapped(item, leaf) for item in value)
    return value


@functools.cache
def _traits(name: str) -> tuple[bool, bool]:
    return bool(_RANDOM.search(name)), bool(_IN_PLACE.search(name))


class Tape:
    """Notes the operations on params, from the next call of a module in training mode until it is stopped."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = params
        self._devices = {p.device for p in params}
        self._device_type = params[0].device.type
        self._thread = threading.get_ident()
        self._fault: str | None = None
        self.clear()
        reference = weakref.ref(self)
        hook = nn.modules.module.register_module_forward_pre_hook(functools.partial(_start_in_training, reference))
        self._remove_hook = weakref.finalize(self, hook.remove)

    def clear(self) -> None:
        """Forget what was noted, and go on noting."""
        self._operations: list[_Operation] = []
        self._slots = {id(p): (weakref.ref(p), index) for index, p in enumerate(self._params)}
        self._slot_count = len(self._params)
        self._held_bytes = 0

    def start(self) -> None:
        if threading.get_ident() == self._thread:  # A mode belongs to the thread that enters it.
            self._remove_hook()
            _mode.add(self)

    def stop(self) -> None:
        self._remove_hook()
        _mode.discard(self)

    def _slot_of(self, tensor: Tensor) -> int | None:
        reference, index = self._slots.get(id(tensor), (None, None))
        return index if reference is not None and reference() is tensor else None

    def _give_up(self, fault: str) -> None:
        self._fault = fault
        self.clear()

    def prepare(self, function: Callable[..., Any], arguments: Any) -> _Operation | None:
        """Describe a call that is about to be made, if it depends on the parameters."""
        if self._fault:
            return None
        inputs = list(_tensors(arguments))
        reads = [slot for tensor in inputs if tensor.requires_grad and (slot := self._slot_of(tensor)) is not None]
        if not reads:
            return None
        name = getattr(function, "__name__", "")
        if name == "register_hook":
            self._give_up("a hook may change its gradients")
            return None
        is_random, is_in_place = _traits(name)

        def stand_in(tensor: Tensor) -> _Slot | _Constant:
            if tensor.requires_grad and (slot := self._slot_of(tensor)) is not None:
                return _Slot(slot)
            if tensor.grad_fn is not None and self._depends_on_params(tensor):
                self._fault = _UNSEEN
            is_weight = isinstance(tensor, nn.Parameter)
            is_copied = (is_in_place and tensor is inputs[0]) or (not is_weight and tensor.numel() <= _MAX_COPIED)
            self._held_bytes += 0 if is_weight else tensor.numel() * tensor.element_size()
            kept = tensor.detach().clone() if is_copied or tensor.is_inference() else tensor.detach()
            return _Constant(kept, _private.version(kept))

        device = self._device_type
        autocast = (device, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
        randomness = RandomState(self._devices) if is_random else None
        return _Operation(function, _mapped(arguments, stand_in), reads, autocast, randomness)

    def _depends_on_params(self, tensor: Tensor) -> bool:
        seen, pending = set(), [tensor.grad_fn]
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if hasattr(node, "variable") and self._slot_of(node.variable) is not None:
                return True
            pending.extend(following for following, _ in node.next_functions)
        return False

    def commit(self, operation: _Operation, result: Any) -> None:
        outputs = list(_tensors(result))
        if not any(tensor.requires_grad for tensor in outputs):
            return
        for tensor in outputs:
            operation.writes.append(self._slot_count if tensor.requires_grad else None)
            if tensor.requires_grad:
                if self._slot_of(tensor) is None and not _private.is_view(tensor):
                    operation.result_bytes += tensor.numel() * tensor.element_size()
                self._slots[id(tensor)] = (weakref.ref(tensor), self._slot_count)
                self._slot_count += 1
        self._operations.append(operation)
        if len(self._operations) > _MAX_OPERATIONS or self._held_bytes > _MAX_HELD_BYTES:
            self._give_up("its forward pass is too long to keep")
        elif _private.has_saved_tensor_hooks():
            self._give_up("it saves memory by checkpointing or offloading")

    def gradient(self, loss: Tensor, values: Mapping[Tensor, Tensor]) -> tuple[Tensor, Vector]:
        """The loss and its gradient, had the parameters had these values."""
        goal = self._slot_of(loss)
        if self._fault or goal is None:
            raise TapeError(self._fault or _UNSEEN)
        if any(map(_private.has_gradient_hooks, self._params)):
            raise TapeError("a hook may change its gradients")
        leaves = [values.get(p, p).detach().requires_grad_() for p in self._params]
        randomness = RandomState(self._devices)
        try:
            with torch.enable_grad(), torch.autocast(self._device_type, enabled=False):
                again = self._replay(leaves, goal)
                grads = torch.autograd.grad(again, leaves, allow_unused=True)
        except RuntimeError as error:
            raise TapeError(f"running its forward pass again failed: {error}") from error
        finally:
            randomness.restore()
        return again.detach(), {p: grad for p, grad in zip(self._params, grads, strict=True) if grad is not None}

    def _replay(self, leaves: Sequence[Tensor], goal: int) -> Tensor:
        last_read = {slot: at for at, operation in enumerate(self._operations) for slot in operation.reads}
        last_read[goal] = len(self._operations)

        def run(values: dict[int, Tensor], places: range) -> dict[int, Tensor]:
            for at in places:
                operation = self._operations[at]
                for slot, tensor in zip(operation.writes, _tensors(operation.repeat(values)), strict=True):
                    if slot in last_read:
                        values[slot] = tensor
                for slot in operation.reads:
                    if last_read[slot] == at:
                        values.pop(slot, None)
            return values

        def start() -> dict[int, Tensor]:
            return run(dict(enumerate(leaves)), range(cut))

        cut = self._recomputed_operations()
        values = checkpoint(start, use_reentrant=False, preserve_rng_state=False) if cut else start()
        return run(values, range(cut, len(self._operations)))[goal]

    def _recomputed_operations(self) -> int:
        """How many first operations keep no activations, to make room for the gradient that the real pass has left."""
        held = sum(p.numel() * p.element_size() for p in self._params if p.numel() >= HUGE)
        totals = list(itertools.accumulate(operation.result_bytes for operation in self._operations))
        return bisect.bisect_left(totals, min(_RECOMPUTED_COPIES * held, totals[-1] / 2)) if held and totals else 0


_UNSEEN = "part of its forward pass is compiled, scripted, a custom autograd function or outside any training module"


def _outcome(function: Callable[..., Any], args: Sequence[Any], result: Any) -> Any:
    return args[0] if getattr(function, "__name__", "") == "__setitem__" else result


def _start_in_training(reference: "weakref.ref[Tape]", module: nn.Module, _: object) -> None:
    if not torch.compiler.is_compiling() and module.training and torch.is_grad_enabled() and (tape := reference()):
        tape.start()


class _Mode(TorchFunctionMode):
    """Shows each call to the running tapes. They share it, as modes must end in the order opposite to their start."""

    def __init__(self) -> None:
        super().__init__()
        self._tapes: weakref.WeakSet[Tape] = weakref.WeakSet()
        self._is_entered = False
        self.is_paused = False

    def add(self, tape: Tape) -> None:
        self._tapes.add(tape)
        if not self._is_entered:
            self._is_entered = True
            self.__enter__()  # type: ignore[no-untyped-call]

    def discard(self, tape: Tape) -> None:
        self._tapes.discard(tape)
        if not self._tapes and _private.innermost_function_mode() is self:
            self._is_entered = False
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.is_paused or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        prepared = [(tape, tape.prepare(func, (args, kwargs))) for tape in self._tapes]
        result = func(*args, **kwargs)
        for tape, operation in prepared:
            if operation is not None:
                tape.commit(operation, _outcome(func, args, result))
        return result


_mode = _Mode()


@contextlib.contextmanager
def unnoted() -> Iterator[None]:
    """Keep estune's own operations off every tape."""
    was_paused, _mode.is_paused = _mode.is_paused, True
    try:
        yield
    finally:
        _mode.is_paused = was_paused
