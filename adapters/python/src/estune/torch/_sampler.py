"""A batch sampler whose batches grow."""

from collections import deque
from collections.abc import Iterator, Mapping, Sized
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, Sampler

from estune.torch._callers import is_called_by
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
        distributed: dist.ProcessGroup | bool = True,
    ) -> None:
        if isinstance(data, DistributedSampler):  # Lightning's DDP makes a new sampler around one of its own.
            seed, data = data.seed, cast(Sized, data.dataset)
        self.population = data if isinstance(data, int) else len(data)
        if batch_size < 1:
            raise ValueError(f"batch_size is {batch_size}; it must be at least 1")
        self._ranks, self._seed, self._drops_last = Ranks(distributed), seed, drop_last
        self.first_batch_size = self.batch_size = batch_size
        self.is_fixed = self._is_dealt_outside = False
        """Whether a trainer has counted the batches. They then stay as they are, and the optimizer merges steps."""
        self._epoch, self._used, self._is_resuming = -1, 0, False
        # A DataLoader draws ahead, so the batch in training may be older and smaller than the latest.
        self._drawn: deque[int] = deque()
        self._share()

    def _dealers(self) -> int:
        """How many ranks this sampler divides the data among."""
        return 1 if self._is_dealt_outside else self._ranks.count

    def _share(self) -> int:
        """The samples that an epoch yields here."""
        self._ranks.follow()
        share = self.population // self._dealers()
        share -= share % self.first_batch_size if self._drops_last else 0
        if share < 1:
            raise ValueError(f"{self.population} samples are too few for one batch")
        return share

    def _follow_driver(self) -> None:
        self._is_dealt_outside |= is_called_by("accelerate")  # It gives each rank every n-th batch.
        self.is_fixed |= self._is_dealt_outside or is_called_by("lightning", "pytorch_lightning", "lightning_fabric")
        if self.is_fixed:
            self.batch_size = self.first_batch_size

    @property
    def drop_last(self) -> bool:
        self._follow_driver()  # Lightning asks just before it puts its own copy in this one's place.
        return self._drops_last

    @property
    def is_in_use(self) -> bool:
        return self._epoch >= 0

    def __len__(self) -> int:
        """The batches in an epoch, at the present size."""
        self._follow_driver()
        return -(-self._share() // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        self._follow_driver()
        share, dealers = self._share(), self._dealers()
        if not self._is_resuming or self._used >= share:
            self._epoch, self._used, self._drawn = self._epoch + 1, 0, deque()
        planned, self._drawn, self._is_resuming = self._drawn, deque(), False
        generator = torch.Generator().manual_seed((self._seed * 1_000_003 + self._epoch) % 2**63)
        order = torch.randperm(self.population, generator=generator, device="cpu")
        order, at = order[self._ranks.index % dealers :: dealers], self._used
        while at < share:
            size = min(planned.popleft() if planned else self.batch_size, share - at)
            self._drawn.append(size)
            yield order[at : at + size].tolist()
            at += size

    def upcoming(self, otherwise: int | None = None) -> int:
        """The size of the oldest batch that has not been trained on. A loop that draws none has not grown."""
        if not self.is_in_use:
            return otherwise or self.first_batch_size
        # Accelerate fills up the ranks' last batches.
        is_filled = self._dealers() < self._ranks.count
        return self._drawn[0] if self._drawn and not is_filled else self.batch_size

    def use(self, samples: int) -> None:
        """Count samples as trained on."""
        samples *= self._ranks.count // self._dealers()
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
