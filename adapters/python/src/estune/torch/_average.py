"""Averages the weights as the chain says, in place and with one more copy of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from estune.torch import _private
from estune.torch._private import local
from estune.torch._update import overridden
from estune.torch._vectors import Vector

_PRECISE = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def can_average(params: Sequence[Tensor]) -> bool:
    """Half precision would round the shorter steps away, and a sparse table would be gone through on each."""
    return all(p.dtype in _PRECISE and (p.grad is None or not p.grad.is_sparse) for p in params)


def _without_momentum(group: Mapping[str, Any]) -> dict[str, Any]:
    return {"betas": (group["betas"][0] * 0, group["betas"][1])} if "betas" in group else {"momentum": 0.0}


class Average:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.lead: Vector = {}
        """How far each parameter is ahead of its average."""

    @contextmanager
    def around(self, ratios: Sequence[float], shares: Mapping[str, float] | None) -> Iterator[None]:
        """Average the optimizer's step that is made within. A parameter that it leaves out stays as it is."""
        groups = self._optimizer.param_groups
        if shares is None:
            self.lead.clear()
            yield
            return
        moving = (group for group, ratio in zip(groups, ratios, strict=True) if ratio)
        params = [p for group in moving for p in group["params"] if p.grad is not None]
        if not params:
            yield
            return
        with torch.no_grad():
            weights = [local(p) for p in params]
            leads = [self._lead_of(p, weight) for p, weight in zip(params, weights, strict=True)]
            _private.add_each(weights, leads, shares["push"])
            _private.add_each(leads, weights, -1)  # With the new weights added, only the update has come in.
        try:
            with overridden(groups, [_without_momentum(group) for group in groups]):
                yield
        finally:
            with torch.no_grad():
                _private.add_each(leads, weights, 1)
                _private.multiply_all(leads, 1 - shares["fade"])

    def _lead_of(self, p: Tensor, weight: Tensor) -> Tensor:
        lead = self.lead.get(p)
        if lead is None or (lead.device, lead.shape) != (weight.device, weight.shape):
            lead = self.lead[p] = torch.zeros_like(weight)
        return lead
