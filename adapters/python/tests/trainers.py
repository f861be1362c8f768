"""Tiny jobs for Hugging Face's Trainer, Lightning and Accelerate, and readers of what they leave behind."""

import contextlib
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

ROWS = 250
"""No batch size in use divides it, so each epoch ends with a short batch."""


@pytest.fixture(autouse=True)
def double_precision(tmp_path, monkeypatch):
    """In place of conftest's, as autocast leaves doubles alone. Trainers also write into the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    if mlflow := sys.modules.get("mlflow"):  # A logger of an earlier test has set it for the process.
        mlflow.set_tracking_uri((tmp_path / "mlruns").as_uri())


def noisy_rows():
    """Row numbers, inputs and targets. The best loss is 1, where noise makes the batch grow."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(ROWS, 4, generator=generator)
    return torch.arange(ROWS), x, x[:, :1] - 2 * x[:, 1:2] + torch.randn(ROWS, 1, generator=generator)


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))


def logged(event="step", path="run.jsonl"):
    return [line for line in map(json.loads, Path(path).read_text().splitlines()) if line["event"] == event]


def assert_measured(path="run.jsonl"):
    assert {"L", "step_cap", "noise_scale"} <= logged(path=path)[-1].keys()


@contextlib.contextmanager
def applied_rates(when):
    """The groups' rates as PyTorch's own optimizer meets them, under the value that when() then has."""
    rates = {}

    def note(optimizer, *_):
        if type(optimizer).__module__.startswith("torch."):
            rates[when()] = [group["lr"] for group in optimizer.param_groups]

    with register_optimizer_step_pre_hook(note):
        yield rates


def latest(rates, step):
    return rates[max(at for at in rates if at <= step)]


def tensorboard_series(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (path,) = Path(folder).rglob("events.out.tfevents*")
    events = EventAccumulator(str(path)).Reload()
    return {tag: {point.step: point.value for point in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def mlflow_series():
    import mlflow

    mlflow.flush_async_logging()
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    return {key: {m.step: m.value for m in client.get_metric_history(run.info.run_id, key)} for key in run.data.metrics}


def run_page(name):
    names = {}
    page = (Path(__file__).parents[3] / "docs" / name).read_text(encoding="utf-8")
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    return names
