import contextlib
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import estune.torch
from estune import Pipe

EVERYTHING = ["probe", "noise", "metric", "distance", "weights"]
OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, lr=0.03),
    "momentum": lambda params: torch.optim.SGD(params, lr=0.01, momentum=0.9, weight_decay=0.01),
    "adamw": lambda params: torch.optim.AdamW(params, lr=0.01),
    "rmsprop": lambda params: torch.optim.RMSprop(params, lr=0.003),
}


PLAIN = Path(__file__).parent / "testdata" / "no-average.yaml"


def pair(params):
    return [torch.optim.RMSprop([next(params)], lr=0.01), torch.optim.NAdam(params, lr=0.005)]


class Wire(contextlib.ExitStack):
    """Records the steps that go to the real chain. Fields in forced replace those of its replies, so that a test of
    measuring and applying does not depend on what the plugins choose."""

    def __init__(self):
        super().__init__()
        self.lines, self.replies, self.forced = [], [], {}
        real_put_off, real_catch_up, real_init = Pipe.put_off, Pipe.catch_up, Pipe.__init__

        def put_off(pipe, line):
            real_put_off(pipe, line)
            self.lines.append(line)

        def catch_up(pipe, *more):
            lines, replies = [*pipe._unsent, *more], [reply | self.forced for reply in real_catch_up(pipe, *more)]
            self.lines += [line for line in more if "command" not in line]
            for line, reply in zip(lines, replies, strict=True):
                if "step_size" in self.forced:  # It is for the optimizer as it is.
                    reply.pop("average", None)
                if self.forced:
                    reply.pop("plan", None)
                if "command" not in line:
                    self.replies.append(reply)
            return replies

        def init(pipe, *flags):
            self.lines, self.replies = [], []
            real_init(pipe, *flags)

        self.enter_context(mock.patch.multiple(Pipe, put_off=put_off, catch_up=catch_up, __init__=init))

    def reply(self):
        """That of the latest step, unless it has yet to be sent."""
        return self.replies[-1] if len(self.replies) == len(self.lines) else {}

    def steps(self):
        return [reply["step_size"] for reply in self.replies]

    def events(self, text):
        return [event for reply in self.replies for event in reply.get("events", ()) if text in event["message"]]


def logged_steps(path):
    return [event for event in map(json.loads, path.read_text().splitlines()) if event["event"] == "step"]


def batch(k, size=16):
    generator = torch.Generator().manual_seed(k)
    x = torch.randn(size, 4, generator=generator)
    return x, x[:, :1] - 2 * x[:, 1:2] + torch.randn(size, 1, generator=generator) / 2


def smooth():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))


def stateful():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(8, 1))


def tuned(model, /, optimizer="sgd", **options):
    return estune.torch.wrap((OPTIMIZERS | {"pair": pair})[optimizer](model.parameters()), **options)


def one_step(model, opt, x, y, *, closure=False, parts=1, loss_fn=mse_loss, after=lambda: None):
    def passes():
        opt.zero_grad()
        for some_x, some_y in zip(x.chunk(parts), y.chunk(parts), strict=True):
            loss = loss_fn(model(some_x), some_y) / parts
            loss.backward()
        after()
        return loss

    if closure:
        return opt.step(passes)
    loss = passes()
    opt.step()
    return loss


def train(model, opt, steps, size=16, **options):
    for k in range(steps) if isinstance(steps, int) else steps:
        one_step(model, opt, *batch(k, size), **options)
    return flat(model.parameters())


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def gradient(model, x, y, at=None):
    """The gradient by torch.func, which estune does not see."""
    params = dict(model.named_parameters())
    pieces = (flat(params.values()) if at is None else at).split([p.numel() for p in params.values()])
    values = {name: piece.view_as(p) for (name, p), piece in zip(params.items(), pieces, strict=True)}
    return flat(torch.func.grad(lambda v: mse_loss(torch.func.functional_call(model, v, x), y))(values).values())


def near(value, tolerance=1e-9):
    return pytest.approx(value.tolist() if torch.is_tensor(value) else value, rel=tolerance, abs=1e-14)


def assert_same_lines(got, want, tolerance=1e-9):
    for one, other in zip(got, want, strict=True):
        assert one.keys() == other.keys()
        for key, value in other.items():
            is_measured = isinstance(value, float) or key == "probe"
            assert one[key] == (near(value, tolerance) if is_measured else value), key
