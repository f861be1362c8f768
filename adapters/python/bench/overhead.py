"""What the default chain adds to plain PyTorch training, beside what Prodigy adds.

python overhead.py small       whole runs of two MLPs, a CNN and a transformer (needs prodigyopt)
python overhead.py resnet      ResNet-18: each kind of step, weighted by how often a 40-epoch run asks for it
python overhead.py resnet --steps 15640 --batch 128 --device cuda      the whole run
python overhead.py measured    an optimizer whose update estune knows, beside a subclass whose update it measures
python overhead.py memory      ResNet-18's peak memory (Linux)
"""

import argparse
import collections
import contextlib
import importlib
import logging
import os
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from timing import CLOCKS, Step, batches, cnn, mlp, race, seeded, steady_allocator, transformer, wide_mlp
from torch import Tensor, nn

import estune.torch
from estune import Pipe

OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "momentum": lambda params: torch.optim.SGD(params, lr=0.01, momentum=0.9),
    "adamw": torch.optim.AdamW,
}
SMALL = {make.__name__: make for make in (mlp, cnn, wide_mlp, transformer)}
FORTY_EPOCHS = 40 * 391
KINDS = {"bare": [], "norms": ["metric", "distance", "noise"], "probe": ["metric", "distance", "probe"]}


def resnet18() -> nn.Module:
    """The form for CIFAR, at the width of --width."""
    block, width = importlib.import_module("torchvision.models.resnet").BasicBlock, args.width
    layers = [nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    layers += block(width, width), block(width, width)
    for _ in range(3):
        shortcut = nn.Sequential(nn.Conv2d(width, 2 * width, 1, 2, bias=False), nn.BatchNorm2d(2 * width))
        layers += block(width, 2 * width, 2, shortcut), block(2 * width, 2 * width)
        width *= 2
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 100))


def deep_transformer() -> nn.Module:
    """It has 100 tensors."""
    return transformer(8)


def trainer(model: nn.Module, optimizer: str, variant: str, steps: int, size: int) -> Step:
    if variant == "prodigy":
        opt = importlib.import_module("prodigyopt").Prodigy(model.parameters())
    else:
        opt = OPTIMIZERS[optimizer](model.parameters())
    if variant == "measured":
        opt.__class__ = type("Subclass", (type(opt),), {})
    if variant in ("estune", "closure", "measured"):
        opt = estune.torch.wrap(opt, total_steps=steps, batch_size=size)

    def step(x: Tensor, y: Tensor) -> None:
        def backward() -> None:
            opt.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()

        if variant == "closure":
            opt.step(backward)
        else:
            backward()
            opt.step()

    return step


@contextlib.contextmanager
def replies_through(change: Callable[[dict[str, Any]], dict[str, Any]]) -> Iterator[None]:
    ask = Pipe.ask
    with mock.patch.object(Pipe, "ask", lambda pipe, line: change(ask(pipe, line))):
        yield


def whole_runs(make: Callable[[], nn.Module], variants: list[str], steps: int, shape: tuple[int, ...]) -> None:
    data = [(x.to(args.device), y.to(args.device)) for x, y in batches(200, args.batch or 128, shape)]
    for optimizer in args.optimizer:
        trainer(make().to(args.device), optimizer, "plain", 1, 1)(*data[0])  # The first step loads kernels.
        contestants = {v: trainer(seeded(make).to(args.device), optimizer, v, steps, len(data[0][1])) for v in variants}
        seconds = race(contestants, data, steps, args.clock)
        plain = seconds.pop("plain")
        ratios = "  ".join(f"{v} {s / plain:.3f} ({(s - plain) * 1e6:+.0f} µs)" for v, s in seconds.items())
        print(f"{make.__name__:11} {optimizer:8} plain {plain * 1e3:.2f} ms  {ratios}", flush=True)


def shares_of_kinds(optimizer: str) -> dict[str, float]:
    """How often the chain asks for each kind of step, in a run of a linear model that is as long."""
    counts: collections.Counter[str] = collections.Counter()

    def count(reply: dict[str, Any]) -> dict[str, Any]:
        measure = reply.get("measure", [])
        counts["probe" if "probe" in measure else "norms" if measure else "bare"] += 1
        return reply

    with replies_through(count):
        step = trainer(seeded(lambda: nn.Linear(64, 10)), optimizer, "closure", FORTY_EPOCHS, 128)
        race({"": step}, batches(391, 128, (64,)), FORTY_EPOCHS, "wall")
    return {kind: counts[kind] / counts.total() for kind in KINDS}


def projected_resnet(optimizer: str) -> None:
    """Small batches make the steps quick to time, and the overhead no smaller."""
    shares, data = shares_of_kinds(optimizer), batches(2, args.batch or 32, (3, 32, 32))

    def of_kind(kind: str, variant: str) -> Step:
        step = trainer(seeded(resnet18), optimizer, variant, FORTY_EPOCHS, len(data[0][1]))
        return replies_through(lambda reply: reply | {"measure": KINDS[kind]})(step)

    contestants = {kind: of_kind(kind, "estune") for kind in KINDS}
    contestants |= {"plain": of_kind("bare", "plain"), "closure probe": of_kind("probe", "closure")}
    race(contestants, data, 2, args.clock)
    rounds = [race(contestants, data, 1, args.clock) for _ in range(5)]
    ratios = {name: min(r[name] for r in rounds) / min(r["plain"] for r in rounds) for name in contestants}
    kinds = "  ".join(f"{kind} {ratios[kind]:.3f} × {share:.1%}" for kind, share in shares.items())
    total = sum(ratios[kind] * share for kind, share in shares.items())
    with_closure = total + (ratios["closure probe"] - ratios["probe"]) * shares["probe"]
    print(f"resnet18 {optimizer:8} {kinds}  whole run {total:.3f}, with a closure {with_closure:.3f}", flush=True)


def peak_megabytes(variant: str) -> float:
    """The growth of a fresh process over two steps, the second with a probe."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with replies_through(lambda reply: reply | {"measure": KINDS["probe"]}):
        step = trainer(seeded(resnet18), "momentum", variant, FORTY_EPOCHS, args.batch or 128)
        race({variant: step}, batches(1, args.batch or 128, (3, 32, 32)), 2, "wall")
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def memory() -> None:
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # Freed tensors then leave the process at once.
    peaks = {
        variant: float(subprocess.check_output([sys.executable, *sys.argv, "--peak-of", variant], env=environment))
        for variant in ("plain", "estune", "closure")
    }
    plain, copy = peaks.pop("plain"), sum(p.nbytes for p in resnet18().parameters()) / 2**20
    for variant, peak in peaks.items():
        print(f"{variant:8} {peak:.0f} MB, plain {plain:.0f} MB: {(peak - 2 * copy) / plain:.3f} × plain + two copies")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["small", "resnet", "measured", "memory"])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--model", choices=SMALL, help="time only this small model")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, nargs="+", default=list(OPTIMIZERS))
    parser.add_argument("--width", type=int, default=64, help="of ResNet-18")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    parser.add_argument("--peak-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    logging.disable()  # Forced requests make the chain complain of unanswered ones.
    torch.set_flush_denormal(True)
    if args.what != "memory":
        steady_allocator()
    if args.peak_of:
        importlib.import_module("torchvision.models")
        print(peak_megabytes(args.peak_of))
    elif args.what == "memory":
        memory()
    elif args.what == "small":
        for model in (SMALL[name] for name in SMALL if args.model in (None, name)):
            whole_runs(model, ["plain", "estune", "closure", "prodigy"], args.steps or 2000, (1, 28, 28))
    elif args.what == "measured":
        for model in mlp, deep_transformer:
            whole_runs(model, ["plain", "estune", "measured"], args.steps or 2000, (1, 28, 28))
    elif args.steps:
        whole_runs(resnet18, ["plain", "estune"], args.steps, (3, 32, 32))
    else:
        for name in args.optimizer:
            projected_resnet(name)
