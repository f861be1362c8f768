"""Large tables with sparse gradients."""

import pytest
import torch
from support import EVERYTHING, flat, near
from test_growth_and_resume import through_a_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from estune.torch import wrap

ROWS = 1 << 17
OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params),
    "momentum": lambda params: torch.optim.SGD(params, momentum=0.5),
    "sparse adam": torch.optim.SparseAdam,
}


def table():
    torch.manual_seed(0)
    return nn.Embedding(ROWS, 4, sparse=True)


def rows(k):
    return torch.randint(40, (16,), generator=torch.Generator().manual_seed(k)) * 3001


def loss_of(vectors):
    return vectors.sin().square().mean()


def step(model, opt, k):
    opt.zero_grad()
    loss_of(model(rows(k))).backward()
    opt.step()


def dense_gradient(weights, k):
    return torch.func.grad(lambda w: loss_of(w.view(ROWS, 4)[rows(k)]))(weights)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_measurement_against_dense_ones_across_a_resume_and_an_edit(wire, optimizer):
    wire.forced, model = {"measure": EVERYTHING, "step_size": 0.3}, table()
    opt = wrap(OPTIMIZERS[optimizer](model.parameters()))
    start = previous = flat([model.weight])
    for k in range(7):
        if k == 3:
            opt.load_state_dict(through_a_file(opt.state_dict()))
        if k == 5:
            nn.init.zeros_(model.weight[1:9])
        now = flat([model.weight])
        step(model, opt, k)
        line = wire.lines[-1]
        assert [line["distance_sq"], line["weight_norm_sq"]] == near(torch.stack([now - start, now]).square().sum(1))
        if k not in (0, 5):
            d, old, new = now - previous, dense_gradient(previous, k - 1), dense_gradient(previous, k)
            terms = [(dense_gradient(now, k) - new) @ d, d @ d, old @ new, (old - new).square().sum()]
            assert list(line["probe"].values()) == near(torch.stack(terms), 1e-7)
        previous = now


def test_going_back_restores_rows_that_were_copied_at_different_times(wire):
    model = table()
    opt = wrap(torch.optim.SparseAdam(model.parameters()))
    for k in range(9):
        wire.forced = {"step_size": 0.1} | ({"keep": True} if k % 2 == 0 and k < 7 else {})
        if k == 6:
            want = flat([model.weight, opt.state[model.weight]["exp_avg"]])
        step(model, opt, k)
    wire.forced = {"go_back": True, "skip": True}
    step(model, opt, 9)
    assert torch.equal(flat([model.weight, opt.state[model.weight]["exp_avg"]]), want)


class WholeTables(TorchDispatchMode):
    """Lists the operations that make or fill a dense tensor of the table's size."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not result.is_sparse and result.numel() >= 4 * ROWS:
            is_new = not (
                torch.is_tensor(args[0]) and args[0].layout == result.layout and args[0].data_ptr() == result.data_ptr()
            )
            self.found += [func] if is_new or func is torch.ops.aten.copy_.default else []
        return result


@pytest.mark.parametrize("optimizer", ["sgd", "sparse adam"])
def test_after_the_first_steps_nothing_goes_over_the_whole_table(wire, optimizer):
    wire.forced, model = {"measure": EVERYTHING, "step_size": 0.1, "keep": True}, table()
    opt = wrap(OPTIMIZERS[optimizer](model.parameters()))
    with WholeTables() as first:
        for k in range(3):
            step(model, opt, k)
    with WholeTables() as later:
        step(model, opt, 3)
    assert first.found and not later.found and "probe" in wire.lines[-1]
