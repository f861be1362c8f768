"""Lets a model run once more without leaving a trace."""

import contextlib
import gc
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from estune.torch import _private
from estune.torch._vectors import gradients


class RandomState:
    """The state of PyTorch's default generators on the CPU and on some devices."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._cpu = torch.get_rng_state()
        self._others = {d: torch.get_device_module(d).get_rng_state(d) for d in set(devices) if d.type != "cpu"}

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._others.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def same_randomness(params: Iterable[Tensor]) -> Iterator[None]:
    """Put the global generators of PyTorch, Python and NumPy back afterwards."""
    numpy = sys.modules.get("numpy.random")
    states = RandomState(p.device for p in params), random.getstate(), numpy.get_state() if numpy else None
    try:
        yield
    finally:
        states[0].restore()
        random.setstate(states[1])
        if numpy:
            numpy.set_state(states[2])


def compiled_owners(params: Sequence[Tensor]) -> list[nn.Module]:
    """If the program uses torch.compile, the modules that hold params. Compiled code runs no hook to reveal them."""
    return owners(params) if _private.may_have_compiled() else []


def owners(params: Sequence[Tensor]) -> list[nn.Module]:
    """The outermost modules that hold any of params, in the order of those."""
    places = {p: place for place, p in enumerate(params)}
    modules = (m for m in gc.get_objects() if issubclass(type(m), nn.Module) and _private.is_initialised(m))
    first = {m: min(held) for m in modules if (held := [places[p] for p in m.parameters() if p in places])}
    inner = {child for module in first for child in module.children()}
    return sorted(first.keys() - inner, key=first.__getitem__)


@contextlib.contextmanager
def same_modules(known: Sequence[nn.Module], own: Iterable[Tensor], are_all_known: bool) -> Iterator[None]:
    """Put back the buffers of the known modules and of any that run, and their gradients other than own's."""
    seen: set[nn.Module] = set()
    buffers: list[tuple[dict[str, Any], str, Tensor, Tensor]] = []
    grads: Any = dict.fromkeys(own, ...)

    def remember(root: nn.Module, _: object = None) -> None:
        if torch.compiler.is_compiling() or root in seen:
            return
        seen.add(root)
        own_params, own_buffers, children = _private.registries(root)
        buffers.extend((own_buffers, name, b, b.detach().clone()) for name, b in own_buffers.items() if b is not None)
        for p in own_params.values():
            if p is not None and p not in grads:
                grads[p], p.grad = p.grad, None
        for child in children.values():
            if child is not None:
                remember(child)

    with contextlib.ExitStack() as stack:
        for module in known:
            remember(module)
        if not are_all_known:
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(remember))
        try:
            yield
        finally:
            for registry, name, buffer, value in buffers:
                buffer.data.resize_as_(value).copy_(value)
                registry[name] = buffer
            for p, grad in grads.items():
                if grad is not ...:
                    p.grad = grad


@contextlib.contextmanager
def other_weights(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Swap values into the parameters' own memory, which DDP, cuDNN and compiled graphs hold on to."""

    def swap(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        for p, value in pairs:
            held = value.clone()
            value.copy_(p.data)
            p.data.copy_(held)
        torch.clear_autocast_cache()

    swap(values.items())
    try:
        yield
    finally:
        swap(values.items())


@contextlib.contextmanager
def at_other_weights(
    values: Mapping[Tensor, Tensor], params: Sequence[Tensor], modules: contextlib.AbstractContextManager[None]
) -> Iterator[None]:
    """Let a closure run at other weights, and leave all as if it had not been called."""
    had_grad = set(gradients(params))
    for p in params:
        p.grad = None
    try:
        with same_randomness(params), modules, other_weights(values), torch.enable_grad():
            yield
    finally:
        for p in params:
            if p not in had_grad:
                p.grad = None
            elif p.grad is None:
                p.grad = torch.zeros_like(p)
            else:
                p.grad.detach().zero_()
