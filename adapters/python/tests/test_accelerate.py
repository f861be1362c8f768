import pytest
import torch
from accelerate import Accelerator
from accelerate_jobs import Job
from support import flat
from torch.nn.functional import mse_loss
from trainers import ROWS, assert_measured, double_precision, logged, network, noisy_rows, run_page  # noqa: F401

from estune.torch import wrap

OPTIONS = {"total_steps": 100, "batch_size": 5, "merge_steps": True}
either_order = pytest.mark.parametrize("wrap_first", [True, False])


def without_accelerate(scaler):
    model, (_, x, y) = network(), noisy_rows()
    opt = wrap(torch.optim.AdamW(model.parameters()), **OPTIONS)
    for k in range(200):
        rows = slice(k % 50 * 5, k % 50 * 5 + 5)
        scaler.scale(mse_loss(model(x[rows]), y[rows]) / 2).backward()
        if k % 2:
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
    return flat(model.parameters())


def test_the_manuals_example():
    assert run_page("accelerate.md")["loss"] < 0.6


@either_order
@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_prepared_run_is_the_plain_loops(wrap_first, is_scaled):
    def scaler():
        return torch.amp.GradScaler("cpu", growth_interval=10, enabled=is_scaled)

    job = Job(wrap_first=wrap_first, accumulation=2, scaler=scaler() if is_scaled else None, log="run.jsonl", **OPTIONS)
    job.train(4)
    assert torch.equal(flat(job.model.parameters()), without_accelerate(scaler()))
    assert is_scaled or sum(step["batch_size"] for step in logged()) == 4 * ROWS
    assert_measured()


@either_order
def test_the_members_are_reachable(wrap_first):
    job = Job(wrap_first=wrap_first, log="run.jsonl", **OPTIONS)
    job.train(2)
    opt = job.optimizer
    assert opt.done and opt.step_size == logged()[-1]["step_size"] == opt.metrics()["step_size"]
    assert opt.signals()["L"] > 0 and opt.step_was_skipped is False
    opt.close()
    with pytest.raises(TypeError, match="wrapped already"):
        wrap(opt)


def test_other_prepared_optimizers_are_as_they_were():
    Job(**OPTIONS)
    first, second = Accelerator(cpu=True).prepare(*(torch.optim.SGD(network().parameters()) for _ in range(2)))
    assert not hasattr(first, "step_size")
    with pytest.raises(TypeError, match="before prepare"):
        wrap([first, second])


def test_the_length_can_be_restated_and_evaluations_are_logged():
    job = Job(log="run.jsonl", **OPTIONS)
    job.train(1)
    job.optimizer.expect_steps(100)
    job.optimizer.log_evaluation(accuracy=0.5)
    for is_over in False, True:
        job.train(1)
        assert job.optimizer.done == is_over and not job.optimizer.stopped
    assert [(event["step"], event["test_accuracy"]) for event in logged("eval")] == [(50, 0.5)]
    with pytest.raises(ValueError, match="0 steps left"):
        job.optimizer.expect_steps(0)
