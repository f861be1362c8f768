"""Accelerate's wrapper of an optimizer, which has no hooks. tests/test_accelerate.py holds all this.

Accelerate is never imported here. It shows itself by an attribute that it looks for just before it wraps.
"""

import sys
from typing import Any

from torch.optim import Optimizer


def is_prepared(optimizer: object) -> bool:
    module = sys.modules.get("accelerate.optimizer")
    return module is not None and isinstance(optimizer, module.AcceleratedOptimizer)


def put_inside(prepared: Any, optimizer: Optimizer) -> None:
    """Accelerate's wrapper decides when to step and drives the loss scaler, so it stays outside."""
    prepared.__setstate__({"optimizer": optimizer})  # It also renews the step methods that are kept for the scaler.


def notice_optimizer(kind: type, missing: str) -> None:
    if missing == "_is_accelerate_prepared" and "accelerate.optimizer" in sys.modules:
        show_members(kind)


def show_members(kind: type) -> None:
    """Make the public members of an optimizer of this kind reachable through the wrapper."""

    def member(prepared: Any, name: str) -> Any:
        if isinstance(inner := vars(prepared).get("optimizer"), kind) and not name.startswith("_"):
            return getattr(inner, name)
        raise AttributeError(f"{type(prepared).__name__!r} object has no attribute {name!r}")

    if not hasattr(wrapper := sys.modules["accelerate.optimizer"].AcceleratedOptimizer, "__getattr__"):
        wrapper.__getattr__ = member
