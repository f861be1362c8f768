import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import OPTIMIZERS, PLAIN, batch, flat, gradient, logged_steps, near, smooth, stateful, train, tuned
from test_growth_and_resume import through_a_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.functional import mse_loss

from estune.torch import wrap

DIRECT = {
    "sgd": lambda params: torch.optim.SGD(params),
    "momentum": lambda params: torch.optim.SGD(params, weight_decay=0.01),
    "adamw": lambda params: torch.optim.AdamW(params, betas=(0.0, 0.999)),
}


@pytest.fixture(params=[False, True], ids=["waiting", "ahead"])
def either_way(request, monkeypatch):
    monkeypatch.setattr("estune.torch._layout.has_queue", lambda device: request.param)


def put(model, weights):
    nn.utils.vector_to_parameters(weights.clone(), model.parameters())


@pytest.mark.parametrize("name", DIRECT)
def test_the_weights_follow_the_logged_average(tmp_path, either_way, name):
    model = smooth()
    opt = tuned(model, name, total_steps=400, batch_size=16, log=tmp_path / "run.jsonl")
    got = train(model, opt, 400)
    opt.close()
    assert opt.param_groups[0].items() >= OPTIMIZERS[name]([torch.zeros(1)]).defaults.items()

    steps, other = logged_steps(tmp_path / "run.jsonl"), smooth()
    plain, direct, lead = OPTIMIZERS[name](other.parameters()), DIRECT[name](other.parameters()), 0
    direct.state = plain.state
    for k, step in enumerate(steps):
        shares, weights = step.get("average", {"push": 0, "fade": 1}), flat(other.parameters())
        used = direct if "average" in step else plain
        used.param_groups[0]["lr"] = step["step_size"]
        used.zero_grad()
        mse_loss(other(batch(k)[0]), batch(k)[1]).backward()
        put(other, weights := weights + shares["push"] * lead)
        used.step()
        lead = (1 - shares["fade"]) * (lead + flat(other.parameters()) - weights)
    assert got.tolist() == near(flat(other.parameters()), 1e-4)
    assert sum("average" in step for step in steps) > 370 and steps[-1]["average"]["push"] == -1
    assert any("late" in step["observation"] for step in steps)


def test_a_run_of_unknown_length_is_better_wherever_it_stops():
    def excess(**options):
        model, (x, y) = nn.Linear(4, 1), batch(10**6, 4000)
        put(model, torch.ones(5))
        opt, total = tuned(model, "momentum", batch_size=16, **options), 0
        best = torch.linalg.lstsq(torch.cat([x, torch.ones(4000, 1)], 1), y, driver="gelsd").residuals.item() / 4000
        for start in range(0, 600, 50):
            train(model, opt, range(start, start + 50))
            total += (start >= 200) * (mse_loss(model(x), y).item() - best)
        return total

    assert excess() < excess(config=PLAIN) / 2


def test_what_the_loop_does_to_the_weights_is_neither_magnified_nor_undone():
    model = smooth()
    spare = nn.Parameter(torch.full((3,), 0.3))
    opt = wrap(torch.optim.SGD([*model.parameters(), spare], momentum=0.9), total_steps=100, batch_size=16)

    def give_no_signal():
        spare.grad = torch.zeros(3)

    train(model, opt, 40, after=give_no_signal)
    spare.data[0] = 5
    train(model, opt, range(40, 100), after=give_no_signal)
    assert spare.tolist() == [5, 0.3, 0.3]


def test_a_parameter_that_is_frozen_in_mid_run_stays_where_it_is(wire):
    model = smooth()
    opt = tuned(model, "adamw", total_steps=100, batch_size=16)
    train(model, opt, 40)
    frozen = model[0].requires_grad_(False).weight.clone()
    train(model, opt, range(40, 100))
    assert torch.equal(model[0].weight, frozen) and "average" in wire.replies[39]


def test_running_statistics_are_those_of_the_final_weights():
    model = stateful()
    train(model, tuned(model, "adamw", total_steps=1200, batch_size=64), 1200, 64)
    inputs, norm = model[0](batch(10**6, 4000)[0]), model[1]
    assert ((norm.running_mean - inputs.mean(0)) / inputs.std(0)).abs().max() < 0.1
    assert norm.running_var.tolist() == near(inputs.var(0), 0.15)


@pytest.mark.parametrize("name", ["momentum", "adamw"])
def test_a_bad_gradient_leaves_the_average_whole_and_resuming_is_exact(wire, either_way, name):
    def go_on(model, opt):
        train(model, opt, [60], after=lambda: model[0].bias.grad.mul_(math.nan))
        return train(model, opt, range(61, 100))

    opt = tuned(model := smooth(), name, total_steps=100, batch_size=16)
    train(model, opt, 60)
    weights, state = through_a_file((model.state_dict(), opt.state_dict()))
    want = go_on(model, opt)
    assert "average" in wire.replies[59] and mse_loss(model(batch(0, 999)[0]), batch(0, 999)[1]) < 0.4
    opt = tuned(model := smooth(), name, total_steps=100, batch_size=16)
    model.load_state_dict(weights)
    opt.load_state_dict(state)
    assert torch.equal(go_on(model, opt), want)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_averaged_run_of_sgd_resumes_from_a_distributed_checkpoint(tmp_path):
    def parts(model, opt):
        return dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))

    opt = tuned(model := smooth(), "momentum", total_steps=100, batch_size=16)
    train(model, opt, 40)
    dcp.save(parts(model, opt), checkpoint_id=tmp_path)
    assert not any(opt.state.values())
    want = train(model, opt, range(40, 60))
    opt = tuned(model := smooth(), "momentum", total_steps=100, batch_size=16)
    dcp.load(loaded := parts(model, opt), checkpoint_id=tmp_path)
    set_state_dict(model, opt, model_state_dict=loaded["model"], optim_state_dict=loaded["opt"])
    assert torch.equal(train(model, opt, range(40, 60)), want)


@pytest.mark.parametrize("case", ["guard", "monitor", "rmsprop", "bfloat16", "large weights"])
def test_what_is_not_averaged(wire, case):
    model = smooth().to(torch.bfloat16 if case == "bfloat16" else torch.float64)
    if case == "large weights":  # The run changes little of them, as a fine-tune does.
        model[0].weight.data.mul_(300)
    mode = case if case in ("guard", "monitor") else "auto"
    opt = tuned(model, "rmsprop" if case == "rmsprop" else "momentum", mode=mode, total_steps=60, batch_size=16)
    for x, y in map(batch, range(60)):
        opt.zero_grad()
        mse_loss(model(x.to(model[0].weight)), y.to(model[0].weight)).backward()
        opt.step()
    assert len(wire.replies) == 60 and not any("average" in reply for reply in wire.replies)


def test_a_probe_takes_the_curvature_along_the_whole_move(wire):
    opt = tuned(model := smooth(), "momentum", total_steps=100, batch_size=16)
    wire.forced = {"measure": ["probe"]}
    before, now = train(model, opt, 30), train(model, opt, [30])
    want = (gradient(model, *batch(31)) - gradient(model, *batch(31), before)) @ (now - before)
    train(model, opt, [31])
    assert wire.lines[-1]["probe"]["curvature"] == near(want) and wire.replies[30]["average"]["push"] > 0
