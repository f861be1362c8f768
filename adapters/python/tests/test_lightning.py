import pickle

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning_jobs import QUIET, Regression, fit, trainer_with
from support import flat
from torch.utils.checkpoint import checkpoint
from trainers import (
    ROWS,
    applied_rates,
    assert_measured,
    double_precision,  # noqa: F401
    latest,
    logged,
    mlflow_series,
    run_page,
    tensorboard_series,
)

from estune.lightning import Tune

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:.*LeafSpec")


def tune(**options):
    return Tune(log="run.jsonl", **options)


def test_the_manuals_example():
    assert run_page("lightning.md")["trainer"].callback_metrics["val_loss"] < 0.3


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_batch_grows_and_the_run_keeps_its_shape(accumulation, tmp_path):
    saver = ModelCheckpoint("saved", save_top_k=-1)
    module = Regression(4 // accumulation)
    fit(tune(), saver, module=module, max_epochs=6, accumulate_grad_batches=accumulation, enable_checkpointing=True)
    steps = logged()
    assert module.rows == list(range(ROWS)) * 6 and len(list(tmp_path.glob("saved/*"))) == 6
    assert steps[0]["batch_size"] == 4 and max(step["batch_size"] for step in steps) >= 8
    assert sum(step["batch_size"] for step in steps) == 6 * ROWS
    assert len(module.validations) == 6 and module.validations[-1] < 1.3
    assert [event["test_loss"] for event in logged("eval")] == module.validations
    assert_measured()


class Faulty(Regression):
    def training_step(self, batch, index):
        return super().training_step(batch, index) * (torch.nan if index == 1 else 1)


def test_trackers_get_the_true_rate_the_signals_and_the_events(tmp_path):
    loggers = [TensorBoardLogger("board", default_hp_metric=False), MLFlowLogger(save_dir=str(tmp_path / "mlruns"))]
    trainer = trainer_with(LearningRateMonitor(), tune(), max_epochs=6, logger=loggers, log_every_n_steps=10)
    with applied_rates(lambda: trainer.global_step) as rates:
        trainer.fit(Faulty())
    assert trainer.progress_bar_metrics["step_size"] == latest(rates, 378)[1]
    for series in tensorboard_series("board"), mlflow_series():
        assert {name for name in series if name.startswith("lr-")} == {"lr-AdamW/pg1", "lr-AdamW/pg2"}
        for group in 0, 1:  # The monitor looks before each step.
            want = {step: latest(rates, step - 1)[group] for step in range(9, 378, 10)}
            assert series[f"lr-AdamW/pg{group + 1}"] == pytest.approx(want, rel=1e-6)
        assert series["estune/step_size"][99] == pytest.approx(latest(rates, 99)[1], rel=1e-6)
        assert series["estune/L"][249] > 0 and series["estune/noise_scale"][249] > 0
        assert sum(series["estune/event/skip"].values()) == len(logged("skip")) == 6


def test_monitoring_changes_nothing():
    arguments = {"max_epochs": 2, "gradient_clip_val": 1.0}
    module = fit(tune(mode="monitor"), LearningRateMonitor(), logger=CSVLogger("csv"), **arguments)
    assert torch.equal(flat(module.parameters()), flat(fit(**arguments).parameters()))
    assert_measured()


def test_resuming_is_exact_also_between_merged_steps():
    trainer = trainer_with(
        Tune(), ModelCheckpoint("saved", "{step}", save_top_k=-1), max_epochs=6, enable_checkpointing=True
    )
    with applied_rates(lambda: trainer.global_step + 1) as rates:
        trainer.fit(whole := Regression())
    for step in 63, next(step for step in range(126, 378, 63) if step not in rates):
        resumed = fit(Tune(), max_epochs=6, resume=f"saved/step={step}.ckpt")
        assert torch.equal(flat(resumed.parameters()), flat(whole.parameters())), step


def test_a_checkpoint_saved_after_an_early_end_resumes_exactly():
    stop = LambdaCallback(
        on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", trainer.current_epoch == 2)
    )
    trainer = trainer_with(Tune(), stop, max_epochs=5)
    trainer.fit(Regression())
    trainer.save_checkpoint("stopped.ckpt")
    resumed = fit(Tune(), max_epochs=5, resume="stopped.ckpt")
    assert len(resumed.rows) == 2 * ROWS
    assert torch.equal(flat(resumed.parameters()), flat(fit(Tune(), max_epochs=5).parameters()))


@pytest.mark.filterwarnings("ignore:`max_epochs` was not set")
@pytest.mark.parametrize("epochs", [-1, None])
def test_early_stopping_with_no_stated_length(epochs):
    module = fit(tune(), EarlyStopping("val_loss", 0.05, patience=2), max_epochs=epochs)
    assert len(logged("unknown_length")) == 1
    assert len(module.validations) < 20 and min(module.validations) < 1.5


def test_a_second_fit_is_tuned_over_the_steps_that_are_left():
    callback, module = tune(merge_steps=False), Regression()
    trainer = trainer_with(callback, max_epochs=3)
    trainer.fit(module)
    trainer.fit_loop.max_epochs = 4
    trainer.fit(module)
    steps = logged()[189:]
    assert [step["step"] for step in steps] == list(range(1, 64))
    assert steps[-1]["step_size"] < max(step["step_size"] for step in steps) / 5
    assert isinstance(pickle.loads(pickle.dumps(callback)), Tune)  # As ddp_spawn does.


class Checkpointed(Regression):
    def forward(self, x):
        return checkpoint(self.net, x, use_reentrant=False)


class Manual(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, index))
        self.optimizers().step()


def scaler():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**20))


VARIANTS = {
    "bf16 and clipping": lambda: {"precision": "bf16-mixed", "gradient_clip_val": 1.0},
    "a scaler and clipping": lambda: {"plugins": [scaler()], "gradient_clip_val": 1.0},
    "checkpointing": lambda: {"module": Checkpointed()},
    "compiled": lambda: {"module": torch.compile(Regression(), backend="aot_eager")},
    "manual": lambda: {"module": Manual()},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_module_has_a_cap_and_sees_each_batch_once(variant):
    module = fit(tune(), max_epochs=2, **VARIANTS[variant]())
    assert module.rows == list(range(ROWS)) * 2 and module.validations[-1] < 1.5
    assert_measured()


def test_a_step_that_returns_no_loss_is_passed_over():
    class Skipping(Regression):
        def training_step(self, batch, index):
            return super().training_step(batch, index) if index % 5 else None

    assert fit(tune(), module=Skipping(), max_epochs=2).validations[-1] < 1.5
    assert sum(step["batch_size"] for step in logged()) == 2 * (ROWS - 13 * 4)


def test_lightning_under_its_other_name():
    import pytorch_lightning

    class Module(pytorch_lightning.LightningModule):
        def training_step(self, batch, index):
            return self.inner.training_step(batch, index)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    module = Module()
    module.inner = Regression()
    pytorch_lightning.Trainer(callbacks=[tune()], max_epochs=1, **QUIET).fit(module, module.inner.train_dataloader())
    assert logged()[-1]["samples"] == ROWS
    assert_measured()


def test_several_optimizers_are_refused():
    class Two(Manual):
        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[at].parameters()) for at in (0, 3)]

    with pytest.raises(ValueError, match=r"one optimizer, not 2.*estune\.torch\.wrap"):
        fit(Tune(), module=Two(), max_steps=2)
