"""Growth by merging the loop's steps, against a loop that takes the larger batch itself."""

import pytest
import torch
from support import EVERYTHING, PLAIN, assert_same_lines, batch, flat, near, one_step, smooth, train, tuned
from test_growth_and_resume import through_a_file
from torch import nn
from torch.nn.functional import mse_loss

GROWN = {"measure": EVERYTHING, "step_size": 0.02, "next_batch_size": 48}


@pytest.mark.parametrize("sizes", [[16, 16, 16], [16, 16, 5]])
@pytest.mark.parametrize("optimizer", ["momentum", "adamw", "rmsprop"])
def test_merged_steps_equal_micro_batches(wire, optimizer, sizes):
    wire.forced, runs = GROWN, []
    for merges in False, True:
        model = smooth()
        opt = tuned(model, optimizer, batch_size=16, grow=True, merge_steps=merges)
        train(model, opt, 1)
        model.zero_grad()
        for k in range(1, 4):
            for x, y in zip(*(half.split(sizes) for half in batch(k, sum(sizes))), strict=True):
                opt.count(len(x))
                (mse_loss(model(x), y) * (1 if merges else len(x) / sum(sizes))).backward()
                if merges:
                    opt.step()
                    model.zero_grad(set_to_none=False)
            if not merges:
                opt.step()
                model.zero_grad()
        runs.append((flat(model.parameters()), wire.lines))
    (want, lines), (got, merged) = runs
    for line in lines[1:]:
        del line["probe"]["cross"], line["probe"]["difference_sq"]
    assert_same_lines(merged, lines)
    assert got.tolist() == near(want) and merged[-1]["parts"] == 3


def test_what_is_left_over_is_applied_at_the_end_or_by_flush(wire):
    wire.forced = GROWN
    model = smooth()
    opt = tuned(model, batch_size=16, total_steps=6, merge_steps=True, config=PLAIN)
    want = train(model, opt, 6)
    assert [line["batch_size"] for line in wire.lines] == [16, 48, 32] and opt.done
    model = smooth()
    opt = tuned(model, batch_size=16, merge_steps=True, config=PLAIN)
    assert not torch.equal(train(model, opt, 6), want)
    opt.flush()
    opt.flush()
    assert torch.equal(flat(model.parameters()), want) and len(wire.lines) == 3


@pytest.mark.parametrize("stop_at", [4, 5, 6])
def test_a_clipped_and_scaled_run_resumes_in_mid_merge(wire, stop_at):
    torch.set_default_dtype(torch.float32)
    wire.forced = GROWN

    def run(stop_at, scale):
        model, scaler = smooth(), torch.amp.GradScaler("cpu", scale, growth_interval=2, enabled=scale > 1)
        opt = tuned(model, "adamw", batch_size=16, merge_steps=True)
        for k in range(10):
            if k == stop_at:
                saved, opt = through_a_file(opt.state_dict()), tuned(model, "adamw", batch_size=16, merge_steps=True)
                opt.load_state_dict(saved)
            model.zero_grad()
            scaler.scale(mse_loss(model(batch(k)[0]), batch(k)[1])).backward()
            scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(opt)
            scaler.update()
        return flat(model.parameters()), wire.lines[-1]

    (want, line), (got, resumed) = run(None, 1), run(stop_at, 64)
    assert torch.equal(got, want) and 0 < line["raw"]["clipping"] < 0.5 and "probe" in line
    assert_same_lines([resumed], [line])


def test_the_batch_grows_by_itself_and_metrics_show_it():
    model = smooth()
    opt = tuned(model, "adamw", batch_size=2, total_steps=1000, merge_steps=True, config={"without": ["regime"]})
    for k in range(1000):
        one_step(model, opt, *batch(k, 2))
    metrics, (x, y) = opt.metrics(), batch(9999, 1000)
    assert metrics["batch_size"] > 2 and metrics["step_size"] == opt.step_size and "regime" not in opt.signals()
    assert {type(value) for value in metrics.values()} == {float} and mse_loss(model(x), y) < 0.4
