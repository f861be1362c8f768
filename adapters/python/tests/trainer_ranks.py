"""One rank of test_trainers_on_two_ranks.py. The jobs share a process, as the trainers are slow to import."""

import json
import sys
from pathlib import Path

import accelerate_jobs
import lightning_jobs
import torch
import torch.distributed as dist
import transformers_jobs
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from support import flat
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, TensorDataset
from trainers import noisy_rows

import estune.torch
from estune.lightning import Tune


def weights(model):
    return flat(p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()).tolist()


def outcome(model, resumed=None):
    is_sharded = all(hasattr(p, "full_tensor") for p in model.parameters())
    return {
        "weights": weights(model),
        "resumed": None if resumed is None else weights(resumed),
        "is_sharded": is_sharded,
    }


def with_transformers(name, adapt=lambda trainer: trainer):
    arguments = {"num_train_epochs": 3, "per_device_train_batch_size": 1, "output_dir": name, "dropout": 0.1}
    whole = transformers_jobs.tuned(f"{name}.jsonl", save_strategy="steps", save_steps=301, **arguments)
    adapt(whole).train()
    resumed = transformers_jobs.tuned(None, **arguments)
    adapt(resumed).train(f"{name}/checkpoint-301")
    return {"rows": whole.rows, **outcome(whole.model, resumed.model)}


def with_lightning(name, strategy, kind=lightning_jobs.Regression, config=None):
    def fit(*callbacks, **arguments):
        return lightning_jobs.fit(*callbacks, module=kind(1), max_epochs=3, devices=2, strategy=strategy(), **arguments)

    saver = ModelCheckpoint(name, "{epoch}", save_top_k=-1)
    whole = fit(Tune(log=f"{name}.jsonl", config=config), saver, enable_checkpointing=True)
    resumed = fit(Tune(config=config), resume=f"{name}/epoch=1.ckpt")
    return {"rows": whole.rows, **outcome(whole, resumed)}


def with_accelerate(name):
    def one_by_one():
        return DataLoader(TensorDataset(*noisy_rows()))

    options = {"total_steps": 375, "merge_steps": True, "batch_size": 1}
    whole = accelerate_jobs.Job(one_by_one(), log=f"{name}.jsonl", **options)
    whole.train(2)
    whole.accelerator.save_state(name)
    whole.train(1)
    whole.accelerator.wait_for_everyone()
    resumed = accelerate_jobs.Job(one_by_one(), **options)
    resumed.accelerator.load_state(name)
    resumed.train(1)
    return {"rows": whole.rows, **outcome(whole.model, resumed.model)}


def with_a_growing_sampler(name):
    data = TensorDataset(*noisy_rows())
    sampler = estune.torch.BatchSampler(data, 1)
    loader = DataLoader(data, batch_sampler=sampler)
    job = accelerate_jobs.Job(loader, log=f"{name}.jsonl", sampler=sampler, total_samples=3 * len(data))
    job.train(3)
    return {"rows": job.rows, **outcome(job.model)}


class Sharded(lightning_jobs.Regression):
    def configure_model(self):
        for module in self.net[0], self.net:
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


class WithZero(lightning_jobs.Regression):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.01)


def turn_on_fsdp(trainer):
    """Accelerate does so only on accelerators. It then holds for the process, so this job comes last."""
    trainer.accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    trainer.is_fsdp_enabled = True
    trainer.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    return trainer


JOBS = {
    "transformers": with_transformers,
    "lightning": lambda name: with_lightning(name, lambda: "ddp"),
    "accelerate": with_accelerate,
    "sampler": with_a_growing_sampler,
    # Its noise scale is near what growth needs, so that must be fresh.
    "lightning-zero": lambda name: with_lightning(
        name, lambda: "ddp", WithZero, {"settings": {"esfit": {"interval": 5}}}
    ),
    "lightning-fsdp2": lambda name: with_lightning(name, lambda: ModelParallelStrategy(2, 1), Sharded),
    "transformers-fsdp2": lambda name: with_transformers(name, turn_on_fsdp),
}

if __name__ == "__main__":
    rank = int(sys.argv[1])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=Path("store").resolve().as_uri(), rank=rank, world_size=2)
    Path(f"{rank}.json").write_text(json.dumps({name: JOBS[name](name) for name in sys.argv[2:]}))
    dist.barrier()
    dist.destroy_process_group()
