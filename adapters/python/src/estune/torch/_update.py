"""What the wrapped optimizer does with a gradient, in the chain's terms."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import ASGD, LBFGS, SGD, Adam, AdamW, Optimizer, Rprop

from estune.torch._average import Average, without_momentum
from estune.torch._joint import members_of
from estune.torch._layout import Block
from estune.torch._vectors import EXACT

_STEADY_STEPS = 2
_UNFIT = {
    LBFGS: "searches for its own step with many gradients",
    Rprop: "uses its learning rate only to start its own step sizes",
}


def _check(optimizer: Optimizer) -> None:
    refusal = f"estune wraps optimizers whose update is proportional to their lr, not {type(optimizer).__name__}"
    for kind, cause in _UNFIT.items():
        if isinstance(optimizer, kind):
            raise TypeError(f"{refusal}, which {cause}")
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise TypeError(f"{refusal}, which has a parameter group with no lr")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("estune cannot wrap a differentiable optimizer")


def largest_rate_and_ratios(groups: Sequence[dict[str, Any]]) -> tuple[float, list[float]]:
    if len(groups) == 1:
        return float(groups[0]["lr"]), [1.0]
    rates = [float(group["lr"]) if group["params"] else 0.0 for group in groups]
    if (largest := max(rates)) == 0:  # A schedule that starts or ends at 0 still knows its ratios.
        rates = [float(group.get("initial_lr", 0)) for group in groups]
    top = max(rates)
    return largest, [rate / top if top else 1.0 for rate in rates]


class Update:
    """The update x ← x − η·r·P⁻¹m, where r is a group's share of the largest learning rate.

    P and m are known for PyTorch's own SGD, Adam and AdamW. The chain measures all others, subclasses included.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        for member in members_of(optimizer):
            _check(member)
        self._optimizer = optimizer
        self._lagging = [member for member in members_of(optimizer) if isinstance(member, ASGD)]
        self.is_adam = type(optimizer) in (Adam, AdamW)
        self.is_measured = not self.is_adam and type(optimizer) is not SGD
        self.average = Average()
        self.own_step_size = 0.0
        self.ratios: list[float] = []
        self.sign = 1.0
        self.has_dropped = False
        """Whether the user's rate has just been cut after standing still, which no smooth schedule does."""
        self._steady_steps = 0

    def follow(self) -> None:
        """Read the settings, which a scheduler may have changed."""
        before = self.own_step_size
        self._read_groups()
        self.has_dropped = self._steady_steps >= _STEADY_STEPS and 0 < self.own_step_size < 0.95 * before
        self._steady_steps = self._steady_steps + 1 if self.own_step_size == before else 0

    def _read_groups(self) -> None:
        groups = self._optimizer.param_groups
        self.sign = -1.0 if groups[0].get("maximize") else 1.0
        self.own_step_size, self.ratios = largest_rate_and_ratios(groups)
        if len(groups) > 1 and len({bool(group.get("maximize")) for group in groups}) > 1:
            raise ValueError("estune needs all parameter groups to minimize, or all to maximize")

    def metric_ratio(self, group: int) -> float:
        """A group's factor in the metric. That of a measured optimizer is Euclidean."""
        return 1.0 if self.is_measured else self.ratios[group]

    def describe(self) -> dict[str, Any]:
        """The optimizer field of a line. Where groups differ in momentum, that with the largest rate counts."""
        if self.is_measured:
            return {"measured": True}
        group = self._optimizer.param_groups[self.ratios.index(1.0)]
        if self.is_adam:
            beta = float(group["betas"][0])
            return {"momentum": beta, "dampening": beta, "preconditioned": True}
        description: dict[str, Any] = {}
        if group["momentum"]:
            description = {name: float(group[name]) for name in ("momentum", "dampening") if group[name]}
        if group["nesterov"]:
            description["nesterov"] = True
        if min(self.ratios) < 1:
            description["preconditioned"] = True
        return description

    def diagonal(self, block: Block, grad: Tensor) -> tuple[Tensor, float]:
        """Adam's P = √v̂ + ε at the block's sample, as it will be once grad has entered it. The optimizer is left alone.

        P is the tensor times the number, which takes up the factors that would each cost a pass.
        """
        group, states = self._optimizer.param_groups[block.group], self._optimizer.state
        beta = float(group["betas"][1])
        if group["weight_decay"] and not group.get("decoupled_weight_decay", isinstance(self._optimizer, AdamW)):
            grad = grad.add(block.sample(), alpha=self.sign * group["weight_decay"])
        known = {p: states[p] for p in block.params if states.get(p)}
        second = block.sample({p: state["exp_avg_sq"] for p, state in known.items()})
        second, factor = (second, beta) if beta >= 0.5 else (second * beta, 1.0)
        second = torch.addcmul(second, grad, grad, value=(1 - beta) / factor)
        if group["amsgrad"]:
            second = second.maximum(block.sample({p: state["max_exp_avg_sq"] for p, state in known.items()}) / factor)
        steps = [known[p]["step"] if p in known else torch.zeros(()) for p in block.params]
        if all(step.is_cpu for step in steps) and len(counts := {step.item() for step in steps}) == 1:
            factor /= 1 - beta ** (counts.pop() + 1)
        else:  # Some parameters have missed steps, or reading the counts would wait for the device.
            second.div_(block.spread(1 - beta ** (torch.stack([step.to(second) for step in steps]) + 1)))
        return second.sqrt_().add_(group["eps"] / math.sqrt(factor)), math.sqrt(factor)

    def apply(self, step_size: float, shares: Mapping[str, float] | None = None) -> None:
        """Take the step, averaged by any shares. The groups keep the user's rates, which schedulers go on from."""
        if step_size == self.own_step_size and shares is None:
            self._optimizer.step()
            return
        settings = []
        for group, ratio in zip(self._optimizer.param_groups, self.ratios, strict=True):
            own, rate = group["lr"], step_size * ratio
            settings.append({"lr": torch.full_like(own, rate) if isinstance(own, Tensor) else rate})
        self.step_with(settings, shares)

    def step_with(self, settings: Sequence[dict[str, Any]], shares: Mapping[str, float] | None) -> None:
        """Take a step with these settings in place of each group's own."""
        optimizer, moving, own = self._optimizer, list[Tensor](), []
        for group, ratio, some in zip(optimizer.param_groups, self.ratios, settings, strict=True):
            if self.is_adam and _gains_by_fusing(group, optimizer.state):
                some["fused"] = True
                if shares is None:  # The kernel does not count its writes, which autograd and caches go by.
                    torch.autograd.graph.increment_version([p for p in group["params"] if p.grad is not None])
            if shares is not None:
                some.update(without_momentum(group))
                moving += [p for p in group["params"] if p.grad is not None] if ratio else ()
            own.append({name: group[name] for name in some})
        if shares is not None:
            for state in () if self.average.lead else optimizer.state.values():
                state.pop("momentum_buffer", None)  # The lead takes its place.
            self.average.begin(moving, shares["push"])
        try:
            for group, some in zip(optimizer.param_groups, settings, strict=True):
                group.update(some)
            for member in self._lagging:
                _renew_rates(member)
            optimizer.step()
        finally:
            for group, some in zip(optimizer.param_groups, own, strict=True):
                group.update(some)
            if shares is not None:
                self.average.end(shares["fade"])


def _gains_by_fusing(group: Mapping[str, Any], states: Mapping[Tensor, Any]) -> bool:
    """On a CPU, Adam's fused kernel is far faster than its default. It takes its tensors to be laid out alike."""
    if group["fused"] is not None or group["foreach"] is not None or group["amsgrad"] or group["capturable"]:
        return False
    for p in group["params"]:
        if (grad := p.grad) is not None:
            if not (p.is_cpu and type(p) is nn.Parameter and p.dtype in EXACT and (state := states.get(p))):
                return False
            if not p.stride() == grad.stride() == state["exp_avg"].stride() == state["exp_avg_sq"].stride():
                return False
    return not isinstance(group["betas"][1], Tensor)


def _renew_rates(optimizer: ASGD) -> None:
    """ASGD steps at a rate that it worked out a step earlier, which is too late for a cap."""
    for group in optimizer.param_groups:
        for state in filter(None, map(optimizer.state.get, group["params"])):
            state["eta"].copy_(group["lr"] / (1 + group["lambd"] * group["lr"] * state["step"]) ** group["alpha"])
