"""Trains models of real size with estune and its peers, and compares each with the best of a learning-rate sweep.

Needs: pip install './adapters/python[transformers]' peft
For peers that the ledger lacks: pip install prodigyopt prodigy-plus-schedule-free mechanic-pytorch
"""

import argparse
import contextlib
import logging
import sys
from dataclasses import replace
from pathlib import Path

import torch
import transformers

import estune

from .contest import METHODS, Contest
from .data import DataError
from .ledger import Ledger
from .table import tables
from .task import Task
from .tasks import SCALES
from .training import MARKS


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tier", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--text", type=Path, help="a text file, for gpt and lora")
    add("--sentences", type=Path, help="a folder with SST-2's train.tsv and dev.tsv, for encoder")
    add("--images", type=Path, help="cifar-100-binary.tar.gz, for resnet, vit and diffusion")
    add("--tasks", type=names, help="tasks to run, with commas between (default: all)")
    add("--skip-held-out", action="store_true", help="leave out the tasks that no rule may be shaped on")
    add("--methods", type=names, default=["auto"], help=f"of {','.join(METHODS)} (default: auto); '' only sweeps")
    add("--seeds", type=int, default=1, help="how many seeds to average; the sweep picks its rate on the first")
    add("--scale", choices=SCALES, default="cpu", help="the size of the tasks (default: cpu)")
    add("--length", type=float, default=1.0, help="a multiple of each task's steps, with a sweep of its own")
    add("--device", choices=("cpu", "cuda"), help="default: cuda at the scale gpu, or else cpu")
    add("--threads", type=int, default=1, help="PyTorch's threads (default: 1)")
    add("--config", type=Path, help="estune's configuration file")
    add("--logs", type=Path, help="a folder for the logs of estune's runs")
    add("--ledger", type=Path, default=Path("runs/tier.jsonl"), help="finished runs (default: runs/tier.jsonl)")
    return parser


def names(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, text.split(","))))


def chosen_tasks(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Task]:
    known = {task.name: task for task in SCALES[options.scale]}
    for kind, given, choices in (("task", options.tasks or [], known), ("method", options.methods, METHODS)):
        if unknown := [name for name in given if name not in choices]:
            parser.error(f"there is no {kind} {unknown[0]}; choose from {', '.join(choices)}")
    tasks = [known[name] for name in options.tasks or known if not (options.skip_held_out and known[name].held_out)]
    if not tasks:
        parser.error("--skip-held-out leaves no task")
    for task in tasks:
        if getattr(options, task.source) is None:
            parser.error(f"{task.name} needs --{task.source}; or leave it out with --tasks")
        if not 1 <= task.steps * options.length * min(MARKS.values()) < float("inf"):
            parser.error(f"--length {options.length} gives {task.name} no steps to be judged by")
    return [replace(task, steps=round(task.steps * options.length)) for task in tasks]


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser()
    options = parser.parse_args(arguments)
    tasks = chosen_tasks(parser, options)
    if min(options.seeds, options.threads) < 1:
        parser.error("--seeds and --threads must be at least 1")
    device = torch.device(options.device or {"cpu": "cpu", "gpu": "cuda"}[options.scale])
    if not torch.get_device_module(device).is_available():
        parser.error(f"PyTorch has no {device.type} here; choose another with --device")
    torch.set_num_threads(options.threads)
    # Each load of a model would report its new head.
    transformers.logging.set_verbosity(logging.ERROR)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        if options.logs:
            options.logs.mkdir(parents=True, exist_ok=True)
        ledger = Ledger(options.ledger)
        contests = [
            Contest(task, getattr(options, task.source), ledger, device, options.seeds, options.config, options.logs)
            for task in tasks
        ]
        for contest in contests:
            _ = contest.fingerprint  # A wrong path fails now, and not after the tasks before it.
        with contextlib.redirect_stdout(sys.stderr):  # The peers print notes of their own.
            rows = [contest.row(options.methods) for contest in contests]
        print(tables(rows))
    except (OSError, DataError, ArithmeticError, ModuleNotFoundError, estune.PipeError) as error:
        parser.exit(1, f"tier: {error}\n")


if __name__ == "__main__":
    main()
