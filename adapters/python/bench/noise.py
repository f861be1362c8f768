"""The cost and the error of a noise estimate on every step: estune beside BackPACK, Opacus and Cockpit.

Each route takes plain SGD steps and yields the batch's mean squared per-sample norm, or the noise tr Σ that follows
from it. estune's times include its whole chain, without probes. The error is the root mean square, over batches at
the starting weights, of the estimate's relative distance from the noise of all the data.

    pip install backpack-for-pytorch opacus cockpit-for-pytorch
"""

import argparse
import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from models import batches, cnn, deep_cnn, mlp
from timing import CLOCKS, race, seeded, steady_allocator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import estune.torch
from estune import Pipe

SIZE = 128
Route = Callable[[Tensor, Tensor], Callable[[], float] | None]
"""Takes a step, and returns a function for its estimate of tr Σ, which is not timed. estune's is in its line."""


def spread(model: nn.Module, mean_norm_sq: float) -> float:
    norm_sq = sum(float(p.grad.square().sum()) for p in model.parameters() if p.grad is not None)
    return SIZE * (mean_norm_sq - norm_sq) / (SIZE - 1)


def plain(model: nn.Module, opt: torch.optim.Optimizer) -> Route:
    def step(x: Tensor, y: Tensor) -> Callable[[], float]:
        opt.zero_grad()
        cross_entropy(model(x), y).backward()
        opt.step()
        return lambda: float("nan")

    return step


def with_estune(parts: int = 1, sample_norms: int | None = None, func: bool = False) -> Callable[..., Route]:
    def route(model: nn.Module, inner: torch.optim.Optimizer) -> Route:
        opt = estune.torch.wrap(
            inner, mode="monitor", config=config, batch_size=SIZE // parts, sample_norms=sample_norms
        )

        def step(x: Tensor, y: Tensor) -> None:
            opt.zero_grad()
            if func:
                opt.measure_samples(model, cross_entropy, x, y)
            if parts == 1:
                cross_entropy(model(x), y).backward()
            else:
                for some_x, some_y in zip(x.chunk(parts), y.chunk(parts), strict=True):
                    (cross_entropy(model(some_x), some_y) / parts).backward()
            opt.step()

        return step

    return route


def with_backpack(model: nn.Module, opt: torch.optim.Optimizer) -> Route:
    backpack: Any = importlib.import_module("backpack")
    loss_fn = backpack.extend(nn.CrossEntropyLoss())
    backpack.extend(model)

    def step(x: Tensor, y: Tensor) -> Callable[[], float]:
        opt.zero_grad()
        with backpack.backpack(backpack.extensions.BatchL2Grad()):
            loss_fn(model(x), y).backward()
        total = float(sum(p.batch_l2.sum() for p in model.parameters()))  # type: ignore[attr-defined]
        opt.step()
        return lambda: spread(model, total * SIZE)

    return step


def with_opacus(model: nn.Module, opt: torch.optim.Optimizer) -> Route:
    """Only the ghost norms: no clipping, and no second backward pass."""
    ghost = importlib.import_module("opacus.grad_sample").GradSampleModuleFastGradientClipping(model)

    def step(x: Tensor, y: Tensor) -> Callable[[], float]:
        opt.zero_grad()
        cross_entropy(ghost(x), y).backward()
        mean = float(ghost.get_norm_sample().square().mean())
        opt.step()
        return lambda: spread(model, mean)

    return step


def with_cockpit(model: nn.Module, opt: torch.optim.Optimizer) -> Route:
    """Only the norm test, its cheapest quantity of this kind."""
    cockpit: Any = importlib.import_module("cockpit")
    backpack: Any = importlib.import_module("backpack")
    quantity = importlib.import_module("cockpit.quantities").NormTest(lambda step: True)
    loss_fn, tracker = (
        backpack.extend(nn.CrossEntropyLoss()),
        cockpit.Cockpit(backpack.extend(model).parameters(), [quantity]),
    )

    def step(x: Tensor, y: Tensor) -> Callable[[], float]:
        opt.zero_grad()
        loss, k = loss_fn(model(x), y), len(quantity.output)
        with tracker(k, info={"batch_size": SIZE, "loss": loss, "optimizer": opt}):
            loss.backward(create_graph=tracker.create_graph(k))
        opt.step()
        return lambda: float(quantity.output[k]) ** 2 * -spread(model, 0) * (SIZE - 1)

    return step


ROUTES: dict[str, Callable[..., Route]] = {
    "plain": plain,
    "estune, all samples": with_estune(sample_norms=SIZE),
    "estune, 16 samples": with_estune(sample_norms=16),
    "estune, 2 micro-batches": with_estune(parts=2),
    "BackPACK": with_backpack,
    "Opacus": with_opacus,
    "Cockpit": with_cockpit,
}


def compare(make: Callable[[], nn.Module]) -> None:
    data, steps = batches(16, SIZE), {}
    for name, route in (ROUTES | ({"estune, torch.func": with_estune(func=True)} if args.func else {})).items():
        model = seeded(make)
        steps[name] = route(model, torch.optim.SGD(model.parameters(), lr=0.0))
    with mock.patch.object(Pipe, "ask", autospec=True, side_effect=Pipe.ask) as asked:

        def estimate(step: Route, x: Tensor, y: Tensor) -> float:
            if (own := step(x, y)) is not None:
                return own()
            line = asked.call_args.args[1]
            return float(SIZE * (line["part_norm_sq"] - line["grad_norm_sq"]) / (line["parts"] - 1))

        estimates = {name: torch.tensor([estimate(step, x, y) for x, y in data]) for name, step in steps.items()}
    truth = estimates["BackPACK"].mean()
    slow: dict[str, Route] = {name: steps.pop(name) for name in ("Cockpit", "estune, torch.func") if name in steps}
    seconds = race(steps, data, args.steps, args.clock) | race(slow, data, 10, args.clock)
    base = seconds.pop("plain")
    best = min(s for name, s in seconds.items() if "estune" not in name) - base
    print(f"{make.__name__}: a plain step takes {base * 1e3:.2f} ms")
    for name, s in seconds.items():
        error = (estimates[name] / truth - 1).square().mean().sqrt()
        print(
            f"  {name:24} {s / base:5.2f} × plain  {(s - base) / best:5.2f} × best peer's addition  error {error:.1%}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--func", action="store_true", help="also time torch.func, which is slow")
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    args = parser.parse_args()
    steady_allocator()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "estune.yaml")
        config.write_text("chain: [progress, esfit, regime]\nsettings: {esfit: {interval: 1}}\n")
        for make in mlp, cnn, deep_cnn:
            compare(make)
