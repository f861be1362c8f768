"""One rank of test_processes.py's data-parallel runs, or their twin in one process."""

import contextlib
import json
import os
import sys
from pathlib import Path

import sharded
import torch
import torch.distributed as dist
from support import Wire, batch, flat, one_step, smooth, tuned
from support import train as steps_of
from torch.nn.functional import mse_loss

from estune import PipeError
from estune.torch import BatchSampler

CASES = {
    "plain": {},
    "closure": {"optimizer": "adamw", "closure": True},
    "accumulation": {"optimizer": "momentum", "passes": 2},
    "zero gradients": {"second_factor": lambda k: 0.0},
    "one overflow": {"optimizer": "adamw", "second_factor": lambda k: float("inf") if k == 4 else 1.0},
    "collapse": {"optimizer": "adamw", "wreck_at": 8},
    "measured": {"optimizer": "pair", "resume_at": 9},
    "resumed": {"optimizer": "adamw", "resume_at": 6},
    "unused parameters": {"optimizer": "adamw", "find_unused_parameters": True},
    "static graph": {"static_graph": True},
}


def run(case, rank):
    return train(rank, **CASES[case])


def train(
    rank, optimizer="sgd", closure=False, passes=1, second_factor=lambda k: 1.0, resume_at=None, wreck_at=None, **ddp
):
    model, steps = smooth(), []
    if rank is not None:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, **ddp)
    with Wire() as wire:
        options = {"total_steps": 20, "batch_size": 8 // passes}
        opt = tuned(model, optimizer, **options)
        for k in range(20):
            if k == resume_at:
                states = [opt.state_dict()]
                if rank is not None:
                    dist.broadcast_object_list(states)
                opt = tuned(model, optimizer, **options)
                opt.load_state_dict(states[0])

            if k == wreck_at:
                for p in model.parameters():
                    p.data.mul_(100)

            def backward(k=k):
                model.zero_grad(set_to_none=False)
                parts = list(enumerate(zip(*(half.chunk(2 * passes) for half in batch(k)), strict=True)))
                own = parts if rank is None else parts[rank::2]
                for index, (x, y) in own:
                    with model.no_sync() if rank is not None and index != own[-1][0] else contextlib.nullcontext():
                        (mse_loss(model(x), y) * (second_factor(k) if index % 2 else 1.0) / len(own)).backward()

            opt.step(backward if closure else backward())
            steps.append(opt.step_size)
    return {"steps": steps, "weights": flat(model.parameters()).tolist(), "lines": wire.lines}


def sizes_when_few_fit():
    model, sampler, (x, y), sizes = smooth(), BatchSampler(3000, 1), batch(0, 3000), []
    model = torch.nn.parallel.DistributedDataParallel(model)
    opt = tuned(model, sampler=sampler, total_samples=3000)
    for indices in sampler:
        sizes.append(len(indices))
        if len(indices) > 1:
            opt.refuse_batch()
        else:
            one_step(model, opt, x[indices], y[indices])
        if sizes[-10:-9] > [1]:
            break
    return sizes


def under_lightning():
    from test_loops import Module

    sampler, data = BatchSampler(64, 4), torch.utils.data.TensorDataset(*batch(0, 64))
    with Wire() as wire:
        wire.forced = {"measure": ["probe"], "next_batch_size": 16}
        loader, module = torch.utils.data.DataLoader(data, batch_sampler=sampler), Module(sampler=sampler)
        module.fit(loader, max_epochs=1, devices=2, strategy="ddp_find_unused_parameters_true")
    return {"seen": module.seen, "probes": sum("probe" in line for line in wire.lines)}


def under_accelerate():
    from accelerate import Accelerator

    model, sampler, (x, y), seen = smooth(), BatchSampler(256, 4), batch(0, 256), []
    with Wire() as wire:
        opt = tuned(model, sampler=sampler, total_samples=256)
        loader = torch.utils.data.DataLoader(torch.arange(256), batch_sampler=sampler)
        model, opt, loader = Accelerator(cpu=True).prepare(model, opt, loader)
        for rows in loader:
            one_step(model, opt, x[rows], y[rows])
            seen += rows.tolist()
    return {"seen": seen, "samples": sum(line["batch_size"] for line in wire.lines)}


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    early = smooth()
    early_opt, early_sampler = tuned(early, "adamw", total_steps=30), BatchSampler(21, 4)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    results = {case: run(case, rank) for case in CASES}
    results["epoch"] = [index for indices in early_sampler for index in indices]
    results["early"] = steps_of(
        torch.nn.parallel.DistributedDataParallel(early), early_opt, range(rank, 60, 2)
    ).tolist()
    results["sharded"] = {case: sharded.run(case, rank, folder) for case in sharded.CASES}
    results["sizes"] = sizes_when_few_fit()
    try:
        tuned(smooth(), mode="other")
    except PipeError as error:
        results["error"] = str(error)
    results["lightning"] = under_lightning()
    results["accelerate"] = under_accelerate()
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()  # A rank that ends while gloo still works on a tensor aborts.
    dist.destroy_process_group()
