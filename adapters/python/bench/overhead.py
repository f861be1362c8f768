"""What the default chain adds to plain PyTorch training. The contestants take turns, so that they share any noise.

python overhead.py          every table for a CPU, in about 20 minutes (needs prodigyopt and the trainers)
python overhead.py small    one or more of those tables
python overhead.py gpu      ResNet-18 and a GPT on a CUDA device, eager and compiled
"""

import argparse
import functools
import gc
import importlib
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch
from models import GPT, LSTM, Data, batches, cnn, mlp, resnet18, texts, tokens, transformer, wide_mlp
from timing import CLOCKS, Step, race, seeded, steady_allocator
from torch import Tensor, nn

import estune.torch

OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "sgd": lambda params: torch.optim.SGD(params, lr=0.1),
    "momentum": lambda params: torch.optim.SGD(params, lr=0.01, momentum=0.9),
    "adamw": torch.optim.AdamW,
    "fused adamw": lambda params: torch.optim.AdamW(params, lr=3e-4, fused=True),
    "sparse adam": torch.optim.SparseAdam,
}
MODES = "auto", "guard", "monitor"


def trainer(model: nn.Module, optimizer: str, variant: str, steps: int, size: int, **options: Any) -> Step:
    if variant == "prodigy":
        opt = importlib.import_module("prodigyopt").Prodigy(model.parameters())
    else:
        opt = OPTIMIZERS[optimizer](model.parameters())
    if variant == "measured":
        opt.__class__ = type("Subclass", (type(opt),), {})
    if variant not in ("plain", "prodigy"):
        mode: Any = variant if variant in MODES else None
        opt = estune.torch.wrap(opt, mode=mode, total_steps=steps, batch_size=size, **options)

    def step(x: Tensor, y: Tensor) -> None:
        opt.zero_grad()
        with torch.autocast("cuda", torch.bfloat16) if x.is_cuda else torch.enable_grad():
            loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        opt.step()

    return step


def show(label: str, seconds: dict[str, float]) -> None:
    plain = seconds.pop("plain")
    ratios = "  ".join(f"{name} {s / plain:.3f} ({(s - plain) * 1e3:+.2f} ms)" for name, s in seconds.items())
    print(f"{label:40} plain {plain * 1e3:6.2f} ms  {ratios}", flush=True)


def whole_run(label: str, make: Callable[[], nn.Module], optimizer: str, data: Data, steps: int, *others: str) -> None:
    trainer(make(), optimizer, "plain", 1, 1)(*data[0])  # The first step loads kernels.
    steps, size = args.steps or steps, len(data[0][0])
    contestants = {v: trainer(seeded(make), optimizer, v, steps, size) for v in ("plain", "auto", *others)}
    show(f"{label}, {optimizer}, {steps} steps", race(contestants, data, steps, args.clock))


def small() -> None:
    whole_run("mlp", mlp, "adamw", batches(200, 128), 2000, "prodigy", "measured", "guard")
    whole_run("mlp", mlp, "momentum", batches(200, 128), 2000)
    whole_run("cnn", cnn, "adamw", batches(200, 128), 2000, "prodigy", "guard")


def long() -> None:
    whole_run("wide mlp", wide_mlp, "momentum", batches(200, 128), 1000)
    whole_run("wide mlp", wide_mlp, "adamw", batches(200, 128), 1000)
    whole_run("transformer", transformer, "adamw", batches(200, 128), 1000, "guard")
    whole_run("transformer", transformer, "fused adamw", batches(200, 128), 1000)
    whole_run("narrow resnet", functools.partial(resnet18, 8), "momentum", batches(200, 32, (3, 32, 32)), 1000)
    whole_run("lstm", LSTM, "adamw", batches(200, 64), 1000, "guard")
    whole_run("small gpt", functools.partial(GPT, 2, 96), "adamw", texts(200, 4, 64), 1000)


def sparse() -> None:
    """A step is one lookup of 512 bags of 16 rows, and nothing else."""
    for rows in 100_000, 2_000_000:
        data = [(x, x[:, 0] % 10) for x in tokens(rows, 200, 512, 16)]
        table = functools.partial(nn.EmbeddingBag, rows, 32, sparse=True)
        for optimizer in "sgd", "sparse adam":
            whole_run(f"{rows} rows", table, optimizer, data, 1000)


def fine_tune(steps: int, is_tuned: bool) -> float:
    hf, x = importlib.import_module("transformers"), tokens(8192, 16 * steps, 32)
    torch.manual_seed(0)
    if args.pretrained:
        model = hf.AutoModelForSequenceClassification.from_pretrained(args.pretrained, pad_token_id=0)
    else:
        shape = {"hidden_size": 192, "num_hidden_layers": 3, "num_attention_heads": 3, "intermediate_size": 768}
        model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=8192, **shape))
    data = [{"input_ids": row + 1, "labels": int(row.min() == 0)} for row in x]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
        settings = hf.TrainingArguments(folder, max_steps=steps, per_device_train_batch_size=16, **quiet)
        run = hf.Trainer(model, settings, train_dataset=data)
        run.remove_callback(hf.PrinterCallback)
        start = CLOCKS[args.clock]()
        (importlib.import_module("estune.transformers").tune(run) if is_tuned else run).train()
        return (CLOCKS[args.clock]() - start) / steps


def better_of_two(label: str, run: Callable[[bool], float]) -> None:
    plain, tuned = zip(*((run(False), run(True)) for _ in range(2)), strict=True)
    show(label, {"plain": min(plain), "auto": min(tuned)})


def short() -> None:
    """Whole calls of Trainer.train, with the start of estune's process."""
    fine_tune(2, is_tuned=True)
    for steps in [args.steps] if args.steps else [40, 100]:
        better_of_two(f"Trainer, {steps} steps", functools.partial(fine_tune, steps))


def fit(steps: int, is_tuned: bool) -> float:
    lightning, model = importlib.import_module("lightning"), seeded(transformer)
    module = lightning.LightningModule()
    module.model = model
    module.training_step = lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1])
    module.configure_optimizers = lambda: torch.optim.AdamW(model.parameters())
    tune = [importlib.import_module("estune.lightning").Tune(merge_steps=False)] if is_tuned else []
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    run = lightning.Trainer(accelerator="cpu", max_steps=steps, callbacks=tune, **quiet)
    data = torch.utils.data.DataLoader(cast(Any, batches(200, 128)), batch_size=None)
    start = CLOCKS[args.clock]()
    run.fit(module, data)
    return (CLOCKS[args.clock]() - start) / steps


def trainers() -> None:
    """Whole calls of Lightning's fit, and a loop under Accelerate, with the transformer and AdamW."""
    fit(2, is_tuned=True)
    better_of_two(f"Lightning, {(steps := args.steps or 1000)} steps", functools.partial(fit, steps))
    accelerator = importlib.import_module("accelerate").Accelerator(cpu=True)

    def prepared(is_tuned: bool) -> Step:
        model, opt = accelerator.prepare(made := seeded(transformer), torch.optim.AdamW(made.parameters()))
        opt = estune.torch.wrap(opt, total_steps=steps, batch_size=128) if is_tuned else opt

        def step(x: Tensor, y: Tensor) -> None:
            accelerator.backward(nn.functional.cross_entropy(model(x), y))
            opt.step()
            opt.zero_grad()

        return step

    contestants = {"plain": prepared(False), "auto": prepared(True)}
    show(f"Accelerate, {steps} steps", race(contestants, batches(200, 128), steps, args.clock))


def show_copies(label: str, make: Callable[[], nn.Module], peaks: dict[str, int]) -> None:
    copy, plain = sum(p.nbytes for p in make().parameters()), peaks.pop("plain")
    over = "  ".join(f"{mode} {(peak - plain) / copy:+.2f}" for mode, peak in peaks.items())
    print(f"{f'{label}, peak memory':40} in copies of {copy / 2**20:.0f} MB of weights: {over}", flush=True)


MEMORY_CASES: dict[str, tuple[Callable[[], nn.Module], str, Callable[[], Data]]] = {
    "mlp, momentum": (functools.partial(wide_mlp, 4096), "momentum", lambda: batches(20, 8)),
    "mlp, fused adamw": (functools.partial(wide_mlp, 4096), "fused adamw", lambda: batches(20, 8)),
    "gpt, 64 tokens": (functools.partial(GPT, 8, 384), "fused adamw", lambda: texts(20, 2, 32)),
    "gpt, 1,024 tokens": (functools.partial(GPT, 8, 384), "fused adamw", lambda: texts(20, 8, 128)),
}


def memory() -> None:
    """The peak of a process over its first steps, without recovery's copy, which is on the host whatever the device."""
    if args.peak_of:
        (make, optimizer, draw), variant = MEMORY_CASES[args.peak_of[0]], args.peak_of[1]
        step = trainer(make(), optimizer, variant, 1000, len((data := draw())[0][0]), config={"without": ["recovery"]})
        race({"": step}, data, 10, "wall")
        status = Path("/proc/self/status").read_text().split()  # getrusage would count the parent's peak too.
        print(int(status[status.index("VmHWM:") + 1]) * 1024)
        return
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # Freed tensors then leave the process at once.
    for case, (make, _, _) in MEMORY_CASES.items():
        command = [sys.executable, __file__, "memory", "--peak-of", case]
        peaks = {v: int(subprocess.check_output([*command, v], env=environment)) for v in ("plain", *MODES)}
        show_copies(case, make, peaks)


def waits() -> None:
    """The share of the steps that would wait for a GPU. The CPU stands in for one."""
    for optimizer in "momentum", "adamw":
        with tempfile.TemporaryDirectory() as folder, mock.patch("estune.torch._layout.has_queue", bool):
            step = trainer(seeded(mlp), optimizer, "auto", steps := args.steps or 2000, 32, log=Path(folder, "log"))
            race({"": step}, batches(steps, 32), steps, "wall")
            lines = map(json.loads, Path(folder, "log").read_text().splitlines())
            late = sum("late" in line.get("observation", ()) for line in lines)
        print(f"{f'mlp, {optimizer}, {steps} steps':40} {1 - late / steps:.1%} wait", flush=True)


def on_gpu(make: Callable[[], nn.Module], form: str) -> nn.Module:
    model = make().cuda()
    if form == "compiled":
        model.compile()
    return model


def gpu() -> None:
    models = (resnet18, "momentum", batches(50, 128, (3, 32, 32))), (GPT, "fused adamw", texts(50, 16, GPT.LENGTH))
    for make, optimizer, on_host in models:
        data = [(x.cuda(), y.cuda()) for x, y in on_host]
        for form in "eager", "compiled":
            whole_run(f"{make.__name__}, {form}", functools.partial(on_gpu, make, form), optimizer, data, 3000)
        peaks = {}
        for variant in "plain", *MODES:
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            race({"": trainer(make().cuda(), optimizer, variant, 200, len(data[0][0]))}, data, 200, "wall")
            peaks[variant] = torch.cuda.max_memory_allocated() - before
        show_copies(make.__name__, make, peaks)


TABLES: Sequence[Callable[[], None]] = memory, small, long, short, trainers, sparse, waits

if __name__ == "__main__":
    tables = {table.__name__: table for table in (*TABLES, gpu)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(tables))
    parser.add_argument("--steps", type=int, help="in place of each run's own length")
    parser.add_argument("--pretrained", help="a model of the Hugging Face hub, for the table short")
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    parser.add_argument("--peak-of", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.tables) - set(tables):
        parser.error(f"there is no table {unknown.pop()}")
    logging.disable()
    torch.set_flush_denormal(True)
    if not args.peak_of:
        steady_allocator()
    for table in [tables[name] for name in args.tables] or TABLES:
        table()
