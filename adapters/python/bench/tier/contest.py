"""Runs the baseline and the chosen methods on one task, or takes them from the ledger."""

import hashlib
import math
import sys
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch

from .ledger import Key, Ledger
from .methods import ESTUNE, PEERS, Method, grouped, swept, tuned
from .sweep import best_setting
from .task import Data, Task
from .training import Result, Run

REVISION = 1  # Raise it with any change to the code of a task, a peer or the loop that changes their runs.
METHODS = (*ESTUNE, *PEERS, "groups")


@dataclass(frozen=True)
class Row:
    task: Task
    decay: str
    rate: float
    baseline: list[Result]  # One for each seed.
    methods: dict[str, list[Result]]


@dataclass
class Contest:
    task: Task
    path: Path
    ledger: Ledger
    device: torch.device
    seeds: int = 1
    config: Path | None = None
    logs: Path | None = None

    @cached_property
    def data(self) -> Data:
        return self.task.data(self.path)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{REVISION} {self.task} {self.device.type}".encode())
        for file in (
            [self.path / "train.tsv", self.path / "dev.tsv"] if self.task.source == "sentences" else [self.path]
        ):
            digest.update(file.read_bytes())
        return digest.hexdigest()[:12]

    def row(self, methods: list[str]) -> Row:
        decay, rate = best_setting(
            lambda decay, rate: self.baseline(decay, rate, 0).loss["end"] or math.inf, self.task.first_rate
        )
        has_groups = type(self.task).group_factor is not Task.group_factor
        seeds = range(self.seeds)
        baseline = [self.baseline(decay, rate, seed) for seed in seeds]
        results = {
            name: [self.method(name, decay, rate, seed) for seed in seeds]
            for name in methods
            if name != "groups" or has_groups
        }
        return Row(self.task, decay, rate, baseline, results)

    def baseline(self, decay: str, rate: float, seed: int) -> Result:
        return self.recall(decay, rate, seed, partial(swept, decay=decay, rate=rate))

    def method(self, name: str, decay: str, rate: float, seed: int) -> Result:
        if name in PEERS:
            return self.recall(name, None, seed, PEERS[name])
        if name == "groups":
            return self.recall(f"groups-{decay}", rate, seed, partial(grouped, decay=decay, rate=rate))
        # The key says nothing of estune's version or settings, so its runs are recorded but never recalled.
        log = self.logs / f"{self.task.name}-{name}-{seed}.jsonl" if self.logs else None
        return self.train(self.key(name, None, seed), partial(tuned, method=name, config=self.config, log=log))

    def key(self, name: str, rate: float | None, seed: int) -> Key:
        return Key(self.task.name, self.fingerprint, name, rate, seed)

    def recall(self, name: str, rate: float | None, seed: int, method: Method) -> Result:
        key = self.key(name, rate, seed)
        return self.ledger.find(key) or self.train(key, method)

    def train(self, key: Key, method: Method) -> Result:
        result = Run(self.task, self.data, key.seed, self.device).train(method)
        self.ledger.add(key, result)
        setting = f"{key.method} at 2^{math.log2(key.rate):g}" if key.rate else key.method
        print(f"{key.task}, {setting}, seed {key.seed}: {result.loss['end']} in {result.seconds} s", file=sys.stderr)
        return result
