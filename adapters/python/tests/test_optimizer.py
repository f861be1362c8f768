"""The wrapper as a torch Optimizer."""

import gc
import logging
import weakref

import pytest
import torch
from support import (
    EVERYTHING,
    OPTIMIZERS,
    assert_same_lines,
    batch,
    flat,
    gradient,
    logged_steps,
    near,
    smooth,
    train,
    tuned,
)
from torch.nn.functional import mse_loss
from torch.optim import SGD, lr_scheduler

import estune.torch
from estune import PipeError
from estune.torch._isolation import owners


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_it_trains_with_no_rate(optimizer, closure, tmp_path):
    model = smooth()
    opt = tuned(model, optimizer, total_steps=150, batch_size=16, log=tmp_path / "run.jsonl")
    train(model, opt, 150, closure=closure)
    x, y = batch(999, 1000)
    assert mse_loss(model(x), y) < 1.0  # The noise leaves 0.25, and the start is at 5.
    assert opt.done and {"L", "A", "B", "C", "noise_scale", "regime"} <= opt.signals().keys()
    opt.close()
    steps = logged_steps(tmp_path / "run.jsonl")
    assert len(steps) == 150 and all(e["step_size"] <= e["step_cap"] for e in steps[10:])


def test_groups_keep_their_ratio_and_their_own_rates(wire):
    wire.forced = {"step_size": 0.3}
    model = smooth()
    opt = estune.torch.wrap(SGD([{"params": model[0].parameters(), "lr": 1e-3}], lr=1e-2))
    opt.add_param_group({"params": model[2].parameters()})
    before, g = flat(model.parameters()), gradient(model, *batch(0))
    rates = torch.cat([torch.full((30,), 0.03), torch.full((7,), 0.3)])
    assert train(model, opt, 1).tolist() == near(before - rates * g)
    assert isinstance(opt, torch.optim.Optimizer) and [g["lr"] for g in opt.param_groups] == [1e-3, 1e-2]


def test_a_parameter_unfrozen_in_mid_run_is_measured(wire):
    wire.forced = {"measure": EVERYTHING, "step_size": 0.01}
    model = smooth()
    opt = tuned(model.requires_grad_(False), "adamw")
    model[2].requires_grad_()
    train(model, opt, 3)
    g = gradient(model.requires_grad_(), *batch(3))
    train(model, opt, [3, 4])
    assert wire.lines[3]["grad_norm_sq"] == near(g @ g) and "probe" in wire.lines[4]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["guard", "monitor"])
@pytest.mark.parametrize(
    "make",
    [
        lambda opt: lr_scheduler.StepLR(opt, 3, 0.5),
        lambda opt: lr_scheduler.CosineAnnealingLR(opt, 12),
        lambda opt: lr_scheduler.OneCycleLR(opt, 0.01, total_steps=13),
    ],
)
def test_schedulers_see_only_their_own_rates(wire, make, mode):
    wire.forced = {"step_size": 1e-4} if mode == "guard" else {}
    rates = []
    for is_wrapped in False, True:
        model = smooth()
        opt = tuned(model, "momentum", mode=mode) if is_wrapped else OPTIMIZERS["momentum"](model.parameters())
        schedule = make(opt)
        for k in range(12):
            rates.append((opt.param_groups[0]["lr"], opt.param_groups[0]["momentum"]))
            train(model, opt, [k])
            schedule.step()
    assert rates[:12] == rates[12:] == [(line["own_step_size"], line["optimizer"]["momentum"]) for line in wire.lines]


def test_guard_caps_a_rate_that_diverges():
    model = smooth()
    opt = estune.torch.wrap(SGD(model.parameters(), lr=3.0), mode="guard", total_steps=60)
    assert train(model, opt, 60).isfinite().all() and opt.step_size <= opt.signals()["step_cap"] < 3


def test_step_hooks_run_once():
    model, calls = smooth(), []
    opt = tuned(model)
    opt.register_step_post_hook(lambda *_: calls.append(1))
    train(model, opt, 3)
    assert len(calls) == 3


def test_autocast_with_and_without_a_closure(wire):
    torch.set_default_dtype(torch.float32)
    wire.forced = {"measure": ["probe"], "step_size": 0.1}
    lines = []
    for closure in False, True:
        model = smooth()
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        train(model, tuned(model), 3, closure=closure, loss_fn=lambda out, y: mse_loss(out.float(), y))
        lines.append(wire.lines)
    assert lines[0][-1]["probe"]["curvature"] > 0
    assert_same_lines(*lines, tolerance=1e-5)


@pytest.mark.parametrize("is_unscaled_first", [False, True])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "pair"])
def test_loss_scaling_and_an_overflow_leave_the_run_as_it_is(wire, optimizer, is_unscaled_first):
    torch.set_default_dtype(torch.float32)
    model = smooth()
    want, lines = train(model, tuned(model, optimizer, total_steps=20), 20, parts=2), wire.lines
    model, scaler = smooth(), torch.amp.GradScaler("cpu")
    opt = tuned(model, optimizer, total_steps=20)
    for k in [*range(3), None, *range(3, 20)]:
        opt.zero_grad()
        for x, y in zip(*(part.chunk(2) for part in batch(k or 0)), strict=True):
            scaler.scale(mse_loss(model(x), y) * (1e36 if k is None else 0.5)).backward()
        if is_unscaled_first:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
        assert opt.skipped == (k is None)
    assert scaler.get_scale() == 2**15 and len(wire.events("skipped")) == 1
    assert_same_lines(wire.lines[:3] + wire.lines[4:], lines)
    assert torch.equal(flat(model.parameters()), want)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_gradient_reaches_neither_weights_nor_state(wire, bad):
    model = smooth()
    want, model = train(model, tuned(model, "adamw"), 10), smooth()
    opt = tuned(model, "adamw")
    train(model, opt, 5)
    train(model, opt, [0, 1], after=lambda: model[0].bias.grad.data.fill_(bad))
    assert torch.equal(train(model, opt, range(5, 10)), want) and len(wire.events("not finite")) == 1


def test_gradients_set_by_hand_need_their_loss(wire):
    wire.forced = {"measure": ["probe"], "step_size": 0.1}
    x = torch.ones(3, requires_grad=True)
    opt = estune.torch.wrap(SGD([x]))
    opt.step()  # Without gradients there is nothing to do.

    def closure():
        x.grad = 4 * x.detach()
        return 2 * float(x.detach() @ x.detach())

    loss = closure()
    with pytest.raises(RuntimeError, match="step\\(loss=loss\\)"):
        opt.step()
    opt.step(loss=loss)
    assert opt.step(closure) == wire.lines[1]["loss"] == near(6 * 0.36)
    assert wire.lines[1]["probe"]["curvature"] == near(4 * wire.lines[1]["probe"]["step_norm_sq"])


def test_passes_that_were_zeroed_or_are_another_models_do_not_count(wire):
    model, (x, y) = smooth(), batch(0)
    opt = tuned(model)
    for zero in model.zero_grad, lambda: model.zero_grad(set_to_none=False), opt.zero_grad:
        model(x).sum().backward()
        zero()
        (loss := mse_loss(model(x), y)).backward()
        smooth()(x).sum().backward()
        opt.step()
        assert (wire.lines[-1]["loss"], wire.lines[-1]["batch_size"]) == (loss.item(), 1)


def test_torch_is_left_as_it_was_found(wire):
    gc.collect()
    wire.forced = {"measure": ["probe"]}
    backward, model = torch.autograd.backward, smooth()
    opt = tuned(model)
    train(model, opt, 2)
    model(batch(0)[0])
    assert torch.autograd.backward is backward and not torch.nn.modules.module._global_forward_pre_hooks
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    del opt
    assert not (model._forward_hooks or model._forward_pre_hooks or model[0].weight._backward_hooks)


def test_running_past_the_stated_length_is_said_once(wire, caplog):
    model = smooth()
    with caplog.at_level(logging.WARNING, "estune"):
        train(model, tuned(model, total_steps=5), 10)
    assert caplog.text.count("passed its stated length") == 1


def test_bad_arguments():
    model = smooth()
    with pytest.raises(TypeError, match="not LBFGS"):
        estune.torch.wrap(torch.optim.LBFGS(model.parameters()))
    with pytest.raises(ValueError, match="total_steps is 0"):
        tuned(model, total_steps=0)
    with pytest.raises(PipeError, match='unknown mode "fast"'):
        tuned(model, mode="fast")
    with pytest.raises(PipeError, match="absent"):
        tuned(model, config="absent.yaml")


def test_the_search_for_the_model_keeps_nothing_alive():
    model, other = smooth(), smooth()
    reference = weakref.ref(other)
    assert owners(list(model.parameters())) == [model]
    del other
    assert reference() is None


def test_a_signal_cannot_hide_the_optimizers_own_metrics(monkeypatch):
    opt = tuned(model := smooth(), batch_size=16)
    train(model, opt, 3)
    monkeypatch.setattr(type(opt), "signals", lambda _: {"step_size": -1, "batch_size": -1, "L": 2})
    assert opt.metrics() == {"step_size": opt.step_size, "batch_size": 16, "L": 2}
