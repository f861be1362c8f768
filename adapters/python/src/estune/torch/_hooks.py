"""Runs an optimizer's step hooks around the whole of estune's step, as if they were lines of the loop."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from estune.torch import _private
from estune.torch._joint import Joint


def step_with_hooks(optimizer: Optimizer, step: Callable[..., Any], closure: Any, loss: Any) -> Any:
    """A hook that clips must come before the measurement, and one that schedules must see the user's own rates."""
    holders = [optimizer, *optimizer.optimizers] if type(optimizer) is Joint else [optimizer]
    hooked = [(holder, registries) for holder in holders if any(registries := _private.step_hooks(holder))]
    if not hooked:
        return step(closure, loss)
    args: tuple[Any, ...] = (optimizer,)
    kwargs = {} if closure is None else {"closure": closure}
    for holder, (before, _) in hooked:
        for hook in list(before.values()):
            args, kwargs = hook(holder, args, kwargs) or (args, kwargs)
    aside = [(registry, dict(registry)) for _, registries in hooked for registry in registries]
    try:
        for registry, _ in aside:
            registry.clear()
        returned = step(args[1] if len(args) > 1 else kwargs.get("closure"), loss)
    finally:
        for registry, hooks in aside:
            registry.update(hooks)
    for holder, (_, after) in reversed(hooked):
        for hook in list(after.values()):
            hook(holder, args, kwargs)
    return returned
