"""A batch sampler whose batches grow."""

from collections import deque
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from estune.torch._ranks import Ranks


class BatchSampler(Sampler[list[int]]):
    """Shuffled epochs in batches of the size that estune asks for.

    Give it to a DataLoader as batch_sampler, and to wrap as sampler. In a data-parallel run each rank gets an equal
    share of every epoch, and batch_size counts one rank's samples. With drop_last, an epoch leaves out the samples that
    do not fill a batch of the first size.
    """

    def __init__(
        self,
        data: Sized | int,
        batch_size: int,
        *,
        seed: int = 0,
        drop_last: bool = False,
        distributed: "dist.ProcessGroup | bool" = True,
    ) -> None:
        ranks = Ranks(distributed)
        self.population = data if isinstance(data, int) else len(data)
        if batch_size < 1:
            raise ValueError(f"batch_size is {batch_size}; it must be at least 1")
        self._share = self.population // ranks.count
        self._share -= self._share % batch_size if drop_last else 0
        if self._share < 1:
            raise ValueError(f"{self.population} samples are too few for one batch")
        self._rank, self._ranks, self._seed = ranks.index, ranks.count, seed
        self.first_batch_size = self.batch_size = batch_size
        self._epoch, self._used, self._is_resuming = -1, 0, False
        # A DataLoader draws ahead, so the batch in training may be older and smaller than the latest.
        self._drawn: deque[int] = deque()

    def __len__(self) -> int:
        """The batches in an epoch, at the present size."""
        return -(-self._share // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        if not self._is_resuming or self._used >= self._share:
            self._epoch, self._used, self._drawn = self._epoch + 1, 0, deque()
        planned, self._drawn, self._is_resuming = self._drawn, deque(), False
        generator = torch.Generator().manual_seed((self._seed * 1_000_003 + self._epoch) % 2**63)
        order = torch.randperm(self.population, generator=generator, device="cpu")[self._rank :: self._ranks]
        at = self._used
        while at < self._share:
            size = min(planned.popleft() if planned else self.batch_size, self._share - at)
            self._drawn.append(size)
            yield order[at : at + size].tolist()
            at += size

    def upcoming(self) -> int:
        """The size of the oldest batch that has not been trained on."""
        return self._drawn[0] if self._drawn else self.batch_size

    def use(self, samples: int) -> None:
        """Count samples as trained on."""
        while samples and self._drawn:
            taken = min(samples, self._drawn[0])
            samples, self._used = samples - taken, self._used + taken
            self._drawn[0] -= taken
            if not self._drawn[0]:
                self._drawn.popleft()

    def state_dict(self) -> dict[str, Any]:
        """The place in the data. The optimizer's state_dict includes it."""
        return {
            "seed": self._seed,
            "epoch": self._epoch,
            "used": self._used,
            "drawn": list(self._drawn),
            "batch_size": self.batch_size,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seed, self._epoch, self._used = state["seed"], state["epoch"], state["used"]
        self._drawn, self.batch_size, self._is_resuming = deque(state["drawn"]), state["batch_size"], self._epoch >= 0
