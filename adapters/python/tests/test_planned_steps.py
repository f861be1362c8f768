"""Steps that a loop with its numbers at hand makes by the chain's plan, and reports together."""

import gc
import math
import os
import signal

import pytest
import torch
from support import OPTIMIZERS, PLAIN, batch, flat, logged_steps, near, smooth, train, tuned
from test_growth_and_resume import through_a_file
from torch import nn
from torch.nn.functional import mse_loss

from estune import Pipe, PipeError
from estune.torch import wrap

SIZE = 64


def start(name="adamw", **options):
    model = smooth()
    return model, tuned(model, name, **{"total_steps": 2000, "batch_size": SIZE} | options)


def train_into_a_plan(model, opt, wire):
    """Returns the steps made. The latest is unreported, and its plan has several left."""
    train(model, opt, 200, SIZE)
    while len(wire.lines) != len(wire.replies) + 1 or wire.replies[-1]["plan"]["steps"] < 4:
        train(model, opt, [len(wire.lines)], SIZE)
    return len(wire.lines)


@pytest.mark.parametrize("mode", ["auto", "guard"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_log_has_the_rates_that_were_applied_and_few_steps_wake_the_chain(tmp_path, monkeypatch, name, mode):
    trips, catch_up, rates = [], Pipe.catch_up, []
    monkeypatch.setattr(Pipe, "catch_up", lambda *given: trips.append(len(rates)) or catch_up(*given))
    model, opt = start(name, mode=mode, config=PLAIN, log=tmp_path / "run.jsonl")
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.998)
    for k in range(600):
        train(model, opt, [k], SIZE)
        schedule.step()
        rates.append(opt.step_size)
    opt.close()
    assert rates == [step["step_size"] for step in logged_steps(tmp_path / "run.jsonl")]
    plain = OPTIMIZERS[name]((other := smooth()).parameters())
    for k, rate in enumerate(rates):
        plain.param_groups[0]["lr"] = rate
        train(other, plain, [k], SIZE)
    assert flat(model.parameters()).tolist() == near(flat(other.parameters()), 1e-4)
    assert sum(step >= 400 for step in trips) < 120


@pytest.mark.parametrize("name", ["momentum", "adamw", "rmsprop"])
def test_reading_a_step_early_and_resuming_change_nothing(wire, name):
    def run(between):
        model, opt = start(name)
        for k in range(350):
            train(model, opt, [k], SIZE)
            opt = between(k, model, opt)
        return flat(model.parameters())

    def resume(k, model, opt):
        if k > 200 and k % 19 == 0:
            state, opt = through_a_file(opt.state_dict()), tuned(model, name, total_steps=2000, batch_size=SIZE)
            opt.load_state_dict(state)
        return opt

    want = run(lambda k, model, opt: opt)
    assert sum("late" in line for line in wire.lines) > 50
    assert torch.equal(run(lambda k, model, opt: (opt.events, opt.metrics()) and opt), want)
    assert torch.equal(run(resume), want)


@pytest.mark.parametrize("factor", [math.nan, 1e6])
def test_a_bad_gradient_ends_a_plan_and_changes_nothing(wire, factor):
    model, opt = start()
    train_into_a_plan(model, opt, wire)
    before = flat([*model.parameters(), *(state["exp_avg_sq"] for state in opt.state.values())])
    train(model, opt, [0], SIZE, after=lambda: model[0].bias.grad.mul_(factor))
    assert opt.skipped and opt.events[-1]["name"] == "skip" and "late" not in wire.lines[-1]
    assert torch.equal(flat([*model.parameters(), *(state["exp_avg_sq"] for state in opt.state.values())]), before)


def test_a_short_batch_gets_a_step_of_its_own(wire):
    model, opt = start()
    train_into_a_plan(model, opt, wire)
    usual = opt.step_size
    opt.count(1)
    train(model, opt, [0], 1)
    assert opt.step_size < usual / 2


@pytest.mark.parametrize("end", ["close", "collection"])
def test_the_log_is_whole_when_a_run_ends_within_a_plan(tmp_path, wire, end):
    model, opt = start(log=tmp_path / "run.jsonl")
    steps = train_into_a_plan(model, opt, wire)
    if end == "close":
        opt.close()
    del opt
    gc.collect()
    assert len(logged_steps(tmp_path / "run.jsonl")) == steps


def test_a_killed_chain_is_noticed_by_the_end_of_the_plan(wire):
    model, opt = start()
    train_into_a_plan(model, opt, wire)
    os.kill(opt._run.chain._pipe.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
    with pytest.raises(PipeError, match="has ended"):
        train(model, opt, 8, SIZE)
    assert opt.state_dict()["state"][0]["step"] > 200


def test_every_step_waits_on_request(wire):
    train(*start(ahead=False), 300, SIZE)
    assert len(wire.replies) == 300 and not any("late" in line for line in wire.lines)


@pytest.mark.parametrize("case", ["plain", "transposed gradient", "channels last", "foreach", "amsgrad", "coupled"])
def test_adam_steps_as_it_would_without_the_fused_kernel(wire, case):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 3, (2, 1)), nn.Flatten(), nn.Linear(3, 2))
        model.to(memory_format=torch.channels_last if case == "channels last" else torch.contiguous_format)
        kind = torch.optim.Adam if case == "coupled" else torch.optim.AdamW
        options = {case: True} if case in ("foreach", "amsgrad") else {}
        return model, kind(model.parameters(), lr=0.03, weight_decay=0.1, **options)

    def run(model, opt):
        for x, y in map(batch, range(20)):
            opt.zero_grad()
            mse_loss(model(x), y.expand(-1, 2)).backward()
            if case == "transposed gradient":
                model[3].weight.grad = model[3].weight.grad.T.contiguous().T
            opt.step()
        return flat(model.parameters())

    model, opt = make()
    version = model[3].bias._version
    opt.param_groups[0]["lr"], wire.forced = 1.0, {"step_size": 0.03}
    with torch.profiler.profile() as profile:
        got = run(model, wrap(opt))
    assert got.tolist() == near(run(*make())) and opt.param_groups[0]["fused"] is None
    assert model[3].bias._version >= version + 20
    is_fused = any("fused_adam" in event.name for event in profile.events())
    assert is_fused == (case in ("plain", "channels last", "coupled"))
