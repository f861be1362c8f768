"""The entry point, which checks its arguments and puts the parts together."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, cast

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from estune.torch import _accelerate
from estune.torch._joint import Joint, params_of
from estune.torch._optimizer import TunedOptimizer
from estune.torch._ranks import Ranks
from estune.torch._recorder import Settings
from estune.torch._run import Run
from estune.torch._sampler import BatchSampler
from estune.torch._sizes import Sizes


def _as_one(given: Optimizer | Sequence[Optimizer]) -> Optimizer:
    members = list(given) if isinstance(given, list | tuple) else [given]
    if not members:
        raise ValueError("the list of optimizers is empty")
    for member in members:
        if not isinstance(member, Optimizer):
            raise TypeError(f"estune wraps a torch.optim.Optimizer or a list of them, not {type(member).__name__}")
        if isinstance(member, TunedOptimizer):
            raise TypeError("this optimizer is wrapped already")
        if _accelerate.is_prepared(member):
            raise TypeError("wrap a list of optimizers before prepare, as they become one")
    optimizers = cast(list[Optimizer], members)
    return Joint(optimizers) if len(optimizers) > 1 else optimizers[0]


@contextlib.contextmanager
def _as_file(config: str | os.PathLike[str] | Mapping[str, Any] | None) -> Iterator[str | os.PathLike[str] | None]:
    if not isinstance(config, Mapping):
        yield config
        return
    # External plugins run in the file's folder.
    handle, path = tempfile.mkstemp(".json", "estune-", os.getcwd() if "external" in config else None)
    try:
        with open(handle, "w", encoding="utf-8") as file:
            json.dump(dict(config), file)
        yield path
    finally:
        os.remove(path)


def wrap(
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    mode: Literal["auto", "guard", "monitor"] | None = None,
    total_steps: int | None = None,
    total_samples: int | None = None,
    batch_size: int | None = None,
    sampler: BatchSampler | None = None,
    grow: bool | None = None,
    merge_steps: bool = False,
    micro_batches: bool = True,
    sample_norms: int | None = None,
    model: nn.Module | None = None,
    schedule: Literal["constant", "harmonic", "polynomial", "cosine"] | None = None,
    log: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    ahead: bool = True,
    distributed: dist.ProcessGroup | bool = True,
) -> TunedOptimizer:
    """Return an optimizer that takes optimizer's steps at the size that estune chooses.

    Args:
        optimizer: Any optimizer whose update is proportional to its lr, or a list of them with different parameters of
            one model. The learning rates of all groups keep their ratios.
        mode: "auto" (the default) finds the step size, "guard" follows the optimizer's own while that is safe, and
            "monitor" only measures.
        total_steps: The length of the run, in batches of the first size.
        total_samples: The length of the run in samples, in place of total_steps.
        batch_size: The samples of one backward pass on one rank. Without it, a sampler or count(), a pass counts as
            one sample.
        sampler: The DataLoader's batch sampler, which then follows batch growth.
        grow: Whether the batch may grow. The default is True with a sampler. Without one, the loop reads
            next_batch_size and reports its sizes.
        merge_steps: Grow the batch by making one update of several calls of step, whose batches stay as they are.
        micro_batches: Whether each backward pass of a step has samples of its own. Pass False if the passes are terms
            of one loss, as for a GAN's real and fake images.
        sample_norms: Take the noise from the gradient norms of up to this many samples of each pass, at little cost.
            It is for dense layers and convolutions, under a loss in which each sample has a term of its own.
        model: The model, which spares estune the search for it.
        schedule: The decay of the step size.
        log: A file to which the run's events are added, for `estune report`.
        config: A configuration file that names plugins and their settings, or a dict with its contents.
        ahead: Make ordinary updates by the chain's plan, without waiting for its decision or for a GPU.
        distributed: The process group that averages the gradients, True for the default group if there is one, or
            False if this process trains alone. Every rank must call wrap and step.
    """
    prepared: Any = optimizer if _accelerate.is_prepared(optimizer) else None
    inner = _as_one(prepared.optimizer if prepared else optimizer)
    counts = {
        "total_steps": total_steps,
        "total_samples": total_samples,
        "batch_size": batch_size,
        "sample_norms": sample_norms,
    }
    for name, value in counts.items():
        if value is not None and not (value >= 1 and value == int(value)):
            raise ValueError(f"{name} is {value!r}; it must be a whole number, at least 1")
    if total_steps and total_samples:
        raise ValueError("give total_steps or total_samples, not both")
    can_grow = mode != "monitor" and (merge_steps or sampler is not None if grow is None else grow)
    steps, samples, per_pass, norms = (value and int(value) for value in counts.values())
    sizes = Sizes(per_pass, sampler, can_grow, merge_steps, steps, samples)
    ranks = Ranks(distributed, lambda: params_of(inner)[0].device)
    known_mode = mode or (config.get("mode") if isinstance(config, Mapping) else None)
    with _as_file(config) as file:
        settings = {"mode": mode, "schedule": schedule, "log": log, "config": file}
        flags = [f"--{name}={os.fspath(value)}" for name, value in settings.items() if value is not None]
        flags += ["--ahead"] * ahead
        tuned = TunedOptimizer(Run(inner, flags, sizes, ranks, Settings(known_mode, micro_batches, norms, model)))
    if prepared:
        _accelerate.put_inside(prepared, tuned)
        _accelerate.show_members(TunedOptimizer)
    return prepared or tuned
