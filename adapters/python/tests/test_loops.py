"""Ordinary loops, and the things that trainers do to an optimizer."""

import copy
import logging
import threading

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import EVERYTHING, assert_same_lines, batch, flat, gradient, near, one_step, smooth, stateful, train, tuned
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.nn.functional import mse_loss
from torch.optim import SGD, AdamW, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from estune.torch import BatchSampler, wrap

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class Module(lightning.LightningModule):
    def __init__(self, **options):
        super().__init__()
        self.net, self.options, self.rows, self.validations = smooth(), options, 0, 0
        self.seen = []

    def training_step(self, pair, _):
        self.rows += len(pair[0])
        self.seen += pair[1].ravel().tolist()
        return mse_loss(self.net(pair[0]).float(), pair[1].float())

    def validation_step(self, *_):
        self.validations += 1

    def configure_optimizers(self):
        return wrap(AdamW(self.parameters()), **self.options)

    def fit(self, loader, **options):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, **quiet, **options)
        trainer.fit(self, loader, DataLoader(TensorDataset(*batch(0)), 16))
        return self


def test_lightning_clips_under_mixed_precision_and_sees_each_batch_once(wire):
    torch.set_default_dtype(torch.float32)
    wire.forced = {"measure": ["probe"]}
    options = {"precision": "bf16-mixed", "gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
    assert Module().fit(DataLoader(TensorDataset(*batch(0, 256)), 16), max_epochs=1, **options).rows == 256
    assert all("probe" in line and line["raw"]["clipping"] < 1 for line in wire.lines[1:]) and len(wire.lines) == 8


def test_lightning_validates_while_the_batch_grows(wire):
    wire.forced, data, sampler = {"next_batch_size": 16}, TensorDataset(*batch(0, 64)), BatchSampler(64, 4)
    module = Module(sampler=sampler, total_samples=192).fit(DataLoader(data, batch_sampler=sampler), max_epochs=3)
    assert (module.validations, module.rows) == (3, 192)
    assert [line["batch_size"] for line in wire.lines] == [4, *[16] * 11, 12]


@pytest.mark.parametrize("way", ["proxy", "sum", "mean"])
def test_every_way_to_use_a_scaler(wire, way):
    torch.set_default_dtype(torch.float32)
    wire.forced, model = {"measure": EVERYTHING}, smooth()
    train(model, tuned(model), 5)
    want, model, scaler = wire.lines, smooth(), torch.amp.GradScaler("cpu")
    opt = tuned(model)
    if way == "proxy":
        opt = lightning.Fabric(accelerator="cpu").setup(model, opt)[1]
    for x, y in map(batch, range(5)):
        opt.zero_grad()
        errors = (model(x) - y).square()
        scaled = scaler.scale(errors[:8].sum() / 16) + scaler.scale(errors[8:].sum() / 16)
        (scaled if way == "sum" else scaler.scale(errors).mean()).backward()
        scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
    assert_same_lines(wire.lines, want, 1e-2)
    assert opt.step_size == wire.steps()[-1] > 0


@pytest.mark.parametrize("zeroes_the_model", [False, True])
def test_a_run_whose_scaler_skips_every_step_goes_back(zeroes_the_model):
    torch.set_default_dtype(torch.float32)
    model, scaler = smooth(), torch.amp.GradScaler("cpu", growth_interval=10)
    opt = tuned(model, total_steps=200)
    for k in range(200):
        if k == 100:
            model[0].weight.data.fill_(float("nan"))
        (model if zeroes_the_model else opt).zero_grad()
        scaler.scale(mse_loss(model(batch(k)[0]), batch(k)[1])).backward()
        scaler.step(opt)
        scaler.update()
    assert opt.signals()["recoveries"] == 1 and mse_loss(model(batch(0)[0]), batch(0)[1]) < 1


def test_groups_that_are_empty_or_replaced(wire):
    model, other = smooth(), smooth()
    want = train(model, wrap(AdamW(model.parameters(), lr=0.001)), 20)
    opt = wrap(AdamW([{"params": [], "lr": 1.0}, {"params": smooth().parameters()}], lr=0.001))
    opt.param_groups[1]["params"] = list(other.parameters())
    assert torch.equal(train(other, opt, 20), want)


def test_a_model_that_changes_type_after_wrap():
    model = smooth()
    want, model = train(model, tuned(model, "adamw"), 20), smooth()
    weights, opt = copy.deepcopy(model.state_dict()), tuned(model.float(), "adamw")
    model.double().load_state_dict(weights)
    assert torch.equal(train(model, opt, 20), want)


def test_calls_in_any_order_that_a_plain_optimizer_allows():
    def run(make):
        model = smooth()
        opt = make(SGD(model.parameters(), lr=0.1, momentum=0.5))
        opt.step()
        opt.load_state_dict(opt.state_dict())
        train(model, opt, 3)
        opt.step()
        opt.zero_grad(set_to_none=False)
        opt.step()
        return train(model, opt, 3)

    assert torch.equal(run(lambda inner: wrap(inner, mode="monitor")), run(lambda inner: inner))


@pytest.mark.parametrize("saved_at", [None, 0, 7])
@pytest.mark.parametrize("optimizer", ["adamw", "rmsprop"])
def test_any_state_loads_into_a_used_optimizer_as_into_a_new_one(optimizer, saved_at):
    model = smooth()
    opt = tuned(model, optimizer, total_steps=60)
    train(model, opt, saved_at or 0)
    weights, state = copy.deepcopy((model.state_dict(), (opt.wrapped if saved_at is None else opt).state_dict()))
    want = train(model, opt, 53)
    mse_loss(model(batch(0)[0]), batch(0)[1]).backward()
    model.load_state_dict(weights)
    opt.load_state_dict(state)
    assert torch.equal(train(model, opt, 53), want)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "pair"])
def test_a_distributed_checkpoint_resumes_exactly(wire, optimizer, tmp_path):
    wire.forced, model, other = {"measure": EVERYTHING}, smooth(), smooth()
    opt, resumed = (tuned(one, optimizer, total_steps=40) for one in (model, other))
    train(model, opt, 20)
    dcp.save(get_optimizer_state_dict(model, opt), checkpoint_id=tmp_path)
    other.load_state_dict(model.state_dict())
    dcp.load(state := get_optimizer_state_dict(other, resumed), checkpoint_id=tmp_path)
    set_optimizer_state_dict(other, resumed, state)
    assert torch.equal(train(other, resumed, range(20, 40)), train(model, opt, range(20, 40)))
    assert not any("estune" in name for state in resumed.state.values() for name in state)


@pytest.mark.parametrize("move", ["sharpness", "clamp", "lookahead"])
def test_weights_that_move_outside_the_optimizer(wire, move):
    wire.forced, model = {"measure": ["probe"], "step_size": 0.05}, smooth()
    opt, before, slow = tuned(model), None, flat(model.parameters())
    for k in range(5):
        (x, y), now = batch(k), flat(model.parameters())
        opt.zero_grad()
        mse_loss(model(x), y).backward()
        if move == "sharpness":
            nn.utils.vector_to_parameters(now + flat(p.grad for p in model.parameters()) / 10, model.parameters())
            opt.zero_grad()
            mse_loss(model(x), y).backward()
            nn.utils.vector_to_parameters(now.clone(), model.parameters())
        opt.step()
        if move != "sharpness":
            after = flat(model.parameters())
            slow = after.clamp(-0.3, 0.3) if move == "clamp" else (slow + after) / 2
            nn.utils.vector_to_parameters(slow.clone(), model.parameters())
        if before is not None:
            d, probe = now - before, wire.lines[-1]["probe"]
            assert probe["curvature"] == near((gradient(model, x, y, now) - gradient(model, x, y, before)) @ d, 1e-7)
            assert probe["step_norm_sq"] == near(d @ d)
        before = now


def test_two_optimizers_on_one_model_each_probe_their_part(wire):
    wire.forced, model = {"measure": ["probe"], "step_size": 0.05}, smooth()
    first, second, before = tuned(model[0]), tuned(model[2]), None
    for x, y in map(batch, range(3)):
        now = flat(model.parameters())
        model.zero_grad()
        mse_loss(model(x), y).backward()
        first.step()
        at = flat(model.parameters())
        second.step()
        if before is not None:
            behind = torch.cat([at[:30], before[30:]])
            change = gradient(model, x, y, at) - gradient(model, x, y, behind)
            assert wire.lines[-1]["probe"]["curvature"] == near(change @ (at - behind), 1e-7)
            assert "probe" in wire.lines[-2]
        before = now


class OverFrozen(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 4, batch_first=True), 1)
        self.encoder.eval().requires_grad_(False)
        self.head = nn.Linear(2, 1)

    def forward(self, x):
        padding = torch.tensor([False, True]).expand(len(x), 2)
        return self.head(self.encoder(x.view(-1, 2, 2), src_key_padding_mask=padding).mean(1))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_monitoring_leaves_a_fast_path_and_a_device_context_alone(wire):
    wire.forced, model, twin = {"measure": EVERYTHING}, OverFrozen(), OverFrozen()
    opt, plain = tuned(model, mode="monitor"), SGD(twin.parameters(), lr=0.03)
    for one, optimizer in (model, opt), (twin, plain):
        train(one, optimizer, 3)
        with torch.device("cpu"):
            train(one, optimizer, 3)
    assert torch.equal(flat(model.parameters()), flat(twin.parameters()))
    assert not torch.overrides.has_torch_function((torch.ones(1),)) and all("probe" in line for line in wire.lines[1:])


def test_clipping_and_a_scheduler_in_step_hooks_are_as_in_the_loop(wire):
    def run(in_hooks):
        model = smooth()
        opt = tuned(model, mode="guard")
        schedule = lr_scheduler.ExponentialLR(opt, 0.9)

        def clip(*_):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        if in_hooks:
            opt.register_step_pre_hook(clip)
            opt.register_step_post_hook(lambda *_: schedule.step())
        for k in range(8):
            train(model, opt, [k], after=int if in_hooks else clip)
            in_hooks or schedule.step()
        return flat(model.parameters()).tolist(), wire.lines

    wire.forced = {"step_size": 0.01, "measure": EVERYTHING}
    assert run(True) == run(False)


def test_two_trainings_in_two_threads_are_each_as_if_alone():
    models, found = [stateful().eval() for _ in range(3)], {}

    def job(at):
        found[at] = train(models[at], tuned(models[at], "adamw", total_steps=200), 200).tolist()

    job(0)
    threads = [threading.Thread(target=job, args=(at,)) for at in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found[1] == found[2] == found[0]


def warnings(caplog, text):
    return [record for record in caplog.records if record.levelno >= logging.WARNING and text in record.message]


@pytest.mark.parametrize("has_sampler", [False, True])
def test_growth_that_the_loop_does_not_follow(wire, caplog, has_sampler):
    wire.forced, model = {"next_batch_size": 64}, smooth()
    options = {"sampler": BatchSampler(1000, 16)} if has_sampler else {"grow": True, "batch_size": 16}
    train(model, tuned(model, total_steps=80, **options), 80)
    assert {line["batch_size"] for line in wire.lines} == {16} and len(warnings(caplog, "larger batch")) == 1


@pytest.mark.parametrize("mode", ["auto", "guard"])
def test_a_plateau_scheduler_is_followed_or_said_to_have_no_effect(caplog, mode):
    model = smooth()
    opt = tuned(model, mode=mode, total_steps=40)
    schedule = lr_scheduler.ReduceLROnPlateau(opt, patience=0)
    for k in range(4):
        train(model, opt, 10)
        schedule.step(k)
    assert len(warnings(caplog, "ReduceLROnPlateau")) == (mode == "auto")
    assert mode == "auto" or opt.step_size == near(0.03 / 100)


def test_a_smooth_schedule_in_auto_mode_is_no_cause_for_a_warning(caplog):
    model = smooth()
    opt = tuned(model, total_steps=20)
    schedule = lr_scheduler.CosineAnnealingLR(opt, 20)
    for k in range(20):
        one_step(model, opt, *batch(k))
        schedule.step()
    assert not warnings(caplog, "")
