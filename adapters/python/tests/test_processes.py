"""The child process, and runs of several processes."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import ranks
import sharded
import torch
from support import assert_same_lines, batch, flat, near, smooth, train, tuned

from estune import Pipe, PipeError

ROOT = Path(__file__).parents[3]
posix = pytest.mark.skipif(os.name != "posix", reason="it needs fork and signals")


@posix
def test_the_child_ends_with_a_killed_parent_whose_fork_lives_on():
    # The fork lets go of standard error, so that stream ends when the parent and the child have.
    script = """
import estune, os, signal, sys
pipe = estune.Pipe()
if os.fork() == 0:
    os.close(2)
    sys.stdin.read()
else:
    os.kill(os.getpid(), signal.SIGKILL)
"""
    keep_open, release = os.pipe()
    try:
        parent = subprocess.run([sys.executable, "-c", script], stdin=keep_open, stderr=subprocess.PIPE, timeout=60)
    finally:
        os.close(release)
        os.close(keep_open)
    assert (parent.returncode, parent.stderr) == (-signal.SIGKILL, b"")


@posix
def test_the_child_outlasts_the_signals_that_ask_for_a_checkpoint():
    with Pipe() as pipe:
        os.kill(pipe.pid, signal.SIGINT)
        os.kill(pipe.pid, signal.SIGTERM)
        assert "state" in pipe.ask({"command": "save"})
    with pytest.raises(PipeError, match="closed"):
        pipe.ask({"command": "status"})


def test_replies_stay_in_order_after_an_interruption():
    with Pipe() as pipe:
        with mock.patch.object(pipe, "_replies") as replies, pytest.raises(KeyboardInterrupt):
            replies.read.side_effect = KeyboardInterrupt
            pipe.ask({"loss": 1, "batch_size": 1, "grad_norm_sq": 1})
        assert "state" in pipe.ask({"command": "save"}) and pipe.ask({"command": "status"})["step"] == 1


@posix
def test_a_dead_child_stops_the_step_but_not_the_checkpoint():
    model = smooth()
    opt = tuned(model, "adamw")
    before = train(model, opt, 3)
    os.kill(opt._run.chain._pipe.pid, signal.SIGKILL)
    with pytest.raises(PipeError, match="has ended"):
        train(model, opt, 1)
    assert torch.equal(train(model, opt, 0), before)
    fresh = tuned(model, "adamw")
    fresh.load_state_dict(opt.state_dict())
    assert fresh.state[model[0].weight]["step"] == 3


def test_the_numpy_example(binary):
    output = subprocess.check_output([sys.executable, ROOT / "cmd/examples/numpy/train.py", binary], text=True)
    loss, of_truth = map(float, re.findall(r"loss ([\d.]+)", output))
    assert loss < 1.03 * of_truth


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_default_dtype(torch.float32)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(encoding="utf-8"), re.DOTALL):
        exec(code, names)
    assert names["loss"] < 0.5


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    children = [
        subprocess.Popen([sys.executable, ranks.__file__, folder, str(rank)], env=os.environ | loopback)
        for rank in (0, 1)
    ]
    try:
        assert [child.wait(timeout=300) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) | {"folder": folder} for rank in (0, 1)]


@posix
@pytest.mark.parametrize("case", ranks.CASES)
def test_two_ranks_decide_as_one_process_with_their_micro_batches(two_ranks, case):
    first, second = (results[case] for results in two_ranks)
    assert first["steps"] == second["steps"] and first["weights"] == second["weights"]
    alone = ranks.run(case, None)
    for line in alone["lines"]:  # Ranks have parts for their noise, and spare themselves the probe's estimate of it.
        line.get("probe", {}).pop("cross", None)
        line.get("probe", {}).pop("difference_sq", None)
    assert_same_lines(first["lines"], alone["lines"], 1e-6)
    assert first["steps"] == near(alone["steps"], 1e-6) and first["weights"] == near(alone["weights"], 1e-6)
    assert any("probe" in line and "parts" in line for line in first["lines"])


@posix
def test_ranks_share_the_data_and_the_first_ranks_failure(two_ranks):
    first, second = two_ranks
    assert len(first["epoch"]) == len(second["epoch"]) == 10 and len({*first["epoch"], *second["epoch"]}) == 20
    assert "unknown mode" in first["error"] and "first rank" in second["error"]


@posix
def test_ranks_refuse_a_batch_together(two_ranks):
    first, second = (results["sizes"] for results in two_ranks)
    assert first == second and first[-10] > 1 and first[-9:] == [1] * 9


@posix
def test_an_optimizer_wrapped_before_the_process_group_keeps_the_ranks_equal(two_ranks):
    first, second = (results["early"] for results in two_ranks)
    assert first == second != flat(smooth().parameters()).tolist()


@posix
def test_accelerate_deals_every_sample_once(two_ranks):
    first, second = (results["accelerate"] for results in two_ranks)
    assert sorted(first["seen"] + second["seen"]) == list(range(256)) and first["samples"] == 256


@posix
@pytest.mark.parametrize("case", sharded.CASES)
def test_two_ranks_with_shards_decide_as_one_process(two_ranks, case, tmp_path):
    first, second = (results["sharded"][case] for results in two_ranks)
    assert first["steps"] == second["steps"] and first["weights"] == second["weights"]
    alone = sharded.run(case, None, tmp_path)
    assert first["steps"] == near(alone["steps"], 1e-5) and first["weights"] == near(alone["weights"], 1e-5)
    assert first["signals"]["L"] == near(alone["signals"]["L"], 1e-5)
    assert first["signals"].get("recoveries", 0) == ("collapse" in case)
    if "resumed" in case:
        resumed = sharded.run(case, None, two_ranks[0]["folder"], is_resuming=True)
        assert resumed["weights"] == near(first["weights"], 1e-5) and len(resumed["steps"]) < len(first["steps"])


@posix
def test_the_copies_are_sharded_as_the_weights_are(two_ranks):
    first, second = (results["sharded"]["adamw"]["copied"] for results in two_ranks)
    assert first + second == sum(p.numel() for p in sharded.network().parameters()) > first


@posix
def test_lightnings_ddp_runs_each_training_step_once_and_deals_every_sample_once(two_ranks):
    first, second = (results["lightning"] for results in two_ranks)
    assert sorted(first["seen"] + second["seen"]) == sorted(batch(0, 64)[1].ravel().tolist()) and first["probes"] == 3
