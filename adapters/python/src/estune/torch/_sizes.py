"""How many samples the loop has used, and how many it is asked to use next."""

from dataclasses import dataclass, field
from typing import Any

from estune.torch._sampler import BatchSampler

_LAGGING_UPDATES = 30


@dataclass
class Progress:
    samples: int = 0
    first: int = 0
    """The size of the first update's batch, over all passes and ranks, or 0 before it."""
    asked: int = 0
    """The size that the chain last asked for, or 0."""
    steps: int = 0
    """The loop's calls of step, merged and skipped ones included."""
    lagging: int = 0
    """The updates in a row whose batch was well under the size asked."""


@dataclass
class Sizes:
    per_pass: int | None
    sampler: BatchSampler | None
    can_grow: bool
    merge_steps: bool
    total_steps: int | None
    total_samples: int | None
    progress: Progress = field(default_factory=Progress)
    announced: int | None = None
    """The size of the coming pass, if the loop has given it."""
    is_known: bool = False
    _was_over: bool = False

    @property
    def merges(self) -> bool:
        return self.merge_steps or bool(self.sampler and self.sampler.is_fixed)

    def upcoming(self) -> int:
        size = self.announced or (self.sampler.upcoming(self.per_pass) if self.sampler else self.per_pass)
        self.is_known |= size is not None
        return size or 1

    def take(self) -> int:
        """The size of the pass that has just been made."""
        size, self.announced = self.upcoming(), None
        if self.sampler:
            self.sampler.use(size)
        return size

    def budget(self, batch_size: int) -> int:
        """The run's length in samples, or 0. batch_size is that of the step in hand."""
        return self.total_samples or (self.total_steps or 0) * (self.progress.first or batch_size)

    def steps_to_merge(self) -> int:
        return max(1, round(self.progress.asked / self.progress.first)) if self.merges and self.progress.first else 1

    def is_over(self, waiting: int = 0) -> bool:
        """Whether the run has its stated length, with so many samples yet to go into an update."""
        if self.merge_steps and self.total_steps:
            return self.progress.steps >= self.total_steps
        return 0 < self.budget(0) <= self.progress.samples + waiting

    def is_just_over(self) -> bool:
        """Whether the latest step was the last of the stated length. It says so once."""
        was_over, self._was_over = self._was_over, self.is_over()
        return self._was_over and not was_over

    def is_ignored(self) -> bool:
        """Whether the loop has just shown that it does not follow growth. A sampler in use only lags."""
        return self.progress.lagging == _LAGGING_UPDATES and not (self.sampler and self.sampler.is_in_use)

    def describe(self, line: dict[str, Any]) -> None:
        if budget := self.budget(line["batch_size"]):
            line["budget"] = budget
        if not self.can_grow:
            line["fixed_batch"] = True
        if self.sampler:
            line["population"] = self.sampler.population

    def advance(self, used: int, asked: int) -> None:
        self.progress.samples += used
        self.progress.lagging = self.progress.lagging + 1 if used < 0.75 * self.progress.asked else 0
        self.progress.first = self.progress.first or used
        if asked:
            self.follow(asked)

    def follow(self, asked: int) -> None:
        self.progress.asked = asked
        if self.sampler and not self.merges:
            self.sampler.batch_size = -(-self.sampler.first_batch_size * asked // self.progress.first)

    def drop_batch(self) -> bool:
        """Pass over the coming batch. Returns False if it was drawn before an earlier refusal made batches smaller."""
        self.announced = None
        if not self.sampler:
            return True
        size = self.sampler.upcoming()
        self.sampler.use(size)
        return size <= self.sampler.batch_size
