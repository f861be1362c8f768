"""The chain in its child process. In a data-parallel run the first rank owns it, and the others get its decisions."""

import contextlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from estune._pipe import Pipe, PipeError
from estune.torch._ranks import Ranks

_NOT_SHARED = ("events", "signals", "stop_reason", "plan")
logger = logging.getLogger("estune")


class Decision(NamedTuple):
    step_size: float
    batch_size: int
    """0 if no plugin asks for one."""
    skip: bool
    keep: bool
    go_back: bool
    measure: Collection[str]
    average: dict[str, float] | None


class Plan(NamedTuple):
    """Updates that the chain has decided ahead."""

    steps: int
    batch_size: int
    step_size: float
    max_loss: float
    max_grad_norm_sq: float
    shrink_above: float = 0.0
    own_factor: float = 0.0
    average: dict[str, float] | None = None

    def is_for(self, line: Mapping[str, Any]) -> bool:
        return line["batch_size"] == self.batch_size and (self.average is None or "can_average" in line)

    def ceiling(self, own_step_size: float) -> float:
        return min(self.step_size, own_step_size * self.own_factor) if self.own_factor else self.step_size

    def decision(self, line: Mapping[str, Any]) -> Decision | None:
        """That of a step within the plan's bounds."""
        if "non_finite" in line or line["loss"] > self.max_loss or line["grad_norm_sq"] > self.max_grad_norm_sq:
            return None
        rate = self.ceiling(line["own_step_size"])
        if 0 < self.shrink_above < line["grad_norm_sq"]:
            rate = min(rate, self.step_size * (self.shrink_above / line["grad_norm_sq"]))
        return Decision(rate, 0, False, False, False, (), self.average)


class Chain:
    def __init__(self, flags: Sequence[str], ranks: Ranks) -> None:
        self._ranks = ranks
        self._pipe: Pipe | None = None
        self._last_replies: dict[object, dict[str, Any]] = {}
        self._is_behind = self.is_stopped = False
        self.first_state: str | None = None
        self.events: list[dict[str, Any]] = []
        self.event_counts = Counter[str]()
        self.plan: Plan | None = None
        self._planned_steps = 0

        def start() -> dict[str, Any]:
            self._pipe = Pipe("--terse", "--quiet", *flags)
            self.first_state = self._pipe.ask({"command": "save"})["state"]
            return self._pipe.ask({"command": "status"})

        self.first_measure = self._share(start).measure

    def decide(self, line: dict[str, Any]) -> Decision:
        """A plan spares all but the last of its steps the round trip."""
        self.events = []
        plan = self.plan if self._planned_steps > 1 and self._ranks.count == 1 and "command" not in line else None
        if plan and self._pipe and plan.is_for(line) and (decision := plan.decision(line)):
            self._pipe.put_off(line | {"late": True})
            self._planned_steps, self._is_behind = self._planned_steps - 1, True
            return decision
        return self._share(lambda: self.ask(line))

    def catch_up(self) -> None:
        """Report the steps that were put off. No decision depends on when this is called."""
        if self._is_behind and self._pipe:
            self._take_news(self._pipe.catch_up())

    def refuse_batch(self) -> int:
        """The size to go back to. Every rank must call it."""
        return self.decide({"command": "refuse_batch"}).batch_size

    def restore(self, state: str | None) -> None:
        self._take_plan(self.ask({"command": "restore", "state": state}))

    def places(self, size: int) -> list[int]:
        places: list[int] = self.ask({"command": "places", "size": size}).get("places", [])
        return places

    def ask(self, line: Mapping[str, Any]) -> dict[str, Any]:
        """The reply on the first rank, and nothing on the others."""
        if self._last_replies and line.get("command") in self._last_replies:
            return self._last_replies[line["command"]]
        self._ranks.follow()
        if self._pipe and self._ranks.index > 0:  # It was started before the ranks were known.
            self._pipe.close()
            self._pipe = None
        if not self._pipe:
            return {}
        if "command" in line:  # Its refusal must not take their events along.
            self.catch_up()
        *late, reply = self._pipe.catch_up(line)
        self._take_news(late)
        return reply

    def _share(self, ask: Callable[[], dict[str, Any]]) -> Decision:
        if self._ranks.count == 1:
            return self._read(ask())
        if self._ranks.index > 0:
            self.ask({})
            if not (message := self._ranks.from_first("")).startswith("{"):
                raise PipeError(f"estune failed on the first rank: {message}")
            return self._read(json.loads(message))
        try:
            reply = ask()
        except BaseException as error:  # The other ranks are waiting.
            self._ranks.from_first(repr(error))
            raise
        self._ranks.from_first(json.dumps({key: value for key, value in reply.items() if key not in _NOT_SHARED}))
        return self._read(reply)

    def _take_news(self, replies: Sequence[dict[str, Any]]) -> None:
        self._is_behind = False
        for reply in replies:
            self.is_stopped |= "stop" in reply
            for event in reply.get("events", ()):
                self.events.append(event)
                self.event_counts[event["name"]] += 1
                logger.log(logging.WARNING if "warning" in event else logging.INFO, "estune: %s", event["message"])

    def _take_plan(self, reply: dict[str, Any]) -> None:
        self.plan = Plan(**reply["plan"]) if "plan" in reply else None
        self._planned_steps = self.plan.steps if self.plan else 0

    def _read(self, reply: dict[str, Any]) -> Decision:
        self._take_news([reply])
        self._take_plan(reply)
        step_size, batch_size = float(reply.get("step_size", 0)), reply.get("next_batch_size", 0)
        skip, keep, go_back = "skip" in reply, "keep" in reply, "go_back" in reply
        return Decision(step_size, batch_size, skip, keep, go_back, reply.get("measure", ()), reply.get("average"))

    def close(self) -> None:
        """The state and the signals can still be read afterwards."""
        with contextlib.suppress(PipeError):
            self._last_replies = {command: self.ask({"command": command}) for command in ("save", "status")}
        if self._pipe:
            self._pipe.close()
