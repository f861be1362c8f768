"""Sees the loss in a loop that never hands it over.

PyTorch has no hook for the start of a backward pass, so torch.autograd.backward, which Tensor.backward calls, is
wrapped for as long as anyone watches. The pass itself runs unchanged.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from estune.torch import _private


class Watcher(Protocol):
    def before_backward(self, loss: Tensor | None) -> None:
        """loss is None if the pass does not start from one number."""

    def after_backward(self, loss: Tensor | None, retained: bool) -> None:
        """retained says that the graph was kept for another pass."""

    def end_backward(self) -> None:
        """Called last, even if the pass raised."""


class _Thread(threading.local):
    is_inside = False


_thread = _Thread()
_watchers: list["weakref.ref[Watcher]"] = []
_installed: list[Callable[..., None]] = []


def watch(watcher: Watcher) -> Callable[[], object]:
    """Tell watcher of every backward pass, until it is collected or the returned function is called."""
    if not _installed:
        _installed.append(_watched(torch.autograd.backward))
        torch.autograd.backward = _installed[0]
    reference = weakref.ref(watcher)
    _watchers.append(reference)
    return weakref.finalize(watcher, _unwatch, reference)


def _unwatch(reference: "weakref.ref[Watcher]") -> None:
    _watchers[:] = [other for other in _watchers if other is not reference]
    if not _watchers and [torch.autograd.backward] == _installed:  # Else another library has wrapped the wrapper.
        torch.autograd.backward = _installed.pop().__wrapped__  # type: ignore[attr-defined]


def _watched(backward: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(backward)
    def watched(
        tensors: Any, grad_tensors: Any = None, retain_graph: bool | None = None, *rest: Any, **named: Any
    ) -> None:
        # Checkpointing starts passes within a pass, and __torch_function__ sends a call here a second time.
        if _thread.is_inside or _private.is_in_backward():
            return backward(tensors, grad_tensors, retain_graph, *rest, **named)
        watchers = [watcher for reference in _watchers if (watcher := reference()) is not None]
        loss = _loss_of(tensors, grad_tensors)
        _thread.is_inside = True
        try:
            for watcher in watchers:
                watcher.before_backward(loss)
            backward(tensors, grad_tensors, retain_graph, *rest, **named)
            for watcher in watchers:
                watcher.after_backward(loss, bool(retain_graph))
        finally:
            _thread.is_inside = False
            for watcher in watchers:
                watcher.end_backward()

    return watched


def _loss_of(roots: Any, seeds: Any) -> Tensor | None:
    if isinstance(roots, list | tuple) and len(roots) == 1:
        roots = roots[0]
    return roots if seeds is None and isinstance(roots, Tensor) else None


def scale_of(loss: Tensor) -> Any:
    """The factor that GradScaler.scale would have put on loss, which is about to be passed backward, or None."""
    node: Any = loss.grad_fn
    while node is not None and node.name() in ("MulBackward0", "DivBackward0"):
        factor = _private.saved(node, "other")
        # Python numbers are saved in double precision.
        if node.name() == "MulBackward0" and factor is not None and factor.dtype == torch.float32:
            return None if factor.requires_grad or factor.dim() else factor
        node = node.next_functions[0][0]
    return None
