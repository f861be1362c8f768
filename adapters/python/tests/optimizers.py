"""Optimizers that estune knows nothing of, and a table of all that the tests run."""

import torch
from torch import optim


class Lion(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].setdefault("mean", torch.zeros_like(p))
                p.sub_(mean.lerp(p.grad, 0.1).sign(), alpha=group["lr"])
                mean.lerp_(p.grad, 0.01)


class EightBitAdam(optim.Optimizer):
    """Its moments are bytes times a scale, the second as a root."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(step=0, scales=[0.0, 0.0], root=torch.zeros_like(p, dtype=torch.uint8))
                    state["mean"] = torch.zeros_like(p, dtype=torch.int8)
                state["step"] += 1
                mean = (state["mean"].to(p) * state["scales"][0]).lerp(p.grad, 0.1)
                root = (state["root"].to(p) * state["scales"][1]).square().lerp(p.grad.square(), 0.01).sqrt()
                rate = group["lr"] * (1 - 0.99 ** state["step"]) ** 0.5 / (1 - 0.9 ** state["step"])
                p.addcdiv_(mean, root + 1e-8, value=-rate)
                state["scales"][:] = mean.abs().max().item() / 127 + 1e-30, root.max().item() / 255 + 1e-30
                state["mean"].copy_((mean / state["scales"][0]).round())
                state["root"].copy_((root / state["scales"][1]).round().clamp(min=1))
                assert state["root"].dtype == torch.uint8


class HomeMade(optim.Optimizer):
    """Momentum with no defaults, and its state outside self.state."""

    def __init__(self, params, lr):
        super().__init__([{"params": list(params), "lr": lr}], {})
        del self.defaults
        self.velocities = [torch.zeros_like(p) for p in self.param_groups[0]["params"]]

    def zero_grad(self, set_to_none=True):
        for p in self.param_groups[0]["params"]:
            p.grad = None

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p, velocity in zip(group["params"], self.velocities, strict=True):
            p.sub_(velocity.mul_(0.8).add_(p.grad), alpha=group["lr"])

    def state_dict(self):
        return super().state_dict() | {"velocities": self.velocities}

    def load_state_dict(self, state):
        self.velocities = state["velocities"]


class NormalisedSGD(optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad /= p.grad.norm()
        super().step()


def matrices(model):
    return [p for p in model.parameters() if p.dim() == 2]


def others(model):
    return [p for p in model.parameters() if p.dim() != 2]


def whole(kind, **settings):
    return lambda model, lr: kind(model.parameters(), lr=lr, **settings)


def muon_and_adamw(model, lr):
    return [optim.Muon(matrices(model), lr=lr), optim.AdamW(others(model), lr=lr / 2)]


# How to make each for a model, and about the best rate of a sweep in factors of 3 on test_any_optimizer.py's task.
ALL = {
    "sgd": (whole(optim.SGD), 0.3),
    "adamw": (whole(optim.AdamW), 0.3),
    "rmsprop": (whole(optim.RMSprop), 0.1),
    "nadam": (whole(optim.NAdam), 0.3),
    "radam": (whole(optim.RAdam), 0.3),
    "adamax": (whole(optim.Adamax), 0.3),
    "adagrad": (whole(optim.Adagrad), 1.0),
    "sparse adagrad": (whole(optim.Adagrad), 3.0),
    "sparse adam": (whole(optim.SparseAdam), 0.3),
    "adadelta": (whole(optim.Adadelta), 100.0),
    "asgd": (whole(optim.ASGD), 0.3),
    "adafactor": (whole(optim.Adafactor), 0.3),
    "muon": (lambda model, lr: optim.Muon(matrices(model), lr=lr), 0.1),
    "lion": (whole(Lion), 0.03),
    "8-bit adam": (whole(EightBitAdam), 0.1),
    "home-made": (whole(HomeMade), 0.1),
    "subclass": (whole(NormalisedSGD), 0.3),
    "tensor rate": (lambda model, lr: optim.RMSprop(model.parameters(), lr=torch.tensor(lr), momentum=0.5), 0.03),
    "muon and adamw": (muon_and_adamw, 0.1),
    "home-made and 8-bit": (lambda model, lr: [HomeMade(others(model), lr), EightBitAdam(matrices(model), lr)], 0.1),
}
