"""How many samples the loop has used, and how many it is asked to use next."""

from dataclasses import dataclass, field
from typing import Any

from estune.torch._sampler import BatchSampler


@dataclass
class Progress:
    samples: int = 0
    asked: list[int] = field(default_factory=list)
    """The first batch size and each larger one asked for since, over all passes and ranks."""
    refused: int = 0


@dataclass
class Sizes:
    per_pass: int | None
    sampler: BatchSampler | None
    can_grow: bool
    total_steps: int | None
    total_samples: int | None
    progress: Progress = field(default_factory=Progress)
    announced: int | None = None
    """The size of the coming pass, if the loop has given it."""
    is_known: bool = False

    def upcoming(self) -> int:
        size = self.announced or (self.sampler.upcoming() if self.sampler else self.per_pass)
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
        first = self.progress.asked[0] if self.progress.asked else batch_size
        return self.total_samples or (self.total_steps or 0) * first

    def describe(self, line: dict[str, Any]) -> None:
        if budget := self.budget(line["batch_size"]):
            line["budget"] = budget
        if not self.can_grow:
            line["fixed_batch"] = True
        if self.sampler:
            line["population"] = self.sampler.population
        if self.progress.refused:
            line["refused_batch"] = self.progress.refused

    def advance(self, used: int, asked: int) -> None:
        progress = self.progress
        progress.samples, progress.refused = progress.samples + used, 0
        progress.asked = progress.asked or [used]
        if self.can_grow and asked and asked != progress.asked[-1]:
            self._ask(asked)

    def _ask(self, size: int) -> None:
        first, *later = self.progress.asked
        self.progress.asked = [first, *(earlier for earlier in later if earlier < size), *([size] * (size != first))]
        if self.sampler:
            self.sampler.batch_size = -(-self.sampler.first_batch_size * size // first)

    def refuse(self) -> None:
        """Drop the batch that did not fit, and go back to the size before."""
        self.announced = None
        if self.sampler:
            failed = self.sampler.upcoming()
            self.sampler.use(failed)
            if failed > self.sampler.batch_size:  # It was drawn before an earlier refusal.
                return
        if len(self.progress.asked) < 2:
            raise RuntimeError("the batch has not grown, so there is no smaller size to go back to")
        self.progress.refused = self.progress.asked[-1]
        self._ask(self.progress.asked[-2])
