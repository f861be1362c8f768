"""Makes an update by the chain's plan, with no number read back from the device."""

import math
from collections import defaultdict
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from estune.torch import _private
from estune.torch._chain import Plan
from estune.torch._joint import members_of
from estune.torch._update import Update
from estune.torch._vectors import Vector, is_plain

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def can_carry_out(plan: Plan, optimizer: Optimizer, grads: Vector) -> bool:
    """An optimizer from elsewhere may divide by a gradient of zeros, and only SGD shrinks a step on the device."""
    if not all(type(member).__module__.startswith("torch.optim.") for member in members_of(optimizer)):
        return False
    if not all(map(is_plain, grads.values())):
        return False
    if type(optimizer) is not SGD:
        return not plan.shrink_above
    return not (plan.shrink_above or _is_fused(optimizer)) or _can_fuse(optimizer, plan.average is None)


@torch.no_grad()
def carry_out(plan: Plan, optimizer: Optimizer, update: Update, grads: Vector, loss: Tensor, norm_sq: Tensor) -> None:
    is_good = (loss > -math.inf) & (loss <= plan.max_loss) & (norm_sq <= plan.max_grad_norm_sq)
    rate = plan.ceiling(update.own_step_size)
    if not plan.shrink_above and (update.is_measured or not _is_fused(optimizer)):
        _zero_unless(is_good, grads)
        update.apply(rate, plan.average)
        return
    fused = cast(Any, optimizer)
    fused.found_inf = (~is_good).float()  # As a GradScaler tells a fused kernel to do nothing.
    try:
        if plan.shrink_above:
            shrunk = (plan.step_size * (plan.shrink_above / norm_sq)).clamp(max=rate).float()
            settings = [{"lr": shrunk * ratio, "fused": True, "foreach": False} for ratio in update.ratios]
            update.step_with(settings, plan.average)
        else:
            update.apply(rate, plan.average)
    finally:
        del fused.found_inf


def _is_fused(optimizer: Optimizer) -> bool:
    return all(group.get("fused") for group in optimizer.param_groups)


def _can_fuse(optimizer: SGD, has_momentum: bool) -> bool:
    """The kernel needs its tensors laid out alike, and would leave a new momentum unset on a step that it skips."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            if (grad := p.grad) is not None:
                buffer = optimizer.state.get(p, {}).get("momentum_buffer") if has_momentum and group["momentum"] else p
                if buffer is None or not p.stride() == grad.stride() == buffer.stride():
                    return False
    return True


def _zero_unless(is_good: Tensor, grads: Vector) -> None:
    """It multiplies the bits, as 0 times NaN is NaN and masked_fill_ would take a kernel for each tensor."""
    bits = defaultdict[torch.dtype, list[Tensor]](list)
    for grad in grads.values():
        kind = _INTEGERS[grad.element_size()]
        bits[kind].append(grad.data.view(kind))
    for kind, some in bits.items():
        _private.multiply_all(some, is_good.to(kind))
