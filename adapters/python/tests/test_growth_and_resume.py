import io
import itertools

import pytest
import torch
from support import EVERYTHING, OPTIMIZERS, batch, flat, logged_steps, one_step, smooth, stateful, train, tuned
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from estune import PipeError
from estune.torch import BatchSampler


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_sampler_follows_growth_and_reports_true_sizes(wire, workers):
    model, sampler, seen = smooth(), BatchSampler(101, 8), []
    data = TensorDataset(*batch(0, 101), torch.arange(101))
    opt, loader = (
        tuned(model, sampler=sampler, total_samples=202),
        DataLoader(data, batch_sampler=sampler, num_workers=workers),
    )
    while not opt.done:
        for x, y, indices in loader:
            wire.forced = {"next_batch_size": 8 if len(seen) < 3 else 32}
            one_step(model, opt, x, y)
            seen.append(indices.tolist())
    assert [line["batch_size"] for line in wire.lines] == [len(indices) for indices in seen]
    assert [len(indices) for indices in seen[-4:]] == [32, 32, 32, 5] and len(loader) == 4
    order = list(itertools.chain(*seen))
    assert sorted(order[:101]) == sorted(order[101:]) == list(range(101)) and order[:101] != order[101:]
    assert wire.lines[0]["population"] == 101 and "fixed_batch" not in wire.lines[0]


def test_a_short_last_batch_does_not_become_the_size(wire):
    model, sampler, (x, y) = smooth(), BatchSampler(20, 8), batch(0, 20)
    opt = tuned(model, sampler=sampler)
    for indices in itertools.chain(sampler, sampler):
        one_step(model, opt, x[indices], y[indices])
    assert [line["batch_size"] for line in wire.lines] == [8, 8, 4] * 2
    assert [len(indices) for indices in BatchSampler(20, 8, drop_last=True)] == [8, 8]


def test_a_batch_that_does_not_fit_is_not_tried_again(tmp_path):
    model, sampler, (x, y), sizes = smooth(), BatchSampler(4000, 2), batch(0, 4000), []
    opt = tuned(model, sampler=sampler, total_samples=4000, log=tmp_path / "run.jsonl")
    with pytest.raises(RuntimeError, match="no smaller size"):
        opt.refuse_batch()
    for indices in sampler:
        sizes.append(len(indices))
        if len(indices) > 4:
            opt.refuse_batch()
        else:
            one_step(model, opt, x[indices], y[indices])
    (refused,) = [size for size in sizes if size > 4]
    at = sizes.index(refused)
    opt.close()
    assert sizes[at + 1] == sizes[at - 1]
    assert logged_steps(tmp_path / "run.jsonl")[at]["observation"]["refused_batch"] == refused


@pytest.mark.parametrize("stop_at", [1, 2, 5, 18, 19])
@pytest.mark.parametrize("optimizer", ["momentum", "adamw", "pair"])
def test_a_resumed_run_equals_the_unbroken_one(wire, optimizer, stop_at):
    """A step has two passes, so an odd stop is in mid-accumulation."""
    x, y = batch(0, 96)

    def run(start, end, saved=None):
        model, sampler = stateful(), BatchSampler(96, 4)
        opt = tuned(model, optimizer, sampler=sampler, total_steps=40)
        if saved:
            model.load_state_dict(saved["model"])
            opt.load_state_dict(saved["opt"])
            torch.set_rng_state(saved["random"])
        batches = itertools.chain.from_iterable(itertools.repeat(sampler))
        for k, indices in zip(range(start, end), batches, strict=False):
            wire.forced = {"measure": EVERYTHING, "next_batch_size": 8 if k < 8 else 16}
            (mse_loss(model(x[indices]), y[indices]) / 2).backward()
            if k % 2:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
                opt.step()
                opt.zero_grad()
        return through_a_file({"model": model.state_dict(), "opt": opt.state_dict(), "random": torch.get_rng_state()})

    wire.forced = {"measure": EVERYTHING}
    want, lines = run(0, 30), wire.lines
    got = run(stop_at, 30, run(0, stop_at))
    assert wire.lines == lines[stop_at // 2 :]
    assert torch.equal(flat(got["model"].values()), flat(want["model"].values()))


def test_plain_and_wrapped_optimizers_read_each_others_state():
    model = smooth()
    plain, wrapped = OPTIMIZERS["adamw"](model.parameters()), tuned(model, "adamw")
    train(model, plain, 3)
    wrapped.load_state_dict(through_a_file(plain.state_dict()))
    train(model, wrapped, 2)
    plain.load_state_dict(through_a_file(wrapped.state_dict()))
    assert plain.state[model[0].weight]["step"] == 5


@pytest.mark.parametrize(
    ("damage", "error", "cause"),
    [
        (lambda own: own.update(chain=own["chain"][:200]), PipeError, "cut off"),
        (lambda own: own.update(format=3), ValueError, "format 3"),
        (lambda own: own.pop("progress"), ValueError, "damaged"),
        (lambda own: own["origin"].update({"#0": torch.ones(2, 2)}), ValueError, "other shapes"),
    ],
)
def test_damaged_state_is_refused_and_changes_nothing(damage, error, cause):
    model = smooth()
    want, model = train(model, tuned(model, "adamw"), 8), smooth()
    opt = tuned(model, "adamw")
    train(model, opt, 2)
    state = through_a_file(opt.state_dict())
    train(model, opt, range(2, 5))
    damage(state["estune"])
    with pytest.raises(error, match=cause):
        opt.load_state_dict(state)
    assert torch.equal(train(model, opt, range(5, 8)), want)
