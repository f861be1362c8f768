"""The files in testdata/format1 are what the release at 70002df saved. They are never written again."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from support import EVERYTHING, PLAIN, assert_same_lines, batch, logged_steps, stateful, tuned
from torch.nn.functional import mse_loss

from estune.torch import BatchSampler

FOLDER = Path(__file__).with_name("testdata") / "format1"
# The optimizer, the mode, and the passes made. A step has two, so an odd number is in mid-accumulation.
RUNS = [("adamw", "auto", 60), ("adamw", "auto", 61), ("momentum", "auto", 61), ("momentum", "guard", 60)]
X, Y = batch(0, 96)


class Run:
    def __init__(self, optimizer, mode, **options):
        self.model, self.sampler = stateful(), BatchSampler(96, 8)
        self.opt = tuned(self.model, optimizer, mode=mode, sampler=self.sampler, total_steps=150, **options)
        self.batches = itertools.chain.from_iterable(itertools.repeat(self.sampler))

    def make_passes(self, start, end):
        for k, indices in zip(range(start, end), self.batches, strict=False):
            (mse_loss(self.model(X[indices].double()), Y[indices].double()) / 2).backward()
            if k % 2:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), 2.0)
                self.opt.step()
                self.opt.zero_grad()

    def loss(self):
        return mse_loss(self.model.eval()(X.double()), Y.double()).item()


@pytest.mark.parametrize(("optimizer", "mode", "passes"), RUNS)
def test_a_released_state_resumes_and_trains_on(wire, tmp_path, optimizer, mode, passes):
    saved = torch.load(FOLDER / f"{optimizer}-{mode}-{passes}.pt", weights_only=True)
    run = Run(optimizer, mode, log=tmp_path / "run.jsonl", config=PLAIN)  # That release did not average.
    run.model.load_state_dict(saved["model"])
    run.opt.load_state_dict(saved["opt"])
    torch.set_rng_state(saved["random"])
    assert run.opt.signals().items() >= {name: saved["signals"][name] for name in ("L", "loss_mean")}.items()

    wire.forced = {"measure": EVERYTHING}
    run.make_passes(passes, 62)
    assert "probe" in wire.lines[0] and not wire.events("not loaded")
    assert saved["next_step"] / 4 < run.opt.step_size < 4 * saved["next_step"]

    wire.forced = {}
    run.make_passes(62, 300)
    assert run.opt.done and run.loss() < 1.2 * saved["final_loss"]

    # That release worked the clipping into its line. The chain now does, before it logs the observation.
    run.opt.close()
    observed, want = logged_steps(tmp_path / "run.jsonl")[0]["observation"], saved["next_line"] | {"can_go_back": True}
    assert observed.pop("can_average", False) == (mode == "auto")
    observed["optimizer"] = {name: value for name, value in observed["optimizer"].items() if value}
    assert_same_lines([observed], [want])


def test_a_released_state_goes_on_averaged_by_default(wire):
    saved, run = torch.load(FOLDER / "momentum-auto-61.pt", weights_only=True), Run("momentum", "auto")
    run.model.load_state_dict(saved["model"])
    run.opt.load_state_dict(saved["opt"])
    run.make_passes(61, 300)
    assert "average" in wire.replies[-1] and run.loss() < 1.2 * saved["final_loss"]


def test_what_format_1_had_said_and_the_sizes_that_had_fitted_move_to_the_chain(wire):
    state, run = torch.load(FOLDER / "adamw-auto-60.pt", weights_only=True)["opt"], Run("adamw", "auto")
    state["estune"]["progress"]["asked"] = [16, 24, 64]
    state["estune"]["said"] = ["it was said"]
    run.opt.load_state_dict(state)
    assert run.opt.next_batch_size == 64
    run.opt.refuse_batch()
    saved = run.opt.state_dict()["estune"]
    assert (run.opt.next_batch_size, run.sampler.batch_size, saved["format"]) == (24, 12, 2)
    assert json.loads(saved["chain"])["chain"]["progress"]["said"] == ["it was said"]
