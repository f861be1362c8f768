"""What every optimizer gets, and what is particular to measured and to joined ones."""

import base64
import copy
import functools
import math

import pytest
import torch
from optimizers import ALL, Lion, matrices, muon_and_adamw, others
from support import batch, flat, near, one_step, smooth, train
from test_growth_and_resume import through_a_file
from torch import nn, optim
from torch.nn.functional import mse_loss
from torch.optim import lr_scheduler

from estune import Pipe
from estune.torch import wrap

STEPS = 200
# In 200 steps these end at 1.3 to 2.4 times the loss of the best rate, as their momentum lasts for much of such a run.
LONGER = dict.fromkeys(("muon", "muon and adamw", "lion", "sparse adam"), 1000)
every_optimizer = pytest.mark.parametrize("name", ALL)
cached_batch = functools.cache(batch)


class Table(nn.Module):
    """A sum of one step function for each input, whose gradients are sparse."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rows = nn.Embedding(4 * 12, 1, sparse=True)

    def forward(self, x):
        return self.rows((2 * x + 6).long().clamp(0, 11) + 12 * torch.arange(4)).sum(1)


class Run:
    def __init__(self, name, factor=1.0, mode=None, steps=STEPS):
        make, rate = ALL[name]
        self.model = Table() if "sparse" in name else smooth()
        made = make(self.model, rate * factor)
        self.members = made if isinstance(made, list) else [made]
        self.opt = mode and wrap(made, mode=mode, total_steps=steps, batch_size=16)

    def train(self, steps):
        for k in steps:
            x, y = cached_batch(k)
            self.model.zero_grad()
            mse_loss(self.model(x), y).backward()
            for optimizer in [self.opt] if self.opt else self.members:
                optimizer.step()
        return flat(self.model.parameters())

    def train_by_hand(self, steps):
        schedules = [lr_scheduler.CosineAnnealingLR(member, steps) for member in self.members]
        for k in range(steps):
            self.train([k])
            for schedule in schedules:
                schedule.step()
        return self.loss()

    def loss(self):
        x, y = cached_batch(10_000, 2000)
        return mse_loss(self.model(x), y).item()

    def states(self):
        return copy.deepcopy([{**member.state_dict(), "param_groups": 0} for member in self.members])


@every_optimizer
def test_auto_mode_learns_as_a_good_rate_does_and_resumes_exactly(name):
    """The loss starts at 5 or more, and the noise leaves 0.25."""
    steps = LONGER.get(name, STEPS)
    run = Run(name, 1e-3, "auto", steps)
    run.train(range(steps - 30))
    saved = through_a_file((run.model.state_dict(), run.opt.state_dict()))
    want = run.train(range(steps - 30, steps))
    assert run.opt.step_size <= run.opt.signals()["step_cap"] < math.inf

    resumed = Run(name, 1e-3, "auto", steps)
    resumed.model.load_state_dict(saved[0])
    resumed.opt.load_state_dict(saved[1])
    assert torch.equal(resumed.train(range(steps - 30, steps)), want)

    by_hand = [Run(name, factor).train_by_hand(steps) for factor in ((1, 1 / 3) if name in LONGER else (1,))]
    assert run.loss() < 1.25 * min(by_hand)


@every_optimizer
def test_guard_mode_survives_a_rate_1000_times_too_high(name):
    run = Run(name, 1000, "guard", steps=120)
    start = run.loss()
    run.train(range(120))
    assert run.loss() < start / 4 and run.opt.step_size <= run.opt.signals()["step_cap"] < 1000 * ALL[name][1]


@every_optimizer
def test_monitor_mode_changes_no_bit(name):
    run = Run(name, 0.3, "monitor")
    assert torch.equal(run.train(range(30)), Run(name, 0.3).train(range(30)))
    assert run.opt.signals()["step_cap"] > 0


@every_optimizer
def test_going_back_restores_the_optimizers_state(wire, name):
    run = Run(name, mode="monitor")
    weights, states = run.train(range(3)), run.states()
    wire.forced = {"keep": True}
    run.train([3])
    wire.forced = {"go_back": True, "skip": True}
    assert torch.equal(run.train([4]), weights)
    torch.testing.assert_close(run.states(), states, rtol=0, atol=0)


class Sharing(torch.Tensor):
    """As torchao's quantised state does, it holds its data in an attribute, which copies share."""

    def detach(self):
        return self

    def to(self, *_, **__):
        return self


def test_going_back_restores_state_that_does_not_copy_itself(wire):
    model, box = smooth(), torch.zeros(1).as_subclass(Sharing)
    opt, box.codes, wire.forced = wrap(Lion(model.parameters(), 0.01)), torch.zeros(1), {"keep": True}
    opt.state[model[0].bias]["box"] = box
    train(model, opt, 1)
    box.codes += 1
    wire.forced = {"go_back": True, "skip": True}
    train(model, opt, 1)
    assert opt.state[model[0].bias]["box"].codes == 0


def sampled(line, name):
    return torch.frombuffer(bytearray(base64.b64decode(line["raw"][name])), dtype=torch.float32)


@pytest.mark.parametrize("maximize", [False, True])
def test_the_sample_is_of_weights_laid_end_to_end(wire, maximize):
    small = [nn.Parameter(torch.randn(size)) for size in (3, 900, 1, 700)]
    kernel = nn.Parameter(torch.randn(40, 40, 5, 5).to(memory_format=torch.channels_last))
    table, unused = nn.Embedding(9000, 4, sparse=True), nn.Parameter(torch.randn(40_000))
    half, wave = nn.Parameter(torch.randn(2000).bfloat16()), nn.Parameter(torch.randn(2000, dtype=torch.complex128))
    params = [*small, kernel, table.weight, unused, half, wave]

    class Descent(optim.SGD):
        pass

    opt = wrap(Descent(params, maximize=maximize))
    used = [*small[1:], kernel, table(torch.arange(0, 9000, 2)), half, wave]
    sum(p.abs().square().sum() for p in used).backward()
    with Pipe() as pipe:
        places = pipe.ask({"command": "places", "size": sum(map(torch.numel, params)) + 2000})["places"]
    grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() * (1 - 2 * maximize) for p in params]
    want = [flat(torch.view_as_real(t) if t.is_complex() else t for t in each)[places] for each in (params, grads)]
    opt.step()
    assert wire.lines[0]["optimizer"] == {"measured": True} and "metric_grad_norm_sq" not in wire.lines[0]
    assert torch.equal(sampled(wire.lines[0], "weights"), want[0].float())
    assert torch.equal(sampled(wire.lines[0], "grad"), want[1].float())


def test_the_sample_follows_added_groups_and_what_is_frozen(wire):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))
    opt = wrap(Lion(model[:2].parameters(), 0.01), total_steps=9)
    train(model, opt, 3)
    model[0].requires_grad_(False)
    swapped = flat(model[1].requires_grad_().parameters())
    train(model, opt, 3)
    opt.add_param_group({"params": model[2].parameters(), "lr": 0.001})
    before = flat(model[1:].parameters())
    moves = (train(model[1:], opt, 1) - before).abs()
    assert [line["raw"]["size"] for line in wire.lines] == [20] * 6 + [25]
    assert [at for at, line in enumerate(wire.lines) if "other_weights" in line["raw"]] == [3, 6]
    assert torch.equal(sampled(wire.lines[3], "weights"), swapped.float())
    assert moves.tolist() == near([opt.step_size] * 20 + [opt.step_size / 10] * 5, 1e-6) and opt.step_size > 0


def test_asgd_takes_the_decided_step_at_once(wire):
    model = smooth()
    opt = wrap(optim.ASGD(model.parameters(), lambd=0))
    before, wire.forced = train(model, opt, 2), {"step_size": 0.25}
    assert (before - train(model, opt, 1)).tolist() == near(0.25 * flat(p.grad for p in model.parameters()))


@pytest.mark.filterwarnings("error")
def test_a_pair_follows_a_scheduler_and_keeps_its_ratio(wire):
    wire.forced = {"step_size": 0.004}
    model, twin, calls = smooth(), smooth(), []
    opt, plain = wrap(members := muon_and_adamw(model, 0.02), mode="guard"), muon_and_adamw(twin, 0.004)
    opt.register_step_post_hook(lambda *_: calls.append("pair"))
    members[1].register_step_post_hook(lambda *_: calls.append("adamw"))
    opt.register_state_dict_pre_hook(lambda *_: calls.append("saved"))
    schedule = lr_scheduler.StepLR(opt, 1, 0.5)
    for k in range(3):
        one_step(model, opt, *batch(k))
        schedule.step()
        twin.zero_grad()
        mse_loss(twin(batch(k)[0]), batch(k)[1]).backward()
        for member in plain:
            member.step()
    assert torch.equal(flat(model.parameters()), flat(twin.parameters()))
    assert [line["own_step_size"] for line in wire.lines] == [0.02, 0.01, 0.005]
    assert [member.param_groups[0]["lr"] for member in members] == [0.0025, 0.00125]
    assert len(opt.state_dict()["state"]) == 4 and calls == ["adamw", "pair"] * 3 + ["saved"]
    assert opt.state[model[0].bias] is members[1].state[model[0].bias] and len(members[0].state) == 2
    opt.zero_grad()
    assert all(p.grad is None for p in model.parameters())
    with pytest.raises(ValueError, match="more than one"):
        opt.add_param_group({"params": matrices(model)})
    opt.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    assert [len(member.param_groups) for member in members] == [1, 2]


def test_what_cannot_work_is_refused():
    model = smooth()
    no_rate = optim.SGD(model.parameters())
    no_rate.param_groups[0]["lr"] = None
    for given, error, cause in [
        (optim.Rprop(model.parameters()), TypeError, "not Rprop, which uses its learning rate only to start"),
        ([optim.SGD(others(model)), optim.LBFGS(matrices(model))], TypeError, "not LBFGS, which searches"),
        (no_rate, TypeError, "no lr"),
        ([optim.SGD(others(model)), optim.Adam(model.parameters())], ValueError, "more than one"),
        ([], ValueError, "empty"),
        (model, TypeError, "not Sequential"),
        (wrap(optim.SGD(model.parameters())), TypeError, "wrapped already"),
    ]:
        with pytest.raises(error, match=cause):
            wrap(given)
