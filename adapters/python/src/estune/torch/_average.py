"""Averages the weights as the chain says, in place and with one more copy of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from estune.torch import _private
from estune.torch._private import local
from estune.torch._vectors import Vector

_PRECISE = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def can_average(params: Sequence[Tensor]) -> bool:
    """Half precision would round the shorter steps away, and a sparse table would be gone through on each."""
    return all(p.dtype in _PRECISE and (p.grad is None or not p.grad.is_sparse) for p in params)


def without_momentum(group: Mapping[str, Any]) -> dict[str, Any]:
    return {"betas": (group["betas"][0] * 0, group["betas"][1])} if "betas" in group else {"momentum": 0.0}


class Average:
    def __init__(self) -> None:
        self.lead: Vector = {}
        """How far each parameter is ahead of its average."""
        self._weights: list[Tensor] = []
        self._leads: list[Tensor] = []

    def begin(self, params: Sequence[Tensor], push: float) -> None:
        """Go before the optimizer's step of params. Any other parameter stays as it is."""
        weights, leads = self._weights, self._leads = list(map(local, params)), []
        for p, weight in zip(params, weights, strict=True):
            lead = self.lead.get(p)
            if lead is None or lead.shape != weight.shape or lead.device != weight.device:
                lead = self.lead[p] = torch.zeros_like(weight)
            leads.append(lead)
        if weights:
            with torch.no_grad():
                _private.add_each(weights, leads, push)
                _private.add_each(leads, weights, -1)  # With the new weights added, only the update has come in.

    def end(self, fade: float) -> None:
        (weights, leads), self._weights, self._leads = (self._weights, self._leads), [], []
        if weights:
            with torch.no_grad():
                _private.add_each(leads, weights, 1)
                _private.add_each(leads, leads, -fade)  # Multiplying by a number would make a tensor of it for each.
