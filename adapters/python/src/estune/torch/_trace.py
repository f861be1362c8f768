"""Notes how a loss came about, on the few steps that must take it again at other weights.

Hooks note the outermost calls of the model's modules, each as a whole, so it does not matter what is inside. Until
the step ends, their results are of the class Traced, which notes the few operations that lead on to the loss.
"""

import contextlib
import functools
import itertools
import logging
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from estune.torch import _private
from estune.torch._isolation import ModuleState, RandomState
from estune.torch._nested import mapped, tensors_in

# An input up to this size is copied, as the loop may write the next batch over it.
_MAX_COPIED = 1 << 22
_RANDOM = re.compile("dropout|rrelu|attention|lstm|gru|rnn|gumbel|fractional|normal|uniform|bernoulli|exponential")
_IN_PLACE = re.compile("[^_]_$|^__(setitem|iadd|isub|imul|itruediv|idiv|ipow)__$")
_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Constant:
    tensor: Tensor
    version: int
    requires_grad: bool


@dataclass(frozen=True, eq=False)
class Result:
    """One of the tensors that a call returned."""

    call: Call
    index: int


@dataclass(eq=False)
class Call:
    """Only the tensors that came of it keep it alive, so a forward pass that leads nowhere costs no memory."""

    function: Callable[..., Any]
    arguments: Any = None
    inputs: list[Call] = field(default_factory=list)
    edits: list[Call] = field(default_factory=list)
    """Later calls that wrote into its results."""
    versions: list[tuple[Tensor, int]] = field(default_factory=list)
    """The weights that it read."""
    is_partial: bool = False
    """Whether an argument came from the weights by a way that was not seen, as a penalty does."""
    fault: str | None = None
    autocast: tuple[str, torch.dtype, bool] = ("cpu", torch.bfloat16, False)
    module: ModuleState | None = None
    randomness: RandomState | None = None
    randomness_after: RandomState | None = None
    serial: int = field(default_factory=_serials.__next__)


@dataclass(frozen=True)
class _Mark:
    tensor: weakref.ref[Tensor]
    result: Result
    tracer: Tracer


class _Thread(threading.local):
    depth = 0
    """How many module calls, or stretches of estune's own work, the thread is inside."""
    open: tuple[Call, Tracer, list[Tensor]] | None = None


_thread = _Thread()
# By the tensor's id. Tracers share the marks, as one optimizer's loss may pass through another's modules.
_marks: dict[int, _Mark] = {}


class Traced(Tensor):
    __slots__ = ()

    @classmethod
    @_private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            _private.let_compiled_code_take_subclasses()
            with _private.without_subclasses():
                return func(*args, **(kwargs or {}))
        return _run(func, args, kwargs or {})


def _unwrap(value: Any) -> list[Tensor]:
    """Make traced tensors plain, so that a call goes exactly as it would have."""
    traced: list[Tensor] = [tensor for tensor in tensors_in(value) if type(tensor) is Traced]
    for tensor in traced:
        tensor.__class__ = Tensor
    return traced


def _rewrap(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if id(tensor) in _marks:
            tensor.__class__ = Traced


def _is_noting() -> bool:
    return _private.backward_task() == -1 and not _private.is_transforming()


@_private.outside_compiler
def _run(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not (traced := _unwrap((args, kwargs))):
        with _private.without_subclasses():
            return function(*args, **kwargs)
    try:
        name, mark = getattr(function, "__name__", ""), _marks.get(id(traced[0]))
        # DDP hands its results on through a custom function, whose forward clones them.
        if mark is None or _thread.depth or not (torch.is_grad_enabled() or name == "clone") or not _is_noting():
            return function(*args, **kwargs)
        if name == "backward":
            mark.tracer.announce(traced[0])
            return function(*args, **kwargs)
        is_in_place = bool(_IN_PLACE.search(name) or kwargs.get("inplace"))
        call = mark.tracer.describe(function, args, kwargs, is_random=bool(_RANDOM.search(name)))
        result = function(*args, **kwargs)
        if is_in_place and args and isinstance(args[0], Tensor):
            for written in args[0], _private.base(args[0]):
                if earlier := _marks.get(id(written)):
                    earlier.result.call.edits.append(call)
        mark.tracer.mark(outcome(function, args, result), call, is_any=name == "clone")
        return result
    finally:
        _rewrap(traced)


def outcome(function: Callable[..., Any], args: Sequence[Any], result: Any) -> Any:
    return args[0] if getattr(function, "__name__", "") == "__setitem__" else result


def calls_behind(loss: Tensor) -> tuple[list[Call], Result] | None:
    """The calls that made loss, in order, or None if it was not seen to come from a module."""
    if (mark := _marks.get(id(loss))) is None:
        return None
    found, pending = set(), [mark.result.call]
    while pending:
        if (call := pending.pop()) not in found:
            found.add(call)
            pending += call.inputs + call.edits
    return sorted(found, key=lambda call: call.serial), mark.result


@contextlib.contextmanager
def unnoted() -> Iterator[None]:
    depth, _thread.depth = _thread.depth, _thread.depth + 1
    try:
        yield
    finally:
        _thread.depth = depth


def _is_wrapper(module: nn.Module) -> bool:
    """Whether a call of module is more than a forward pass. Lightning sends training_step through forward."""
    is_redirected = "forward" in vars(module) and hasattr(module, "training_step")
    is_fabric = type(module).__module__.startswith(("lightning.fabric.", "lightning_fabric."))
    return is_redirected or is_fabric or isinstance(module, nn.parallel.DistributedDataParallel)


def entry_points(roots: Iterable[nn.Module], params: Iterable[Tensor]) -> list[nn.Module]:
    """The modules with any of params that a loop may call. A hook within a transformer would cost its fast path."""
    trained, found = set(params), dict[nn.Module, None]()

    def visit(module: nn.Module) -> None:
        if module in found or trained.isdisjoint(module.parameters()):
            return
        found[module] = None
        if not isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            for child in module.children():
                visit(child)

    for root in roots:
        visit(root)
    return list(found)


class _Hook:
    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    @_private.never_compiled
    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            self._method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is copied or pickled meanwhile gets a hook that does nothing, and needs no estune."""
        return functools.partial, (logging.getLogger().log, logging.NOTSET)


class Tracer:
    """Notes the calls of modules from now until stop."""

    def __init__(
        self, modules: Sequence[nn.Module], devices: Sequence[torch.device], announce: Callable[[Tensor], None]
    ) -> None:
        """announce is told of each backward pass before it starts. With no devices, that is all that is done."""
        self._modules, self._devices, self.announce = set(modules), devices, announce
        self._marked: set[int] = set()
        self.called: set[nn.Module] = set()
        before, after = _Hook(self._before_call), _Hook(self._after_call)
        self._hooks = [m.register_forward_pre_hook(before, prepend=True, with_kwargs=True) for m in modules]
        self._hooks += [m.register_forward_hook(after, always_call=True) for m in modules]
        _thread.depth, _thread.open = 0, None  # Ctrl-C leaves a call without its end.

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        while self._marked:
            key = self._marked.pop()
            if (mark := _marks.get(key)) and mark.tracer is self:
                del _marks[key]
                _unwrap(mark.tensor())

    @_private.outside_compiler
    def _before_call(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if module not in self._modules or (not _thread.depth and _is_wrapper(module)):
            return
        _thread.depth += 1
        if _thread.depth == 1 and torch.is_grad_enabled() and _is_noting():
            self.called.add(module)
            traced = _unwrap((args, kwargs))
            mark = _marks.get(id(traced[0])) if traced else None
            _thread.open = self.describe(module, args, kwargs, is_random=True), mark.tracer if mark else self, traced

    @_private.outside_compiler
    def _after_call(self, module: nn.Module, _: object, result: Any) -> None:
        if module not in self._modules or not _thread.depth:
            return
        _thread.depth -= 1
        if not _thread.depth and _thread.open:
            (call, tracer, traced), _thread.open = _thread.open, None
            _unwrap(result)
            tracer.mark(result, call)
            _rewrap(traced)

    def describe(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], *, is_random: bool) -> Call:
        """Describe a call that is about to be made."""
        if not self._devices:
            return Call(function, fault="it was not noted")
        kind, generators = self._devices[0].type, []
        call = Call(function, autocast=(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)))

        def stand_in(value: Any) -> Any:
            if type(value) is torch.Generator:
                generators.append(value)
            return self._source(value, call) if isinstance(value, Tensor) else value

        try:
            call.arguments = mapped((args, kwargs), stand_in)
            if isinstance(function, nn.Module):
                call.module = ModuleState(function)
                call.versions += [(p, _private.version(p)) for p in function.parameters()]
                generators += call.module.generators
        except Exception as error:  # What cannot be copied costs a probe, and not the user's step.
            call.fault = f"an argument or attribute cannot be copied ({error!r})"
        if is_random or generators:
            call.randomness = RandomState(self._devices, generators)
        call.serial = next(_serials)
        return call

    def _source(self, tensor: Tensor, call: Call) -> Result | Constant | Tensor:
        if tensor.requires_grad:
            if mark := _marks.get(id(tensor)):
                call.inputs.append(mark.result.call)
                return mark.result
            if tensor.is_leaf:
                call.versions.append((tensor, _private.version(tensor)))
                return tensor
            if (base := _private.base(tensor)) is not None and base.is_leaf and base.dtype == tensor.dtype:
                view = base, tensor.shape, tensor.stride(), tensor.storage_offset()  # Such as weight.T.
                call.inputs.append(self.describe(torch.as_strided, view, {}, is_random=False))
                return Result(call.inputs[-1], 0)
            call.is_partial = True
        is_copy = tensor.numel() <= _MAX_COPIED or tensor.is_inference()
        kept = tensor.detach().clone() if is_copy else tensor.detach()
        return Constant(kept, _private.version(kept), tensor.requires_grad)

    def mark(self, result: Any, call: Call, *, is_any: bool = False) -> None:
        call.randomness_after = call.randomness and call.randomness.again()
        for index, tensor in enumerate(tensors_in(result)):
            if type(tensor) is Tensor and (is_any or tensor.grad_fn is not None):
                key = id(tensor)
                reference = weakref.ref(tensor, functools.partial(_marks.pop, key))
                _marks[key], tensor.__class__ = _Mark(reference, Result(call, index), self), Traced
                self._marked.add(key)
