"""What the trainers' integrations share."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from estune.torch import TunedOptimizer
from estune.torch._update import largest_rate_and_ratios


class Run:
    """One call of a trainer's train or fit. The optimizer's events are kept until the trainer next logs."""

    def __init__(self, optimizer: TunedOptimizer, options: Mapping[str, Any]) -> None:
        self.optimizer = optimizer
        self._has_own_length = bool(options.get("total_steps") or options.get("total_samples"))

    def expect_steps(self, steps: float) -> None:
        """Said before every step, as a checkpoint or a step that the scaler drops puts the two counts apart."""
        if not self._has_own_length and 0 < steps < math.inf:
            self.optimizer.expect_steps(int(steps))

    def take_events(self) -> dict[str, float]:
        """How often each event has happened since the last call. Numbers are all that every tracker takes."""
        (chain := self.optimizer._settled().chain).catch_up()
        counts = chain.event_counts
        taken: dict[str, float] = {f"estune/event/{name}": count for name, count in counts.items()}
        counts.clear()
        return taken

    def known_step_size(self) -> float:
        """The latest that does not have to be waited for."""
        return self.optimizer._run.step_size

    def take_metrics(self) -> dict[str, float]:
        return {f"estune/{name}": value for name, value in self.optimizer.metrics().items()} | self.take_events()

    def rates(self) -> list[float]:
        """The rate of each parameter group in the latest update."""
        return [self.optimizer.step_size * ratio for ratio in largest_rate_and_ratios(self.optimizer.param_groups)[1]]

    def log_evaluation(self, loss: Any, accuracy: Any) -> None:
        """Either may be None. The log has no place for a loss that is not finite, or an accuracy in percent."""
        loss = float(loss) if loss is not None and math.isfinite(loss) else None
        accuracy = float(accuracy) if accuracy is not None and 0 <= accuracy <= 1 else None
        if loss is not None or accuracy is not None:
            self.optimizer.log_evaluation(loss=loss, accuracy=accuracy)


def samples_in(batch: Any, usual: int | None, is_last: bool) -> int:
    """The loader's word comes first, as a tensor's first dimension may be time, nodes or one packed row."""
    if usual and not is_last:
        return usual
    rows = _rows(batch) or usual or 1
    return min(rows, usual or rows)


def _rows(batch: Any) -> int:
    if isinstance(batch, Tensor):
        return len(batch) if batch.ndim else 0
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(_rows, parts)), 0)
