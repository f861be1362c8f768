"""Sees the backward passes that reach some parameters, through hooks on those."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from estune.torch import _private
from estune.torch._callers import BackwardCall, backward_call
from estune.torch._nested import tensors_in

Listener = Callable[[Tensor, Tensor], None]
_unwatched: set[int] = set()


class Watcher(Protocol):
    def before_backward(self) -> Listener | None:
        """No gradient has changed yet. The result is shown each parameter's gradient of this pass and rank alone."""

    def after_backward(self, loss: Tensor | None, retained: bool) -> None:
        """The ranks have exchanged their gradients. retained says that the graph was kept for another pass."""


def unwatched_backward(loss: Tensor) -> None:
    _unwatched.add(id(loss))
    try:
        loss.backward()
    finally:
        _unwatched.discard(id(loss))


def nodes_of(root: Tensor) -> Iterator[Any]:
    seen, pending = set(), [root.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
            yield node


class Watch:
    """Tells watcher of the passes, until it is collected or close is called."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = weakref.ref(watcher)
        self._hooks: dict[Tensor | nn.Module, Any] = {}
        self._node_hooks: list[Any] = []
        self._is_on_cpu, self.home = True, threading.get_ident()
        self._task = self._quiet_task = -1
        self._root: weakref.ref[Tensor] | None = None
        self._listener: Listener | None = None
        self._is_ours = self._will_end = False
        self.close = weakref.finalize(watcher, _remove, self._hooks.values())

    def follow(self, params: Iterable[Tensor], sharded: Iterable[nn.Module] = ()) -> bool:
        """Returns whether any is new. FSDP keeps gradients from its parameters, so its modules' results stand in."""
        known = len(self._hooks)
        for p in params:
            if p not in self._hooks and self.close.alive and (p.is_floating_point() or p.is_complex()):
                is_trained, hook = p.requires_grad, unserializable_hook(self._hook_for(p))
                self._hooks[p] = p.requires_grad_().register_hook(hook)  # A frozen one may be unfrozen.
                p.requires_grad_(is_trained)
        for module in sharded:
            if module not in self._hooks and self.close.alive:
                self._hooks[module] = module.register_forward_hook(self._on_result)
        return len(self._hooks) > known

    @_private.outside_compiler
    def _on_result(self, _module: nn.Module, _args: object, result: object) -> None:
        for tensor in tensors_in(result):
            if tensor.requires_grad:
                tensor.register_hook(self._hook_for(None))

    def _hook_for(self, p: Tensor | None) -> Callable[[Any], None]:
        task = _private.backward_task

        @_private.never_compiled
        def hook(grad: Any) -> None:
            if task() != self._quiet_task:
                self._on_gradient(p, grad)

        return hook

    @_private.outside_compiler
    def _on_gradient(self, p: Tensor | None, grad: Any) -> None:
        if _private.backward_task() != self._task:
            self._on_task(grad)
        if not (self._listener and self._is_ours):
            self._quiet_task = self._task
        elif p is not None and grad is not None:
            self._listener(p, grad)

    def _on_task(self, grad: object) -> None:
        self._task, watcher = _private.backward_task(), self._watcher()
        if isinstance(grad, Tensor):
            self._is_on_cpu = grad.is_cpu
        call = backward_call(self._is_on_cpu, self.home)
        self._is_ours = call is not None and id(call.root) not in _unwatched
        if call is None or watcher is None or not self._is_ours:
            return
        if self._root is None or self._root() is not call.root:
            self._forget_pass()  # It may have raised.
            self._root, self._listener = weakref.ref(call.root), watcher.before_backward()
        if not (call.is_nested or self._will_end):
            # DDP and FSDP finish in callbacks too. One that a callback queues comes after all of those.
            self._will_end, end = True, functools.partial(self._on_end, call)
            _private.queue_callback(functools.partial(_private.queue_callback, end))
        elif not (self._will_end or self._node_hooks):  # Only the outer pass can be asked to tell its end.
            hook = self._hook_for(None)
            self._node_hooks = [node.register_prehook(hook) for node in nodes_of(call.root)]

    @_private.outside_compiler
    def _on_end(self, call: BackwardCall) -> None:
        self._forget_pass()
        if watcher := self._watcher():
            watcher.after_backward(call.loss, call.is_retained)

    def _forget_pass(self) -> None:
        _remove(self._node_hooks)
        self._root, self._listener, self._will_end, self._node_hooks = None, None, False, []


def _remove(hooks: Iterable[Any]) -> None:
    for hook in hooks:
        hook.remove()
