import copy
import logging

import pytest
import torch
from support import batch, flat, one_step, smooth, stateful, train, tuned
from test_growth_and_resume import through_a_file
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import estune.torch


def wreck(model, factor):
    """As one terrible update would."""
    with torch.no_grad():
        for p in model.parameters():
            p.mul_(factor)


def held_out_loss(model):
    x, y = batch(10_000, 500)
    loss = mse_loss(model.eval()(x), y).item()
    model.train()
    return loss


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("factor", [100.0, float("nan")])
@pytest.mark.parametrize(
    ("optimizer", "mode", "options"),
    [("adamw", "auto", {}), ("momentum", "guard", {"closure": True}), ("sgd", "auto", {"parts": 2})],
)
def test_a_collapse_goes_back_to_weights_moments_and_statistics(wire, caplog, optimizer, mode, options, factor):
    model = stateful()
    opt, kept = tuned(model, optimizer, mode=mode, total_steps=300), None
    for k in range(300):
        if k == 150:
            good = held_out_loss(model)
            wreck(model, factor)
        before = copy.deepcopy((flat(model.parameters()), opt.wrapped.state_dict()["state"]))
        one_step(model, opt, *batch(k), **options)
        if "keep" in wire.reply():
            kept = *before, flat(model.buffers())
        if "go_back" in wire.reply():
            now = flat(model.parameters()), opt.wrapped.state_dict()["state"], flat(model.buffers())
            torch.testing.assert_close(now, kept, rtol=0, atol=0)
            assert opt.skipped
    assert ["goes back" in message for message in warnings(caplog)] == [True]
    assert held_out_loss(model) < 1.3 * good


@pytest.mark.parametrize("closure", [False, True])
def test_the_kept_loss_is_that_of_the_same_batch_and_leaves_no_trace(wire, closure):
    def run(measure):
        model, wire.forced = stateful(), {"measure": measure, "step_size": 0.01}
        opt = tuned(model, total_steps=100)
        train(model, opt, 3, closure=closure)
        state = torch.get_rng_state()
        train(model, opt, [3], closure=closure)
        return flat(model.state_dict().values()), state

    (want, _), (got, state) = run([]), run(["kept_loss", "probe"])
    first, (x, y) = stateful(), batch(3)
    torch.set_rng_state(state)
    assert wire.lines[-1]["kept_loss"] == pytest.approx(mse_loss(first(x), y).item(), rel=1e-12)
    assert torch.equal(got, want)


def test_new_targets_are_no_collapse(wire, caplog):
    model = smooth()
    opt = tuned(model, "adamw", total_steps=400)
    for k in range(400):
        x, y = batch(k)
        one_step(model, opt, x, y if k < 150 else -y)
    x, y = batch(10_000, 500)
    assert not warnings(caplog)
    assert not any("skip" in reply for reply in wire.replies) and mse_loss(model(x), -y) < 0.35


def test_overflows_of_mixed_precision_are_no_collapse(wire):
    model = smooth()
    opt = tuned(model, total_steps=200)
    for k in range(200):
        overflow = (lambda: model[0].bias.grad.fill_(float("inf"))) if 100 <= k < 140 else (lambda: None)
        one_step(model, opt, *batch(k), after=overflow)
    assert any("kept_loss" in line for line in wire.lines) and not any("go_back" in reply for reply in wire.replies)


@pytest.mark.parametrize("stop_at", [59, 65, 68])
def test_recovery_after_a_resume_equals_the_unbroken_one(stop_at):
    def run(stop_at):
        model = stateful()
        opt = tuned(model, "adamw", total_steps=100)
        for k in range(100):
            if k == stop_at:
                saved = through_a_file((model.state_dict(), opt.state_dict(), torch.get_rng_state()))
                model = stateful()
                opt = tuned(model, "adamw", total_steps=100)
                model.load_state_dict(saved[0])
                opt.load_state_dict(saved[1])
                torch.set_rng_state(saved[2])
            if k == 60:
                wreck(model, 100)
            one_step(model, opt, *batch(k))
        assert opt.signals()["recoveries"] == 1
        return flat(model.state_dict().values())

    assert torch.equal(run(stop_at), run(None))


@pytest.mark.parametrize("mode", ["auto", "guard"])
def test_two_moons_are_fitted_with_no_rate_and_from_one_of_1(mode):
    torch.manual_seed(0)
    angle, y = torch.rand(1000) * torch.pi, torch.arange(1000) % 2
    x = torch.stack([y + (1 - 2 * y) * angle.cos(), y / 2 + (1 - 2 * y) * angle.sin()], 1) + torch.randn(1000, 2) / 10
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))
    opt = estune.torch.wrap(torch.optim.Adam(model.parameters(), 1.0), mode=mode, total_steps=1500)
    for rows in torch.randint(1000, (1500, 32)):
        one_step(model, opt, x[rows], y[rows], loss_fn=cross_entropy)
    assert (model(x).argmax(1) == y).sum() >= 995


def test_an_unknown_length_is_one_warning(caplog, capfd):
    model = smooth()
    train(model, tuned(model), 30)
    assert ["total_steps" in message for message in warnings(caplog)] == [True] and not capfd.readouterr().err


@pytest.mark.parametrize("at", [0, 30])
def test_a_nan_input_leaves_batch_norm_finite(at):
    model = stateful()
    opt = tuned(model, "adamw", total_steps=150)
    for k in range(150):
        x, y = batch(k)
        one_step(model, opt, x * float("nan") if k == at else x, y)
    assert held_out_loss(model) < 0.5


def test_a_group_that_joined_after_the_copy_goes_back_too():
    model = smooth()
    opt = tuned(model[2], "adamw", total_steps=200)
    train(model, opt, 100)
    opt.add_param_group({"params": model[0].parameters()})
    train(model, opt, range(100, 102))
    wreck(model[0], float("nan"))
    train(model, opt, range(102, 200))
    assert held_out_loss(model) < 0.5
