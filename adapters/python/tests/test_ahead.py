"""Updates that a GPU makes by the chain's plan. The CPU stands in for one, so that the same code runs."""

import copy
import math

import pytest
import torch
from support import PLAIN, batch, flat, logged_steps, near, one_step, smooth, train
from test_growth_and_resume import through_a_file
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD, AdamW, RMSprop
from torch.utils._python_dispatch import TorchDispatchMode

from estune.torch import wrap

OPTIMIZERS = {
    "sgd": lambda m: SGD(m.parameters(), lr=0.02),
    "momentum": lambda m: SGD(m.parameters(), lr=0.01, momentum=0.9, weight_decay=0.01, foreach=True),
    "adamw": lambda m: AdamW([{"params": m[0].parameters(), "lr": 0.005}, {"params": m[2].parameters()}], lr=0.01),
    "fused": lambda m: AdamW(m.parameters(), lr=0.01, fused=True),
    "rmsprop": lambda m: RMSprop(m.parameters(), lr=0.003),
}


@pytest.fixture(autouse=True)
def queued(monkeypatch):
    monkeypatch.setattr("estune.torch._layout.has_queue", lambda device: True)


def start(name, **options):
    model = smooth()
    return model, wrap(OPTIMIZERS[name](model), **{"total_steps": 2000, "batch_size": 16} | options)


def train_up_to_a_plan(model, opt, wire, first=60):
    train(model, opt, first)
    while opt.signals() and "plan" not in wire.replies[-1]:
        train(model, opt, [len(wire.lines)])


def clip(model):
    return lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)


class Reads(TorchDispatchMode):
    """Counts the numbers that reach Python one by one. PyTorch keeps an unfused optimizer's counts on the host."""

    def __init__(self, opt):
        super().__init__()
        self.count, self._opt = 0, opt

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.split(".")[0] in ("_local_scalar_dense", "is_nonzero", "equal", "nonzero"):
            self.count += not any(args[0] is state.get("step") for state in self._opt.state.values())
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_ordinary_step_reads_only_what_the_step_before_has_sent(wire, monkeypatch, name):
    (model, opt), lists, tolist = start(name), [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: lists.append(tensor) or tolist(tensor))
    train(model, opt, 400)
    ordinary = 0
    for k in range(400, 460):
        owed, lists[:] = k - len(wire.lines), []
        with Reads(opt) as reads:
            one_step(model, opt, *batch(k), closure=k % 2, after=clip(model) if name == "adamw" else int)
            assert not opt.done
        if len(wire.lines) == k:
            ordinary += 1
            assert (reads.count, len(lists)) == (0, owed)
    assert ordinary >= 40


@pytest.mark.parametrize("name", ["momentum", "adamw"])
def test_merged_steps_read_only_what_was_sent_before_and_give_the_numbers_of_their_update(wire, name):
    model, opt = start(name, merge_steps=True, total_steps=4000)
    train(model, opt, 1500)
    opt.flush()
    quiet, losses, first = 0, [], len(opt.signals() and wire.lines)
    for k in range(1500, 1700):
        with Reads(opt) as reads:
            losses.append(one_step(model, opt, *batch(k)))
        quiet += reads.count == 0 and opt._run._unread is not None
    late = 0
    for line in wire.lines[first:]:
        count = line["batch_size"] // 16
        assert count > 1 and line["loss"] == near(sum(losses[:count]) / count)
        losses, late = losses[count:], late + ("late" in line)
    assert quiet > 170 and late > len(wire.lines[first:]) / 2


@pytest.mark.parametrize("mode", ["auto", "guard"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_log_has_the_rates_that_were_applied(tmp_path, name, mode):
    model, opt = start(name, mode=mode, total_steps=400, config=PLAIN, log=tmp_path / "run.jsonl")
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.996)
    for k in range(400):
        train(model, opt, [k])
        schedule.step()
    assert opt.done
    opt.close()
    steps, plain = logged_steps(tmp_path / "run.jsonl"), OPTIMIZERS[name](other := smooth())
    top = max(group["lr"] for group in plain.param_groups)
    ratios = [group["lr"] / top for group in plain.param_groups]
    for k, step in enumerate(steps):
        for group, ratio in zip(plain.param_groups, ratios, strict=True):
            group["lr"] = step["step_size"] * ratio
        train(other, plain, [k])
    assert flat(model.parameters()).tolist() == near(flat(other.parameters()), 1e-4)
    assert sum("late" in step["observation"] for step in steps) > 30


def test_monitor_mode_is_bit_for_bit_and_waits_on_request(wire):
    other = smooth()
    want = train(other, OPTIMIZERS["momentum"](other), 80)
    for ahead in True, False:
        assert torch.equal(train(*start("momentum", mode="monitor", ahead=ahead), 80), want)
        assert any("late" in line for line in wire.lines) == ahead


def test_an_outlier_shrinks_its_own_step(wire):
    model, opt = start("sgd", config=PLAIN)
    train_up_to_a_plan(model, opt, wire)
    plan, before = wire.replies[-1]["plan"], flat(model.parameters())
    after = train(model, opt, [0], loss_fn=lambda out, y: 10 * mse_loss(out, y))
    grad = flat(p.grad for p in model.parameters())
    assert opt.step_size == near(plan["step_size"] * plan["shrink_above"] / (grad @ grad)) and wire.lines[-1]["late"]
    assert (before - after).tolist() == near(opt.step_size * grad, 1e-6)


@pytest.mark.parametrize("factor", [math.nan, math.inf, 1e6])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_bad_gradient_reaches_neither_the_weights_nor_the_state(wire, name, factor):
    def everything(model, opt):
        states = (value for state in opt.state.values() for value in state.values() if value is not None)
        return flat([*model.parameters(), *states])

    model, opt = start(name, config=PLAIN)
    train_up_to_a_plan(model, opt, wire)
    before, (twin, plain) = everything(model, opt), copy.deepcopy((model, opt.wrapped))
    for group, share in zip(plain.param_groups, [0.5, 1] if name == "adamw" else [1], strict=True):
        group["lr"] = wire.replies[-1]["plan"]["step_size"] * share
    train(model, opt, [0], after=lambda: model[0].bias.grad.mul_(factor))
    assert opt.skipped and opt.step_size == 0 and opt.events[0]["name"] == "skip" and wire.lines[-1]["late"]
    if name in ("adamw", "rmsprop"):  # These take a step with no gradient.
        train(twin, plain, [0], after=lambda: plain.zero_grad(set_to_none=False))
        before = everything(twin, plain)
    assert torch.equal(everything(model, opt), before)
    train(model, opt, [1])
    assert not opt.skipped and "late" not in wire.lines[-1]


@pytest.mark.parametrize("name", ["momentum", "adamw", "rmsprop"])
def test_reading_a_step_early_and_resuming_change_nothing(wire, name):
    def run(between):
        model, opt = start(name, total_steps=500, merge_steps=True)
        for k in range(500):
            train(model, opt, [k], after=clip(model) if k > 300 else int)
            opt = between(k, model, opt)
        opt.close()
        return flat(model.parameters())

    def resume(k, model, opt):
        if k % 60 < 59:
            return opt
        state = through_a_file(opt.state_dict())
        opt.close()
        opt = wrap(OPTIMIZERS[name](model), total_steps=500, batch_size=16, merge_steps=True)
        opt.load_state_dict(state)
        return opt

    want = run(lambda k, model, opt: opt)
    assert any("late" in line for line in wire.lines)
    assert torch.equal(run(lambda k, model, opt: opt.metrics() and opt), want)
    assert torch.equal(run(resume), want)


def test_an_optimizer_from_elsewhere_waits(wire):
    model = smooth()
    train(model, wrap(type("Own", (AdamW,), {})(model.parameters()), mode="monitor"), 80)
    assert len(wire.lines) == 80 and any("plan" in reply for reply in wire.replies)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_ordinary_step_does_not_synchronize_a_gpu(wire, name):
    model, data = smooth().float().cuda(), [[part.float().cuda() for part in batch(k)] for k in range(260)]
    opt, ordinary = wrap(OPTIMIZERS[name](model), total_steps=2000, batch_size=16), 0
    for k, (x, y) in enumerate(data):
        is_planned = k >= 200 and opt.signals() and "plan" in wire.replies[-1]
        torch.cuda.set_sync_debug_mode("error" if is_planned else "default")
        try:
            one_step(model, opt, x, y)
            ordinary += bool(is_planned and opt.step_size)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert ordinary >= 40
