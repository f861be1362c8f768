"""Runs whose weights or optimizer state are divided between two ranks, or their twins in one process."""

import torch
import torch.distributed.checkpoint as dcp
from support import EVERYTHING, PLAIN, Wire, batch, flat, tuned
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import mse_loss

from estune.torch import wrap

STEPS = 24
CASES = {
    "adamw": {},
    "clipped accumulation": {"optimizer": "momentum", "passes": 2, "clips": True},
    "measured": {"optimizer": "rmsprop"},
    "collapse": {"wreck_at": 8},
    "resumed": {"resume_at": 9},
    "resumed in a merge": {"optimizer": "momentum", "resume_at": 9, "merges": True},
    "zero, collapse": {"optimizer": "zero", "wreck_at": 8},
}


def network():
    """The sizes do not divide by two, and the second rank has nothing of the last layer."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1))


class Measured(torch.optim.AdamW):
    pass


def build(rank, optimizer, **options):
    model = network()
    if optimizer == "zero" and rank is None:
        return model, wrap(Measured(model.parameters()), **options | {"batch_size": 8})
    if optimizer == "zero":
        inner = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
        return nn.parallel.DistributedDataParallel(model), wrap(inner, **options)
    if rank is not None:
        for module in model[0], model:
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model, tuned(model, optimizer, **options)


def run(case, rank, folder, is_resuming=False):
    return train(rank, folder / case, is_resuming, **CASES[case])


def train(
    rank, path, is_resuming, optimizer="adamw", passes=1, clips=False, merges=False, resume_at=None, wreck_at=None
):
    parts, steps = passes * (2 if optimizer == "zero" or rank is not None else 1), []
    options = {"total_steps": STEPS, "batch_size": 16 // parts, "merge_steps": merges}
    if merges:  # An averaged run drops a noise sample that is half merged.
        options["config"] = PLAIN
    with Wire() as wire:
        wire.forced = {"measure": EVERYTHING, "next_batch_size": 48} if merges else {}
        # FSDP shows no micro-batch's own gradient, so the twin must not take its noise from those.
        if rank is None and passes > 1:
            parts, options["batch_size"] = 1, 16
        model, opt = build(rank, optimizer, **options)
        for k in range(resume_at if is_resuming else 0, STEPS):
            if k == resume_at:
                if not is_resuming:
                    dcp.save(dict(enumerate(get_state_dict(model, opt))), checkpoint_id=path)
                model, opt = build(rank, optimizer, **options)
                state = dict(zip("01", get_state_dict(model, opt), strict=True))
                dcp.load(state, checkpoint_id=path)
                set_state_dict(model, opt, model_state_dict=state["0"], optim_state_dict=state["1"])
            if k == wreck_at:
                with torch.no_grad():
                    for p in model.parameters():
                        p.mul_(100)
            model.zero_grad()
            own = list(zip(*(half.chunk(parts) for half in batch(k)), strict=True))
            own = own if rank is None else own[rank::2]
            for at, (x, y) in enumerate(own, 1):
                if hasattr(model, "set_requires_gradient_sync"):
                    model.set_requires_gradient_sync(at == len(own))
                (mse_loss(model(x), y) / len(own)).backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            opt.step()
            steps.append(opt.step_size)
    weights = flat(p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    copied = sum(map(torch.numel, opt._run.recorder.kept.weights.values()))
    return {"steps": steps, "weights": weights.tolist(), "signals": opt.signals(), "copied": copied}
