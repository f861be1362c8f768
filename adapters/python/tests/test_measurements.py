"""Each reported number against its definition."""

import gc
import itertools
import json
import re
import weakref

import pytest
import torch
from support import EVERYTHING, batch, flat, gradient, logged_steps, near, one_step, smooth, stateful, train, tuned
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD, Adam, AdamW

import estune.torch
from estune import Pipe, PipeError


def groups(model):
    return [{"params": model[0].parameters(), "lr": 0.25}, {"params": model[2].parameters(), "lr": 1.0}]


OPTIMIZERS = {
    "sgd": lambda m: SGD(m.parameters()),
    "nesterov": lambda m: SGD(m.parameters(), momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True),
    "sgd groups": lambda m: SGD(groups(m)),
    "adamw groups": lambda m: AdamW(groups(m), betas=(0.8, 0.9), eps=0.01, weight_decay=0.1),
    "adam with L2": lambda m: Adam(m.parameters(), weight_decay=0.1),
    "amsgrad": lambda m: Adam(m.parameters(), betas=(0.9, 0.5), amsgrad=True),
    "adam without memory": lambda m: Adam(m.parameters(), betas=(0.0, 0.0), amsgrad=True),
    "fused": lambda m: AdamW(m.parameters(), fused=True),
}


def diagonal_used(opt):
    """P over the group's ratio, from the state that the optimizer's own step has left."""
    top, pieces = max(group["lr"] for group in opt.param_groups), []
    for group in opt.param_groups:
        for p in group["params"]:
            state, piece = opt.state.get(p, {}), torch.ones_like(p)
            if "exp_avg_sq" in state:
                second = state.get("max_exp_avg_sq", state["exp_avg_sq"])
                piece = (second / (1 - group["betas"][1] ** state["step"].item())).sqrt() + group["eps"]
            pieces.append(piece * top / group["lr"])
    return flat(pieces)


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_measurement(wire, name, closure):
    wire.forced = {"measure": EVERYTHING, "step_size": 0.02}
    model = smooth()
    opt = estune.torch.wrap(OPTIMIZERS[name](model), batch_size=8)
    start = previous = flat(model.parameters())
    for k in range(4):
        (x, y), now = batch(k), flat(model.parameters())
        loss, g = mse_loss(model(x), y), gradient(model, x, y)
        halves = [gradient(model, *half) for half in zip(x.chunk(2), y.chunk(2), strict=True)]
        one_step(model, opt, x, y, closure=closure, parts=2)
        line, p = wire.lines[-1], diagonal_used(opt)
        assert (line["batch_size"], line["parts"]) == (16, 2)
        assert line["loss"] == near(loss)
        assert line["grad_norm_sq"] == near(g @ g)
        assert line.get("metric_grad_norm_sq", line["grad_norm_sq"]) == near(g / p @ g)
        assert line["part_norm_sq"] == near(sum(h / p @ h for h in halves) / 2)
        assert line["distance_sq"] == near((now - start) ** 2 @ p)
        assert line["weight_norm_sq"] == near(now**2 @ p)
        if k:
            d, old, new = now - previous, gradient(model, *batch(k - 1), previous), gradient(model, x, y, previous)
            terms = {"curvature": (g - new) @ d, "step_norm_sq": d**2 @ p, "cross": old / p @ new}
            terms["difference_sq"] = ((old - new) ** 2 / p).sum()
            assert line["probe"] == near({key: value.item() for key, value in terms.items()})
        previous = now


def test_parameters_that_miss_steps_keep_their_own_bias_correction(wire):
    wire.forced = {"measure": ["metric"], "step_size": 0.01}
    model = smooth()
    opt = tuned(model, "adamw")
    model[0].bias.requires_grad_(False)
    train(model, opt, 3)
    g = gradient(model.requires_grad_(), *batch(3))
    train(model, opt, [3])
    assert wire.lines[-1]["metric_grad_norm_sq"] == near(g / diagonal_used(opt) @ g)


def test_large_sparse_and_complex_parameters(wire):
    wire.forced = {"measure": EVERYTHING, "step_size": 0.1}
    table, small = nn.Embedding(5000, 4, sparse=True), nn.Embedding(3, 4, sparse=True)
    wave = nn.Parameter(torch.randn(4, dtype=torch.complex128))
    params = [table.weight, small.weight, wave]
    opt = estune.torch.wrap(SGD(params))
    for _ in range(3):
        opt.zero_grad()
        ((table(torch.tensor([1, 1, 7])) + small(torch.tensor([0, 0, 2])) + wave).abs() ** 2).mean().backward()
        want = sum((p.grad.to_dense().abs() ** 2).sum() for p in params)
        opt.step()
        assert wire.lines[-1]["grad_norm_sq"] == near(want)
    assert wire.lines[-1]["probe"]["curvature"] > 0


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_probe_of_a_huge_tensor_keeps_a_sample_of_it(wire, optimizer, closure):
    wire.forced = {"measure": ["probe"], "step_size": 1e-5}
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 1024), nn.Tanh(), nn.Linear(1024, 512), nn.Tanh(), nn.Linear(512, 1))
    opt, before = tuned(model, optimizer), flat(model.parameters())
    after = train(model, opt, 1)
    old, new, g = (gradient(model, *batch(k), at) for k, at in ((0, before), (1, before), (1, after)))
    train(model, opt, [1], closure=closure, parts=2)
    probe, p = wire.lines[1]["probe"], diagonal_used(opt)
    assert probe["curvature"] == near((g - new) @ (after - before))
    assert probe["cross"] == near(old / p @ new, 0.03)
    assert probe["difference_sq"] == near(((old - new) ** 2 / p).sum(), 0.03)
    assert len(flat(opt.state_dict()["estune"]["probe"]["old_grad"].values())) < len(g) / 10


def test_steady_clipping_acts_as_a_preconditioner(wire, tmp_path):
    wire.forced = {"measure": EVERYTHING, "step_size": 0.02}
    model = smooth()
    train(model, tuned(model), 4, parts=2)
    plain = wire.lines[-1]
    for closure in False, True:
        wire.forced["step_size"], model = 0.2, smooth()

        def shrink(model=model):
            for p in model.parameters():
                p.grad.mul_(0.1)

        opt = tuned(model, log=tmp_path / f"{closure}.jsonl")
        train(model, opt, 4, parts=2, after=shrink, closure=closure)
        opt.close()
        line = logged_steps(tmp_path / f"{closure}.jsonl")[-1]["observation"]
        assert line["optimizer"]["preconditioned"] and wire.lines[-1]["raw"] == near({"clipping": 0.1})
        assert line["metric_grad_norm_sq"] == near(plain["grad_norm_sq"] / 10)
        assert line["part_norm_sq"] == near(plain["part_norm_sq"] / 10)
        assert line["distance_sq"] == near(plain["distance_sq"] * 10)
        factors = {"curvature": 1, "step_norm_sq": 10, "cross": 0.1, "difference_sq": 0.1}
        assert line["probe"] == near({key: plain["probe"][key] * factor for key, factor in factors.items()})


def test_python_takes_every_measurement_that_go_can_ask_for(wire):
    """The other way round, the pipe refuses a field that Go does not know."""
    with Pipe() as pipe, pytest.raises(PipeError, match="the known ones are") as refusal:
        state = json.loads(pipe.ask({"command": "save"})["state"])
        state["chain"]["progress"]["measure"] = ["?"]
        pipe.ask({"command": "restore", "state": json.dumps(state)})

    def fields(measure):
        wire.forced, model = {"measure": measure, "step_size": 0.01, "keep": True}, smooth()
        opt = tuned(model, "adamw")
        for x, y in map(batch, range(2)):
            opt.measure_samples(model, mse_loss, x, y)
            mse_loss(model(x), y).backward()
            opt.step()
            opt.zero_grad()
        return wire.lines[-1].keys()

    names = re.search(r"are \[(.+)\]", str(refusal.value))[1].split()
    assert [name for name in names if not fields([name]) > fields([] if name == "metric" else ["metric"])] == []


def test_clipping_bounds_the_update(wire):
    wire.forced = {"step_size": 0.5}
    model = smooth()
    opt = tuned(model)
    before = train(model, opt, 1)
    after = train(model, opt, [1], after=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01))
    assert (after - before).norm().item() == near(0.005, 1e-5)
    assert wire.lines[-1]["grad_norm_sq"] == near(1e-4, 1e-5)


def test_maximize_is_minimizing_the_negative(wire):
    model, other = smooth(), smooth()
    want = train(model, estune.torch.wrap(Adam(model.parameters(), weight_decay=0.1)), 15)
    opt = estune.torch.wrap(Adam(other.parameters(), weight_decay=0.1, maximize=True))
    assert train(other, opt, 15, loss_fn=lambda out, y: -mse_loss(out, y)).tolist() == near(want)


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.out = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.out(self.layer(self.layer(x).tanh()))


def convolutional():
    return nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)),
        nn.Conv2d(1, 4, 2, padding=2, dilation=2),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 6, 2, stride=2, groups=2, bias=False),
        nn.Flatten(),
        nn.Linear(24, 3, bias=False),
        nn.Linear(3, 1),
    )


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize(("make", "route"), [(Shared, "func"), (convolutional, "func"), (convolutional, "layers")])
def test_per_sample_norms_match_batches_of_one(wire, make, route, optimizer):
    wire.forced = {"measure": ["noise", "metric", "sample_grads"], "step_size": 0.01}
    model, (x, y) = make(), batch(0, 12)
    opt = tuned(model, optimizer, sample_norms=12 if route == "layers" else None)
    each = torch.stack([gradient(model, x[i : i + 1], y[i : i + 1]) for i in range(12)])
    for some_x, some_y in zip(x.split(8), y.split(8), strict=True):
        opt.count(len(some_x))
        if route == "func":
            opt.measure_samples(model, mse_loss, some_x, some_y)
        (mse_loss(model(some_x), some_y) * len(some_x) / 12).backward()
    opt.step()
    assert wire.lines[0]["parts"] == 12
    assert wire.lines[0]["part_norm_sq"] == near((each**2 / diagonal_used(opt)).sum() / 12)
    if route == "func":
        torch.testing.assert_close(torch.tensor(wire.lines[0]["sample_grads"]), each)


class OneSetting(nn.Conv2d):
    def forward(self, x):
        return torch.convolution(x, self.weight, self.bias, [2], [1], [1], False, [0], 1)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("chunk", [1, 1 << 23])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(2, 3, (2, 3), stride=(2, 1), padding=(1, 2), dilation=(1, 2)), (2, 7, 6)),
        (lambda: nn.Conv2d(3, 2, 3).to(memory_format=torch.channels_last), (3, 6, 5)),
        (lambda: nn.Conv2d(12, 16, 3, stride=2, padding=1), (12, 3, 4)),
        (lambda: nn.Conv2d(5, 2, 3, padding="same"), (5, 6, 6)),
        (lambda: nn.Conv2d(12, 16, 3, groups=2), (12, 3, 3)),
        (lambda: nn.Conv1d(8, 9, 3, stride=3, dilation=2), (8, 11)),
        (lambda: nn.Conv3d(1, 2, 2, padding=(0, 1, 2)), (1, 3, 4, 5)),
        (lambda: OneSetting(2, 3, 3), (2, 5, 5)),
    ],
)
def test_every_route_to_a_convolutions_norms(wire, monkeypatch, make, shape, chunk, optimizer):
    monkeypatch.setattr("estune.torch._convolutions._CHUNK_ELEMENTS", chunk)
    wire.forced = {"measure": ["noise", "metric"], "step_size": 0.01}
    model, x = make(), torch.randn(5, *shape)
    y, opt = torch.randn_like(model(x)), tuned(model, optimizer, batch_size=5, sample_norms=5)
    each = torch.stack([gradient(model, x[i : i + 1], y[i : i + 1]) for i in range(5)])
    one_step(model, opt, x, y)
    assert wire.lines[0]["part_norm_sq"] == near((each**2 / diagonal_used(opt)).sum() / 5)


def test_norms_of_some_samples_stand_for_all(wire):
    wire.forced = {"measure": ["noise"]}
    model, (x, y) = convolutional(), batch(0)
    want = sum(gradient(model, x[i : i + 1], y[i : i + 1]).square().sum() for i in range(0, 16, 4)) / 4
    one_step(model, tuned(model, batch_size=16, sample_norms=4), x, y)
    assert (wire.lines[0]["parts"], wire.lines[0]["part_norm_sq"]) == (16, near(want))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (Shared, "used twice"),
        (stateful, "batch norm"),
        (lambda: nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 1)), "no rule"),
        (lambda: nn.Sequential(nn.Unflatten(1, (4, 1)), nn.Linear(1, 1), nn.Flatten(), nn.Linear(4, 1)), "one row"),
    ],
)
def test_layers_without_a_rule_take_another_route(wire, make, cause):
    wire.forced = {"measure": ["noise"]}
    model = make()
    train(model, tuned(model, batch_size=8, sample_norms=8), 3, parts=2)
    assert [line["parts"] for line in wire.lines] == [2, 2, 2]
    assert len(wire.events(cause)) == 1


def test_passes_over_one_batch_are_no_noise_sample(wire):
    wire.forced = {"measure": ["noise"]}
    model, (x, y) = smooth(), batch(0)
    opt, out = tuned(model, batch_size=16), model(x)
    mse_loss(out, y).backward(retain_graph=True)
    out.abs().mean().backward()
    opt.step()
    assert wire.lines[0]["loss"] == near(mse_loss(out, y) + out.abs().mean())
    assert wire.lines[0]["batch_size"] == 16 and "parts" not in wire.lines[0]
    train(model, tuned(model, batch_size=16, micro_batches=False), 1, parts=2)
    assert wire.lines[0]["batch_size"] == 16 and "parts" not in wire.lines[0]


@pytest.mark.parametrize("name", ["sgd", "adam with L2", "amsgrad", "fused"])
def test_the_samples_of_several_large_tensors_are_measured_as_one(wire, name):
    def sample_sum(terms):
        pieces = zip(terms.split([p.numel() for p in model.parameters()]), model.parameters(), strict=True)
        return sum(piece.sum() if p.numel() < 2**15 else 17 * piece[::17].sum() for piece, p in pieces)

    torch.manual_seed(0)
    widths, wire.forced = (4, 200, 256, 300, 200, 1), {"measure": EVERYTHING, "step_size": 1e-3}
    model = nn.Sequential(*(layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())))
    opt, start = estune.torch.wrap(OPTIMIZERS[name](model), batch_size=16), flat(model.parameters())
    train(model, opt, 1, after=lambda: setattr(model[4].weight, "grad", None))  # So its count of steps differs.
    before, now = train(model, opt, [1]), train(model, opt, [2])
    g, old, new = gradient(model, *batch(3)), gradient(model, *batch(2), before), gradient(model, *batch(3), before)
    train(model, opt, [3])
    line, p = wire.lines[-1], diagonal_used(opt)
    assert line.get("metric_grad_norm_sq", 0) == near(sample_sum(g**2 / p) * (name != "sgd"))
    assert line["distance_sq"] == near(sample_sum((now - start) ** 2 * p))
    assert line["weight_norm_sq"] == near(sample_sum(now**2 * p))
    assert line["probe"]["cross"] == near(sample_sum(old * new / p))


def wide():
    """The second layer has 17 times 8 inputs, so every 17th weight would be of the same few."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 136), nn.Tanh(), nn.Linear(136, 1024), nn.Tanh(), nn.Linear(1024, 1))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_large_tensor_is_measured_from_a_sample_that_survives_a_resume(wire, optimizer):
    wire.forced, model = {"measure": EVERYTHING, "step_size": 1e-3}, wide()
    with torch.no_grad():
        model[0].weight[::17] = model[0].bias[::17] = 0
    opt, start = tuned(model, optimizer, batch_size=8), flat(model.parameters())
    before, now = train(model, opt, 2, parts=2), train(model, opt, [2], parts=2)
    state, opt = opt.state_dict(), tuned(model, optimizer, batch_size=8)
    opt.load_state_dict(state)
    halves = [gradient(model, *half) for half in zip(*(part.chunk(2) for part in batch(3)), strict=True)]
    train(model, opt, [3], parts=2)
    line, p, g = wire.lines[-1], diagonal_used(opt), sum(halves) / 2
    assert line["grad_norm_sq"] == near(g @ g)
    assert line.get("metric_grad_norm_sq", line["grad_norm_sq"]) == near(g / p @ g, 0.03)
    assert line["part_norm_sq"] == near(sum(h / p @ h for h in halves) / 2, 0.03)
    assert line["distance_sq"] == near((now - start) ** 2 @ p, 0.03)
    assert line["weight_norm_sq"] == near(now**2 @ p, 0.03)
    assert line["probe"]["step_norm_sq"] == near((now - before) ** 2 @ p, 0.03)
    assert len(flat(state["estune"]["origin"].values())) < len(g) / 10


@pytest.mark.parametrize("passes", [0, 1])
def test_a_state_with_whole_copies_of_a_large_tensor_goes_on(wire, passes):
    """Earlier releases saved those. Only a probe that was half taken is lost."""
    wire.forced, model = {"measure": EVERYTHING, "step_size": 1e-3}, wide()
    opt, start = tuned(model), {f"#{at}": p.detach().clone() for at, p in enumerate(model.parameters())}
    now, old = train(model, opt, 1), model[2].weight.grad
    opt.zero_grad()
    if passes:
        mse_loss(model(batch(1)[0]), batch(1)[1]).backward()
    own = (state := opt.state_dict())["estune"]
    own["origin"], own["probe"]["old_grad"]["#2"] = start, old
    own["probe"]["grad_before"] |= {"#2": old} if passes else {}
    opt.load_state_dict(state)
    mse_loss(model(batch(2)[0]), batch(2)[1]).backward()
    opt.step()
    assert wire.lines[-1]["distance_sq"] == near((now - flat(start.values())).square().sum(), 0.03)
    assert ("probe" in wire.lines[-1]) == (not passes)


def test_probes_leave_no_gradient_for_the_garbage_collector(wire):
    wire.forced, model = {"measure": ["probe"], "step_size": 1e-3}, wide()
    opt = tuned(model)
    gc.disable()
    try:
        train(model, opt, 3)
        grad = weakref.ref(model[2].weight.grad)
        opt.zero_grad()
        assert "probe" in wire.lines[-1] and grad() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("width", [2, 24, 170])
@pytest.mark.parametrize("is_by_column", [False, True])
def test_the_distance_holds_where_a_few_rows_or_columns_have_all_of_it(wire, width, is_by_column):
    wire.forced = {"measure": ["distance"], "step_size": 1.0}
    for hot in range(3):
        table = nn.Parameter(torch.zeros((width, 34000) if is_by_column else (34000, width), dtype=torch.float32))
        opt = estune.torch.wrap(SGD([table]))
        for _ in range(2):
            opt.zero_grad()
            table.select(int(is_by_column), hot).sum().backward()
            opt.step()
        assert wire.lines[-1]["distance_sq"] == near(width, 0.15)
