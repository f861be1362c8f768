"""What PyTorch hands to no hook, read from the call stack. Reading it changes nothing for anyone else."""

import threading
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from estune.torch import _private

_AUTOGRAD, _SCALER = vars(torch.autograd), vars(torch.amp.grad_scaler)
_SCALER_DEPTH = 12  # Trainers put a few proxies between the scaler and the optimizer.


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_called_by(*packages: str) -> bool:
    prefixes = tuple(name + "." for name in packages)
    return any(str(frame.f_globals.get("__name__")).startswith(prefixes) for frame in _frames(_private.own_frame()))


def calling_scaler() -> torch.amp.GradScaler | None:
    """The GradScaler whose step is under way. It has unscaled the gradients, and tells an optimizer nothing."""
    frame: FrameType | None = _private.own_frame()
    for _ in range(_SCALER_DEPTH):
        if frame is None or frame.f_globals is _SCALER:
            break
        frame = frame.f_back
    return frame.f_locals["self"] if frame is not None and frame.f_globals is _SCALER else None


class BackwardCall(NamedTuple):
    root: Tensor
    loss: Tensor | None
    """None if the pass does not start from one number."""
    is_retained: bool
    is_nested: bool
    """Whether the hook runs in a pass within that pass, as reentrant checkpointing starts."""


def _autograd_calls(frame: FrameType | None) -> list[FrameType]:
    """The calls of torch.autograd's functions that have reached the engine, innermost first."""
    calls, callee = [], None
    while frame is not None:
        if frame.f_globals is _AUTOGRAD and callee is not None and _private.runs_engine(callee):
            calls.append(frame)
        frame, callee = frame.f_back, frame
    return calls


def backward_call(is_on_cpu: bool, home: int) -> BackwardCall | None:
    """For a gradient hook, the call of torch.autograd.backward that it serves. None under torch.autograd.grad.

    An accelerator's hooks run in a thread of PyTorch's while the caller waits, most likely in the thread home.
    """
    calls, own = _autograd_calls(_private.own_frame()), threading.get_ident()
    if own != home and not (is_on_cpu and calls):
        stacks = _private.frames_of_threads()
        waiting = (_autograd_calls(stacks.get(thread)) for thread in (home, *stacks) if thread != own)
        calls += next(filter(None, waiting), [])
    if not calls or calls[-1].f_code.co_name != "backward":
        return None
    given = calls[-1].f_locals
    roots, seeds = given["tensors"], given["grad_tensors"]
    if not isinstance(roots[0], Tensor):
        return None
    loss = roots[0] if len(roots) == 1 and seeds is None else None
    return BackwardCall(roots[0], loss, bool(given["retain_graph"]), len(calls) > 1)
