import copy
import subprocess
import sys
from collections import Counter

import cloudpickle
import pytest
import torch
import transformers
from accelerate.state import GradientState
from support import flat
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
from transformers_jobs import QUIET, Regression, llama, plain, texts, tuned

from estune.transformers import tune


def history(trainer, key):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


def test_the_manuals_example():
    assert run_page("transformers.md")["trainer"].evaluate()["eval_loss"] < 1


def test_the_plain_package_needs_no_trainer():
    code = "import sys, estune.torch; sys.exit(bool({'transformers', 'lightning', 'accelerate'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_batch_grows_and_the_run_keeps_its_shape(accumulation, tmp_path):
    arguments = {"gradient_accumulation_steps": accumulation, "eval_strategy": "epoch", "save_strategy": "epoch"}
    arguments |= {"per_device_train_batch_size": 4 // accumulation, "num_train_epochs": 6}
    trainer = tuned(**arguments)
    trainer.train()
    assert len(list(tmp_path.glob("out/checkpoint-*"))) == 6
    (twin := plain(**arguments)).train()
    steps, losses = logged(), history(trainer, "eval_loss")
    assert trainer.rows == twin.rows and Counter(trainer.rows) == dict.fromkeys(range(ROWS), 6)
    assert steps[0]["batch_size"] == 4 and max(step["batch_size"] for step in steps) >= 8
    assert sum(step["batch_size"] for step in steps) == 6 * ROWS
    assert losses.keys() == history(twin, "eval_loss").keys() and losses[trainer.state.max_steps] < 1.3
    assert [event["test_loss"] for event in logged("eval")] == list(losses.values())
    assert_measured()


def test_trackers_get_the_true_rate_the_signals_and_the_events(capsys):
    trainer = tuned(num_train_epochs=6, logging_steps=10, report_to=["tensorboard", "mlflow"], disable_tqdm=False)
    trainer.train_dataset[7]["labels"] = torch.tensor([torch.nan])
    with applied_rates(lambda: trainer.state.global_step + 1) as rates:
        trainer.train()
    # The rate is 0 from a skipped step to the next update.
    want = {step: latest(rates, step)[0] for step, rate in history(trainer, "learning_rate").items() if rate}
    assert len(want) > 30
    want = dict.fromkeys(range(10, 378, 10), 0) | want
    assert history(trainer, "learning_rate") == want
    printed = capsys.readouterr().out
    assert f"'learning_rate': '{want[100]:.4g}'" in printed and "estune/L" not in printed
    for series, prefix in (tensorboard_series("out"), "train/"), (mlflow_series(), ""):
        assert series[prefix + "learning_rate"] == pytest.approx(want, rel=1e-6)
        assert series[prefix + "estune/L"][250] > 0 and series[prefix + "estune/noise_scale"][250] > 0
        assert sum(series[prefix + "estune/event/skip"].values()) == len(logged("skip")) == 6


def test_monitoring_changes_nothing():
    arguments = {"dropout": 0.2, "num_train_epochs": 1, "learning_rate": 0.02, "warmup_steps": 5, "logging_steps": 1}
    (trainer := tune(plain(**arguments), mode="monitor", log="run.jsonl")).train()
    (twin := plain(**arguments)).train()
    assert torch.equal(flat(trainer.model.parameters()), flat(twin.model.parameters()))
    assert history(trainer, "learning_rate") == history(twin, "learning_rate")
    assert_measured()


def test_resuming_is_exact_also_between_merged_steps():
    arguments = {"dropout": 0.2, "num_train_epochs": 6, "save_strategy": "steps", "save_steps": 21}
    whole = tuned(**arguments)
    with applied_rates(lambda: whole.state.global_step + 1) as rates:
        whole.train()
    for step in 63, next(step for step in range(21, 378, 21) if step not in rates):
        resumed = tuned(log=None, **arguments | {"save_strategy": "no", "output_dir": "again"})
        resumed.train(f"out/checkpoint-{step}")
        assert torch.equal(flat(resumed.model.parameters()), flat(whole.model.parameters())), step


def test_a_plain_runs_checkpoint_is_tuned_over_the_steps_that_are_left():
    plain(max_steps=200, save_strategy="steps", save_steps=140).train()
    tune(plain(max_steps=200), log="run.jsonl", merge_steps=False).train("out/checkpoint-140")
    rates = [step["step_size"] for step in logged()]
    assert len(rates) == 60 and rates[-1] < max(rates) / 5


def test_early_stopping_ends_on_the_best_model():
    stopping = {"callbacks": [transformers.EarlyStoppingCallback(2)]}
    every = {"eval_strategy": "epoch", "save_strategy": "epoch", "metric_for_best_model": "loss"}
    trainer = tuned(num_train_epochs=20, load_best_model_at_end=True, parts=stopping, **every)
    trainer.train()
    assert trainer.state.global_step < trainer.state.max_steps
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric < 1.5


def new_model():
    return Regression(0.2)


def test_each_train_is_a_run_of_its_own():
    GradientState._reset_state()  # What earlier runs leave there cannot be pickled.
    trainer, weights = tuned(max_steps=40, parts={"model": None, "model_init": new_model}), []
    trainer = cloudpickle.loads(cloudpickle.dumps(trainer))  # As a search on Ray does.
    for _ in range(2):
        trainer.train()
        weights.append(flat(trainer.model.parameters()))
    assert torch.equal(*weights) and [step["step"] for step in logged()].count(1) == 2


def test_a_second_train_goes_on_with_the_given_optimizer():
    model = Regression()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    trainer = tuned(max_steps=60, parts={"model": model, "optimizers": (optimizer, None)})
    assert trainer.train().training_loss > trainer.train().training_loss
    assert trainer.optimizer.optimizer is optimizer and [step["step"] for step in logged()].count(1) == 2


def test_a_batch_that_does_not_fit_starts_the_run_again():
    class Small(Regression):
        def forward(self, row, x, labels):
            if len(x) > 7:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(row, x, labels)

    tuned(max_steps=20, per_device_train_batch_size=8, auto_find_batch_size=True, parts={"model": Small()}).train()
    assert logged()[0]["batch_size"] == 7


def language_trainer(model, kind=transformers.Trainer, settings=transformers.TrainingArguments, **arguments):
    return kind(model, settings(max_steps=60, logging_steps=10, **QUIET | arguments), train_dataset=texts())


def assert_learns(trainer, factor=0.6):
    tune(trainer, log="run.jsonl").train()
    losses = history(trainer, "loss")
    assert losses[60] < factor * losses[10]
    assert_measured()


@pytest.mark.parametrize(
    "arguments",
    [
        {"bf16": True, "max_grad_norm": 0.1},
        {"activation_checkpointing": True, "gradient_accumulation_steps": 2},
        {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
        {"torch_compile": True, "torch_compile_backend": "aot_eager"},
        {"optim": "adafactor", "label_smoothing_factor": 0.01},
    ],
    ids=lambda arguments: "+".join(arguments),
)
def test_a_language_model_has_a_cap_and_learns(arguments):
    assert_learns(language_trainer(llama(), **arguments))


def test_a_loss_scaler_with_overflows():
    """Trainer has a scaler only on an accelerator, so one is put in its place."""
    trainer = tuned(num_train_epochs=2)
    trainer.eval_dataset = copy.deepcopy(trainer.train_dataset)
    trainer.train_dataset[7]["labels"] = torch.tensor([torch.inf])
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4096)
    trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    trainer.train()
    assert trainer.accelerator.scaler.get_scale() == 1024 and trainer.evaluate()["eval_loss"] < 1.5
    assert 1 < logged()[0]["loss"] < 30
    assert_measured()


def test_seq2seq():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=32, **sizes))
    model.config.decoder_start_token_id = 0
    assert_learns(language_trainer(model, transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments), 0.8)


def test_sft_with_lora_counts_each_token_once():
    import datasets
    import peft
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(32)}, "0"))
    trainer = trl.SFTTrainer(
        llama(),
        trl.SFTConfig(max_steps=60, logging_steps=10, bf16=False, **QUIET),
        train_dataset=datasets.Dataset.from_list(texts()),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0"),
        peft_config=peft.LoraConfig(target_modules="all-linear"),
    )
    assert_learns(trainer, 0.98)
    assert history(trainer, "num_tokens")[60] == 60 * 8 * 8


def test_what_cannot_be_tuned_is_refused():
    with pytest.raises(TypeError, match=r"takes a transformers\.Trainer"):
        tune(Regression())
    with pytest.raises(ValueError, match="tuned already"):
        tune(tuned())
    with pytest.raises(ValueError, match="during the backward pass"):
        tuned(optim="galore_adamw_layerwise")
