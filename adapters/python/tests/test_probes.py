"""Probes leave no trace, and give the curvature that two plain gradients give."""

import collections
import copy
import functools
import pickle
import random
import threading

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
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.checkpoint import checkpoint

import estune.torch
from estune.torch._callers import backward_call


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


def by_two_gradients(model, loss_of, steps):
    """The curvature of each step of plain SGD at 0.01, from a copy of the model that stays a step behind."""
    found, before = [], None
    for k in range(steps):
        now, randomness, grads = flat(model.parameters()), torch.get_rng_state(), []
        for weights in ([] if before is None else [before]) + [None]:
            one = model if weights is None else copy.deepcopy(model)
            if weights is not None:
                nn.utils.vector_to_parameters(weights, one.parameters())
            torch.set_rng_state(randomness)
            one.zero_grad()
            loss_of(one, *batch(k)).backward()
            grads.append(flat(torch.zeros_like(p) if p.grad is None else p.grad for p in one.parameters()))
        if before is not None:
            found.append(((grads[1] - grads[0]) @ (now - before)).item())
        before = now
        torch.optim.SGD(model.parameters(), 0.01).step()
    return found


def curvatures(wire, model, loss_of, steps, **options):
    wire.forced = {"measure": ["probe"], "step_size": 0.01}
    opt = tuned(model, **options)
    for k in range(steps):
        opt.zero_grad()
        loss_of(model, *batch(k)).backward()
        opt.step()
    return [line["probe"]["curvature"] for line in wire.lines if "probe" in line]


def plain_loss(model, x, y):
    return mse_loss(model(x), y)


def assert_true_curvature(wire, make, loss_of=plain_loss):
    torch.manual_seed(0)
    twin = make()
    want = by_two_gradients(twin, loss_of, 4)
    torch.manual_seed(0)
    assert curvatures(wire, model := make(), loss_of, 4) == near(want, 1e-7)
    assert torch.equal(flat(model.state_dict().values()), flat(twin.state_dict().values()))


def test_the_curvature_of_a_model_with_everything(wire):
    assert_true_curvature(wire, Mixed)


def edited_in_place(model, x, y):
    out, gathered = model(x) * 1, torch.zeros(len(x), 2)
    out[::2].mul_(3)
    gathered[:, :1] = out
    gathered += torch.nn.functional.dropout(out)
    return (gathered - y).square().mean()


def with_a_gradient_penalty(model, x, y):
    out = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    return mse_loss(out, y) + slope.square().mean()


def through_a_teacher(model, x, y):
    with torch.random.fork_rng():
        teacher = stateful()
    return mse_loss(teacher(model(x) + x), y)


LOSSES = {
    "cross entropy": lambda m, x, y: cross_entropy(torch.cat([m(x), m(-x)], 1), (y > 0).long()[:, 0]),
    "a loss module": lambda m, x, y: nn.SmoothL1Loss()(m(x), y),
    "layers called one by one": lambda m, x, y: mse_loss(m[2](m[0](x).tanh()), y),
    "a weight used outside": lambda m, x, y: mse_loss(m[:2](x) @ m[2].weight.T + m[2].bias, y),
    "a distribution": lambda m, x, y: -torch.distributions.Normal(m(x), m(-x).exp()).log_prob(y).mean(),
    "checkpointed in the loop": lambda m, x, y: mse_loss(checkpoint(m, x, use_reentrant=False), y),
    "in place": edited_in_place,
    "gradient penalty": with_a_gradient_penalty,
    "teacher": through_a_teacher,
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_curvature_of_a_loss_outside_the_model(wire, name):
    assert_true_curvature(wire, smooth, LOSSES[name])


def test_a_penalty_on_the_weights_is_left_out_of_the_curvature_only(wire):
    def penalized(model, x, y):
        return plain_loss(model, x, y) + model[0].weight.square().sum() / 10

    want, twin, moves = by_two_gradients(smooth(), penalized, 4), smooth(), []
    for k in range(3):
        before = flat([twin[0].weight])
        one_step(
            twin,
            torch.optim.SGD(twin.parameters(), 0.01),
            *batch(k),
            loss_fn=lambda *_, k=k: penalized(twin, *batch(k)),
        )
        moves.append((flat([twin[0].weight]) - before).square().sum().item())
    assert curvatures(wire, smooth(), penalized, 4) == near([c - m / 5 for c, m in zip(want, moves, strict=True)], 1e-7)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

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


class Around(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.inner, self.call = stateful(), call

    def forward(self, x):
        return self.inner[4](self.call(self.inner[:4], x))


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: Reversed.apply(layer(x)),
        hooked,
        hooked_node,
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
        lambda layer, x: checkpoint(layer, x.requires_grad_(), use_reentrant=True),
    ],
)
def test_custom_functions_hooks_and_checkpointing_within_the_model(wire, call):
    assert_true_curvature(wire, lambda: Around(call))


def test_a_pass_that_starts_within_reentrant_checkpoints_counts_once(wire):
    class Whole(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x.requires_grad_(), use_reentrant=True)
            return x

    assert_true_curvature(wire, lambda: Whole(*smooth()))
    assert {line["batch_size"] for line in wire.lines} == {1} and not any("raw" in line for line in wire.lines)


def test_a_loss_behind_a_custom_function_takes_the_closure_or_says_why(wire):
    def reversed_twice(out, y):
        return mse_loss(Reversed.apply(Reversed.apply(out)), y)

    wire.forced, model = {"measure": ["probe"], "step_size": 0.01}, smooth()
    train(model, tuned(model), 8, loss_fn=reversed_twice)
    assert not any("probe" in line for line in wire.lines) and len(wire.events("give step() a closure")) == 1
    want, model = by_two_gradients(smooth(), plain_loss, 8), smooth()
    train(model, tuned(model), 8, loss_fn=reversed_twice, closure=True)
    assert [line["probe"]["curvature"] for line in wire.lines[-4:]] == near(want[-4:], 1e-7)


def compiled_loop(way, model, opt):
    compiled = functools.partial(torch.compile, backend="aot_eager")
    if way == "in place":
        model.compile(backend="aot_eager", fullgraph=True)
    forward = {"module": compiled(model, fullgraph=True), "function": compiled(lambda x: model(x), fullgraph=True)}
    loss_fn = compiled(lambda out, y: mse_loss(out, y), fullgraph=True) if way == "loss" else mse_loss
    update = compiled(lambda: opt.step()) if way == "update" else opt.step

    def step(x, y):
        opt.zero_grad()
        loss_fn(forward.get(way, model)(x), y).backward()
        update()

    return compiled(step) if way == "step" else step


@pytest.mark.filterwarnings("error:Using `torch.compile")
@pytest.mark.parametrize("way", ["module", "in place", "update", "function", "loss", "step"])
def test_compiled_code_is_probed_with_no_closure(wire, way):
    twin, wire.forced = Around(lambda layer, x: layer(x)), {"measure": ["probe"], "step_size": 0.01}
    want, model = by_two_gradients(twin, plain_loss, 7), Around(twin.call)
    opt = tuned(model)
    step = compiled_loop(way, model, opt)
    try:
        for k in range(7):
            with torch._dynamo.config.patch(error_on_recompile=k > 2 or way == "module"):
                step(*batch(k))
    finally:
        opt.close()
        torch.compiler.reset()
    assert [line["probe"]["curvature"] for line in wire.lines[2:]] == near(want[1:], 1e-7)
    assert flat(model.state_dict().values()).tolist() == near(flat(twin.state_dict().values()))
    assert torch._dynamo.eval_frame._stance.stance == "default"


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.calls, self.sizes, self.total = smooth(), 0, [], torch.zeros(())
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        self.total += len(x)
        return self.inner(x + torch.rand(4, generator=self.generator) / self.calls)


@pytest.mark.parametrize("closure", [False, True])
def test_nothing_of_the_users_happens_twice(wire, closure):
    wire.forced = {"measure": ["probe", "kept_loss"], "step_size": 0.01, "keep": True}
    model, seen = Counting(), collections.Counter()
    for layer in model, model.inner[0]:
        layer.register_forward_pre_hook(lambda *_: seen.update(["before"]))
        layer.register_forward_hook(lambda *_: seen.update(["after"]))
    model.inner[2].register_full_backward_hook(lambda *_: seen.update(["backward"]))
    model.inner[0].weight.register_hook(lambda _: seen.update(["gradient"]))
    model.inner[0].weight.register_post_accumulate_grad_hook(lambda _: seen.update(["accumulated"]))
    train(model, tuned(model), 5, closure=closure, after=lambda: seen.update(["loop"]))
    assert seen == {"before": 10, "after": 10, "backward": 5, "gradient": 5, "accumulated": 5, "loop": 5}
    assert (model.calls, model.sizes, model.total) == (5, [16] * 5, 80)
    generator = torch.Generator().manual_seed(0)
    assert torch.equal(torch.rand(24, generator=generator)[20:], torch.rand(4, generator=model.generator))
    assert all("probe" in line and "kept_loss" in line for line in wire.lines[1:])


def test_a_hook_that_is_part_of_the_model_is_kept(wire):
    def make():
        model = smooth()
        model[0].register_forward_hook(lambda _module, _args, out: 3 * out)
        return model

    assert_true_curvature(wire, make)


def test_results_and_copies_made_on_a_probed_step_are_ordinary(wire):
    wire.forced, model = {"measure": ["probe"], "step_size": 0.01}, smooth()
    opt = tuned(model)
    train(model, opt, 2)
    saved, (x, y) = pickle.dumps(model), batch(2)
    loss = mse_loss(model(x), y)
    assert f"{loss:.3f}" == f"{loss.item():.3f}" and repr(loss).startswith("tensor(")
    loss.backward()
    opt.step()
    assert type(loss) is torch.Tensor and "probe" in wire.lines[-1]
    for twin in pickle.loads(saved), copy.deepcopy(model):
        assert type(twin(x)) is torch.Tensor and b"estune" not in pickle.dumps(twin)


def test_a_hook_on_an_accelerators_thread_finds_the_waiting_pass():
    x, found, home = torch.ones(1, requires_grad=True), [], threading.get_ident()

    def hook(_):
        thread = threading.Thread(target=lambda: found.append(backward_call(False, home)))
        thread.start()
        thread.join()

    x.register_hook(hook)
    (loss := x.sum()).backward(retain_graph=True)
    torch.autograd.grad(loss, x)
    assert found[0].loss is loss and found[0].is_retained and not found[0].is_nested and found[1] is None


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
    before = train(model, opt, 3, closure=True, loss_fn=lambda out, y: Reversed.apply(-mse_loss(out, y)))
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


def test_a_sparse_buffer_and_a_packed_sequence(wire):
    class Graph(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("edges", torch.eye(16).roll(1, 0).to_sparse(), persistent=False)
            self.head, self.recurrent = smooth(), nn.GRU(1, 4)

        def forward(self, packed):
            return {"out": self.head(self.edges @ self.recurrent(packed)[1][0])}

    def loss_of(model, x, y):
        return mse_loss(model(nn.utils.rnn.pack_sequence(list(x[:, :, None])))["out"], y)

    want, model = by_two_gradients(Graph(), loss_of, 4), Graph()
    assert curvatures(wire, model, loss_of, 4) == near(want, 1e-7)


def test_an_argument_that_cannot_be_copied_costs_only_the_probe(wire):
    class Frozen(dict):
        def __setitem__(self, *_):
            raise TypeError("it is frozen")

    model = Around(lambda layer, given: layer(given["x"]))
    assert not curvatures(wire, model, lambda model, x, y: mse_loss(model(Frozen(x=x)), y), 6)
    assert len(wire.lines) == 6 and len(wire.events("it is frozen")) == 1
