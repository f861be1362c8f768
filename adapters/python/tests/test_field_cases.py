"""Faults that users of similar tools have met. Others are in the test files of their subject."""

import json
import statistics

import pytest
import torch
from support import EVERYTHING, OPTIMIZERS, PLAIN, batch, flat, gradient, near, smooth, stateful, train, tuned
from torch.nn.functional import mse_loss
from torch.optim import SGD

import estune.torch


def noise_of(line):
    return line["batch_size"] * (line["part_norm_sq"] - line["grad_norm_sq"]) / (line["parts"] - 1)


def test_samples_one_by_one_as_means_and_as_sums(wire):
    wire.forced = {"measure": ["noise"], "step_size": 0.0}
    model, runs = smooth(), []
    for parts, loss_fn in (64, mse_loss), (8, mse_loss), (8, lambda out, y: mse_loss(out, y, reduction="sum") / 8):
        train(model, tuned(model, batch_size=64 // parts), 20, 64, parts=parts, loss_fn=loss_fn)
        runs.append(wire.lines)
    for lines in runs[1:]:
        assert [line["grad_norm_sq"] for line in lines] == near([line["grad_norm_sq"] for line in runs[0]])
        assert statistics.mean(map(noise_of, lines)) == near(statistics.mean(map(noise_of, runs[0])), 0.2)


def test_the_loss_multiplied_by_a_thousand(wire):
    runs = []
    for factor in 1, 1000:
        model = smooth()
        opt = tuned(model, total_steps=60, batch_size=8)
        weights = train(model, opt, 40, parts=2, loss_fn=lambda out, y, factor=factor: factor * mse_loss(out, y))
        runs.append((weights, opt.signals() | {"step": opt.step_size}))
    (want, plain), (got, scaled) = runs
    assert got.tolist() == near(want, 1e-5)
    for name, factor in {"B": 1, "noise_scale": 1, "A": 1e3, "C": 1e6, "step": 1e-3}.items():
        assert scaled[name] == near(plain[name] * factor, 1e-4)


def test_accumulation_goes_from_two_to_four(wire):
    model = smooth()
    opt = tuned(model, batch_size=4, config=PLAIN)
    before, g = train(model, opt, 5, 8, parts=2), gradient(model, *batch(5))
    assert train(model, opt, [5], parts=4).tolist() == near(before - opt.step_size * g)
    assert opt.step_size > 0 and [line["batch_size"] for line in wire.lines[-2:]] == [8, 16]


def test_no_gradient_under_unit_noise():
    torch.manual_seed(0)
    x = torch.zeros(10, requires_grad=True)
    opt = estune.torch.wrap(SGD([x]), total_steps=400, grow=True)
    while not opt.done:
        size = (opt.next_batch_size or 4) // 2
        opt.zero_grad()
        for _ in range(2):
            opt.count(size)
            noise = torch.randn(size, 10).mean(0)
            ((x - x.detach()) @ noise / 2 + 1).backward()
        opt.step()
    assert opt.next_batch_size <= 16 * 4 and x.isfinite().all()
    assert opt.signals()["full_grad_norm_sq"] < 0.3 * 10 / 4


@pytest.mark.parametrize("sizes", [[128, 128, 80], [5, 1], [1]])
def test_unequal_micro_batches_equal_the_pooled_computation(wire, sizes):
    wire.forced = {"measure": ["noise"]}
    model, (x, y) = smooth(), batch(0, sum(sizes))
    opt, g, part_norm_sq = tuned(model), gradient(model, x, y), 0
    for some_x, some_y in zip(x.split(sizes), y.split(sizes), strict=True):
        part_norm_sq += len(some_x) / len(x) * gradient(model, some_x, some_y).square().sum()
        opt.count(len(some_x))
        (mse_loss(model(some_x), some_y, reduction="sum") / len(x)).backward()
    opt.step()
    assert (wire.lines[0]["batch_size"], wire.lines[0]["grad_norm_sq"]) == (len(x), near(g @ g))
    assert wire.lines[0].get("part_norm_sq") == (near(part_norm_sq) if len(sizes) > 1 else None)


def test_only_the_batch_gradient(wire):
    x = torch.ones(3, requires_grad=True)
    opt = estune.torch.wrap(SGD([x]), total_steps=100)
    for _ in range(100):
        opt.zero_grad()
        x.square().sum().backward()
        opt.step()
    assert x.norm() < 0.5 and len(wire.events("give step() a closure")) == 1


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_bfloat16_weights_from_a_tiny_rate(optimizer):
    model = smooth().bfloat16()
    inner = OPTIMIZERS[optimizer](model.parameters())
    inner.param_groups[0]["lr"] = 1e-8
    opt, losses = estune.torch.wrap(inner, total_steps=200), []
    for k in range(100):
        x, y = batch(k)
        opt.zero_grad()
        losses.append(mse_loss(model(x.bfloat16()).double(), y))
        losses[-1].backward()
        opt.step()
    assert sum(losses[-10:]) < sum(losses[:10]) / 3


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_schedule_that_starts_at_zero(wire, optimizer):
    wire.forced = {"measure": EVERYTHING}
    model = smooth()
    opt, start = tuned(model, optimizer, mode="guard"), flat(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda k: max(0, k - 3) / 10)
    for k in range(12):
        weights = train(model, opt, [k])
        schedule.step()
        assert torch.equal(weights, start) == (k < 4) and not opt.skipped
    assert weights.isfinite().all() and opt.signals()["L"] > 0


def test_per_sample_norms_asked_of_batch_norm(wire):
    wire.forced = {"measure": ["noise", "probe"], "step_size": 0.0}
    model, grads = stateful(), []
    opt = tuned(model)
    for k in range(200):
        x, y = batch(k)
        opt.zero_grad()
        opt.measure_samples(model, mse_loss, x, y)
        mse_loss(model(x), y).backward()
        grads.append(flat(p.grad for p in model.parameters()))
        opt.step()
    variance = statistics.mean(line["probe"]["difference_sq"] / 2 for line in wire.lines[1:])
    assert variance == near(torch.stack(grads).var(0).sum(), 0.15)
    assert len(wire.events("batch norm")) == 1 and not any("parts" in line for line in wire.lines)


def test_negative_curvature_and_a_negative_loss(wire):
    x = torch.full((3,), 0.3, requires_grad=True)
    opt = estune.torch.wrap(SGD([x]), total_steps=100)

    def closure():
        opt.zero_grad()
        (x.cos().sum() - 5).backward()

    for _ in range(100):
        opt.step(closure)
    assert any(line["probe"]["curvature"] < 0 for line in wire.lines if "probe" in line)
    assert all(step > 0 for step in wire.steps()[:10]) and x.cos().max() < -0.9


def test_plugins_listed_in_either_order(tmp_path):
    model, results = smooth(), []
    names = list(json.loads(tuned(model).state_dict()["estune"]["chain"])["chain"]["plugins"])
    assert {"batchgrowth", "stepsize"} <= set(names)
    for order in names, names[::-1]:
        (tmp_path / "estune.yaml").write_text(f"chain: [{', '.join(order)}]\n")
        model = smooth()
        results.append(train(model, tuned(model, config=tmp_path / "estune.yaml", total_steps=20, grow=True), 20))
    assert torch.equal(*results)
