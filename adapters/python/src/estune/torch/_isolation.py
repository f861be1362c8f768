"""Lets a model run once more without leaving a trace."""

import collections
import contextlib
import copy
import gc
import itertools
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from estune.torch import _private
from estune.torch._private import local
from estune.torch._vectors import in_pieces

# A larger buffer is a mask or a table, and is not worth a copy for each call.
_MAX_COPIED = 1 << 16
# The hooks of these packages are part of a model's workings. Others are taken to be the user's.
_MACHINERY = ("torch", "transformers", "accelerate", "peft")


class RandomState:
    """The state of the global generators of PyTorch, Python and NumPy, and of some others."""

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[torch.Generator] = ()) -> None:
        self._numpy = sys.modules.get("numpy.random")
        self._cpu, self._python = torch.get_rng_state(), random.getstate()
        self._devices = {d: torch.get_device_module(d).get_rng_state(d) for d in set(devices) if d.type != "cpu"}
        self._generators = {generator: generator.get_state() for generator in generators}
        self._numbers = self._numpy and self._numpy.get_state()

    def again(self) -> RandomState:
        """The present state of the same generators."""
        return RandomState(self._devices, self._generators)

    def matches(self, other: RandomState) -> bool:
        """Whether PyTorch's default generators are at the same place."""
        return self._cpu.equal(other._cpu) and all(s.equal(other._devices[d]) for d, s in self._devices.items())

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        random.setstate(self._python)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        for generator, state in self._generators.items():
            generator.set_state(state)
        if self._numpy:
            self._numpy.set_state(self._numbers)


def _is_machinery(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0] in _MACHINERY


def _own_copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        is_small = (
            type(value) is Tensor and value.numel() <= _MAX_COPIED and not (value.requires_grad and value.is_leaf)
        )
        return value.detach().clone() if is_small else value
    return copy.copy(value) if isinstance(value, list | dict | set | collections.deque) else value


class ModuleState:
    """The attributes and buffers of a module and its children, as a call found them."""

    def __init__(self, root: nn.Module) -> None:
        self._states = [
            (module, _own_copies(_private.attributes(module)), _own_copies(_private.registries(module)[1]))
            for module in root.modules()
        ]
        values = (value for _, attributes, _ in self._states for value in attributes.values())
        self.generators = [value for value in values if type(value) is torch.Generator]

    def put_in(
        self, stack: contextlib.ExitStack, stand_in: Callable[[Tensor], Tensor] | None, with_hooks: bool
    ) -> None:
        """Until stack closes, the modules work on copies. Gradients go to the parameters' stand-ins, past all hooks."""
        for module, attributes, buffers in self._states:
            params = _private.registries(module)[0]
            if stand_in:
                params = {name: None if p is None else stand_in(p) for name, p in params.items()}
            inside = _private.remade(module, params, _own_copies(buffers), bool if with_hooks else _is_machinery)
            inside.update(_own_copies(attributes))
            if isinstance(module, nn.parallel.DistributedDataParallel):
                inside.update(require_backward_grad_sync=False, require_forward_param_sync=False)
            stack.callback(object.__setattr__, module, "__dict__", vars(module))
            object.__setattr__(module, "__dict__", inside)


def _own_copies(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _own_copy(value) for name, value in values.items()}


def owners(params: Sequence[Tensor]) -> list[nn.Module]:
    """The outermost modules that hold any of params, in the order of those."""
    places = {p: place for place, p in enumerate(params)}
    modules = filter(_private.is_initialised, _all_modules())
    first = {m: min(held) for m in modules if (held := [places[p] for p in _held(m) if p in places])}
    inner = {child for module in first for child in module.children()}
    return sorted(first.keys() - inner, key=first.__getitem__)


def _all_modules() -> list[nn.Module]:
    kinds, pending = set(), [nn.Module]
    while pending:
        if (kind := pending.pop()) not in kinds:
            kinds.add(kind)
            pending += kind.__subclasses__()
    # The three stages run in one call into C, so that no other thread runs while its half-built objects are listed.
    heap: list[Any] = []
    fill = map(heap.extend, itertools.starmap(gc.get_objects, [()]))
    pick = itertools.compress(heap, map(kinds.__contains__, map(type, heap)))
    clear = itertools.starmap(heap.clear, [()])
    return list(itertools.chain(filter(None, fill), pick, filter(None, clear)))


def _held(module: nn.Module) -> list[nn.Parameter]:
    try:
        return list(module.parameters())
    except RuntimeError, AttributeError:  # Another thread is building it.
        return []


@contextlib.contextmanager
def undisturbed(params: Sequence[Tensor], known: Sequence[nn.Module], *, are_all_known: bool = True) -> Iterator[None]:
    """Start without gradients, and put back those, the random state, and the buffers of the modules that run."""
    seen: set[nn.Module] = set()
    buffers: list[tuple[dict[str, Any], str, Tensor, Tensor]] = []
    grads: dict[Tensor, Tensor | None] = {}
    thread, randomness = threading.get_ident(), RandomState(p.device for p in params)

    def set_aside(some: Iterable[Tensor | None]) -> None:
        for p in some:
            if p is not None and p not in grads:
                grads[p], p.grad = p.grad, None

    def remember(root: nn.Module | None, _: object = None) -> None:
        if torch.compiler.is_compiling() or root is None or root in seen or threading.get_ident() != thread:
            return
        seen.add(root)
        own_params, own_buffers, children = _private.registries(root)
        dense = ((name, b) for name, b in own_buffers.items() if type(b) is Tensor and b.layout == torch.strided)
        buffers.extend((own_buffers, name, b, b.detach().clone()) for name, b in dense if not b.is_meta)
        set_aside(own_params.values())
        for child in children.values():
            remember(child)

    with contextlib.ExitStack() as stack:
        if not are_all_known:
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(remember))
        try:
            set_aside(params)
            for module in known:
                remember(module)
            with torch.enable_grad():
                yield
        finally:
            randomness.restore()
            for registry, name, buffer, value in buffers:
                if buffer.shape != value.shape:
                    buffer.data = value
                elif not buffer.equal(value):  # One that was expanded, or made for inference, cannot be written.
                    buffer.data.copy_(value)
                registry[name] = buffer
            while grads:  # remember refers to itself, and so would hold them until the next garbage collection.
                p, grad = grads.popitem()
                p.grad = grad


def sharded_in(modules: Iterable[nn.Module]) -> list[Any]:
    """The modules under FSDP."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [m for module in modules for m in module.modules() if isinstance(m, kind)]


@contextlib.contextmanager
def other_weights(values: Mapping[Tensor, Tensor], sharded: Iterable[Any]) -> Iterator[None]:
    """Swap values into the parameters' own memory, which DDP, cuDNN and compiled graphs hold on to."""

    def swap() -> None:
        for module in sharded:  # FSDP may still hold the whole of the weights.
            module.reshard()
        for p, value in values.items():
            data = local(p).data
            if value.is_sparse:  # It has some rows of a table.
                rows = value.indices()[0]
                held = data.index_select(0, rows)
                data.index_copy_(0, rows, value.values())
                value.values().copy_(held)
                continue
            for other, own in in_pieces(value, data):
                held = other.clone()
                other.copy_(own)
                own.copy_(held)
        torch.clear_autocast_cache()

    swap()
    try:
        yield
    finally:
        swap()
