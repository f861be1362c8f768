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
    stop: bool
    keep: bool
    go_back: bool
    measure: Collection[str]
    average: dict[str, float] | None


class Chain:
    def __init__(self, flags: Sequence[str], ranks: Ranks) -> None:
        self._ranks = ranks
        self._pipe: Pipe | None = None
        self._last_replies: dict[object, dict[str, Any]] = {}
        self.first_state: str | None = None
        self.events: list[dict[str, Any]] = []
        self.event_counts = Counter[str]()
        self.plan: dict[str, Any] | None = None

        def start() -> dict[str, Any]:
            self._pipe = Pipe("--terse", "--quiet", *flags)
            self.first_state = self._pipe.ask({"command": "save"})["state"]
            return self._pipe.ask({"command": "status"})

        self.first_measure = self._share(start).measure

    def decide(self, line: Mapping[str, Any]) -> Decision:
        return self._share(lambda: self.ask(line))

    def refuse_batch(self) -> int:
        """The size to go back to. Every rank must call it."""
        return self.decide({"command": "refuse_batch"}).batch_size

    def restore(self, state: str | None) -> None:
        self.plan = self.ask({"command": "restore", "state": state}).get("plan")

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
        return self._pipe.ask(line) if self._pipe else {}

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

    def _read(self, reply: dict[str, Any]) -> Decision:
        self.events = reply.get("events", [])
        self.plan = reply.get("plan")
        for event in self.events:
            self.event_counts[event["name"]] += 1
            logger.log(logging.WARNING if "warning" in event else logging.INFO, "estune: %s", event["message"])
        step_size, batch_size = float(reply.get("step_size", 0)), reply.get("next_batch_size", 0)
        skip, stop, keep, go_back = "skip" in reply, "stop" in reply, "keep" in reply, "go_back" in reply
        return Decision(
            step_size, batch_size, skip, stop, keep, go_back, reply.get("measure", ()), reply.get("average")
        )

    def close(self) -> None:
        """The state and the signals can still be read afterwards."""
        with contextlib.suppress(PipeError):
            self._last_replies = {command: self.ask({"command": command}) for command in ("save", "status")}
        if self._pipe:
            self._pipe.close()
