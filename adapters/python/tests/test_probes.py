"""Probes leave no trace, and a loop without a closure gets the same ones, or none and the reason."""

import random

import numpy
import pytest
import torch
from support import (
    EVERYTHING,
    OPTIMIZERS,
    assert_same_lines,
    batch,
    flat,
    near,
    one_step,
    smooth,
    stateful,
    train,
    tuned,
)
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

import estune.torch


def jittered(out, y):
    return mse_loss(out, y + random.random() + numpy.random.random() + torch.rand(()))


@pytest.mark.parametrize(("closure", "names_model"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_monitoring_changes_no_bit(wire, optimizer, closure, names_model):
    wire.forced = {"measure": EVERYTHING}

    def run(is_monitored):
        model = stateful()
        nn.utils.parametrizations.spectral_norm(model[0])
        random.seed(1)
        numpy.random.seed(1)
        opt = OPTIMIZERS[optimizer](model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
        if is_monitored:
            opt = estune.torch.wrap(opt, mode="monitor", model=model if names_model else None)
        for k in range(8):
            train(model, opt, [k], closure=closure, parts=2, loss_fn=jittered)
            schedule.step()
        return [
            *model.state_dict().values(),
            torch.get_rng_state(),
            torch.tensor(jittered(*[torch.ones(1)] * 2).item()),
        ]

    for got, want in zip(run(True), probed := run(False), strict=True):
        assert torch.equal(got, want)
    assert len(probed) > 8 and all("probe" in line for line in wire.lines[1:])


class Mixed(nn.Module):
    """Attention, recurrence, noise, and writes in place."""

    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.randn(4, 4))
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.recurrent = nn.LSTM(4, 3, 2, batch_first=True, dropout=0.3)
        self.norm, self.frozen = nn.BatchNorm1d(3), nn.Linear(3, 3).requires_grad_(False)

    def forward(self, x):
        _, (hidden, _) = self.recurrent(self.attention(x[:, :, None] * self.position.T))
        gathered = torch.zeros(len(x), 3)
        gathered[:, :2] = hidden[0, :, :2]
        gathered += self.frozen(self.norm(hidden[1])) * torch.randn_like(gathered)
        gathered[:, 0].mul_(2)
        return torch.cat(gathered.chunk(3, dim=1)[:2], dim=1).max(dim=1, keepdim=True).values


@pytest.mark.parametrize("recomputed", [0, 3, 8, 13, 17, 20])
def test_a_loop_without_a_closure_gets_the_closures_probes(wire, monkeypatch, recomputed):
    monkeypatch.setattr("estune.torch._tape.Tape._recomputed_operations", lambda _: recomputed)
    wire.forced = {"measure": EVERYTHING, "step_size": 0.01}
    lines = []
    for closure in True, False:
        torch.manual_seed(0)
        model = Mixed()

        def penalized(out, y, model=model):
            return mse_loss(out, y) + model.position.square().sum()

        train(model, tuned(model, "adamw"), 4, closure=closure, loss_fn=penalized)
        lines.append(wire.lines)
    assert "probe" in lines[1][-1]
    assert_same_lines(*lines, tolerance=1e-7)
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_replay_makes_room_for_the_gradient_of_a_huge_tensor(wire):
    wire.forced = {"measure": ["probe"], "step_size": 1e-5}
    layers = [nn.Linear(4, 1024), *(nn.Tanh() for _ in range(6)), nn.Linear(1024, 512), nn.Linear(512, 1)]
    model = nn.Sequential(*layers)
    opt = tuned(model)
    train(model, opt, 2, size=512)
    with torch.profiler.profile() as profile:
        train(model, opt, [2], size=512)
    tanhs = [event for event in profile.events() if event.name == "aten::tanh"]
    assert 2 * 6 < len(tanhs) <= 2 * 6 + 3 and "probe" in wire.lines[-1]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def hooked(layer, x):
    out = layer(x)
    out.register_hook(torch.neg)
    return out


def hooked_node(layer, x):
    out = layer(x)
    out.grad_fn.register_prehook(lambda grads: (-grads[0],))
    return out


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda layer, x: Reversed.apply(layer(x)), "custom autograd function"),
        (hooked, "hook"),
        (hooked_node, "another result"),
        (lambda layer, x: checkpoint(layer, x, use_reentrant=False), "checkpointing"),
        (lambda layer, x: checkpoint(layer, x.requires_grad_(), use_reentrant=True), "cannot be probed"),
    ],
)
def test_a_pass_that_cannot_be_repeated_is_not_probed(wire, call, cause):
    wire.forced = {"measure": ["probe"], "step_size": 0.01}
    model = smooth()
    train_with = nn.Sequential(model)
    train_with.forward = lambda x: model[2](call(model[:2], x))
    train(train_with, tuned(model), 8)
    assert len(wire.lines) == 8 and not any("probe" in line for line in wire.lines)
    assert len(wire.events(cause)) == 1


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("is_function", [False, True])
def test_a_compiled_model(wire, closure, is_function):
    wire.forced = {"measure": ["probe"], "step_size": 0.01}
    model = stateful()
    want = train(model, tuned(model), 6), model[1].running_mean, wire.lines[-1]["probe"]
    model = stateful()
    compiled = torch.compile((lambda x: model(x)) if is_function else model, backend="aot_eager", fullgraph=True)
    opt = tuned(model)
    for k in range(6):
        one_step(compiled, opt, *batch(k), closure=closure)
    got = flat(model.parameters())
    torch.compiler.reset()
    assert got.tolist() == near(want[0]) and model[1].running_mean.tolist() == near(want[1])
    assert wire.lines[-1]["probe"] == near(want[2]) if closure else len(wire.events("compiled")) == 1


def test_evaluation_between_steps_leaves_the_probe_alone(wire):
    wire.forced = {"measure": ["probe"], "step_size": 0.01}
    model = stateful()
    train(model, tuned(model), 3)
    want, model = wire.lines, stateful()
    opt = tuned(model)
    for k in range(3):
        train(model.train(), opt, [k])
        model.eval()(batch(9)[0])
        assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert_same_lines(wire.lines, want)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_closures_that_leave_part_of_the_step_outside(wire, set_to_none):
    wire.forced = {"measure": EVERYTHING, "step_size": 0.01}
    model = smooth()
    train(model, tuned(model), 3, parts=2)
    want = wire.lines
    for passes_outside in 0, 1:
        model = smooth()
        opt = tuned(model)
        for k in range(3):
            halves = list(zip(*(part.chunk(2) for part in batch(k)), strict=True))

            def passes(some, model=model):
                for x, y in some:
                    (mse_loss(model(x), y) / 2).backward()

            model.zero_grad(set_to_none)
            passes(halves[:passes_outside])
            opt.step(lambda rest=halves[passes_outside:], passes=passes: passes(rest))
        assert_same_lines(wire.lines, want)


def test_a_probe_leaves_another_optimizers_gradients_alone(wire):
    wire.forced = {"measure": ["probe"], "step_size": 0.0}
    model, other = smooth(), smooth()
    train(model, tuned(model[2]), 3, closure=True)
    train(other, torch.optim.SGD(other[2].parameters(), lr=0), 3)
    assert torch.equal(model[0].weight.grad, other[0].weight.grad)


def test_a_closure_that_raises_in_a_probe_leaves_the_weights(wire):
    wire.forced = {"measure": ["probe"], "step_size": 0.1}
    model = smooth()
    opt = tuned(model)
    before = train(model, opt, 2, closure=True)
    with pytest.raises(ZeroDivisionError):
        opt.step(lambda: 1 / 0)
    assert torch.equal(train(model, opt, 0), before)


def test_two_optimizers_as_in_a_gan(wire):
    wire.forced = {"measure": ["probe"], "step_size": 0.01}
    maker, critic = nn.Linear(4, 4), smooth()
    maker_opt, critic_opt = tuned(maker), tuned(critic, micro_batches=False)
    for k in range(3):
        fake = maker(batch(k)[0])
        critic.zero_grad()
        losses = [mse_loss(critic(x), batch(k)[1]) for x in (batch(9)[0], fake.detach())]
        for loss in losses:
            loss.backward()
        critic_opt.step()
        assert wire.lines[-1]["loss"] == near(sum(losses))
        maker.zero_grad()
        (loss := critic(fake).square().mean()).backward()
        maker_opt.step()
        assert wire.lines[-1]["loss"] == near(loss)
        assert ("probe" in wire.lines[-1]) == (k > 0)
