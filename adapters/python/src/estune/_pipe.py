"""The client of `estune pipe`."""

import contextlib
import json
import os
import subprocess
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, cast

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode
_EXIT_SECONDS = 10


class PipeError(RuntimeError):
    """estune refused a line, or its process could not start or has ended."""


def _binary() -> str:
    bundled = Path(__file__).with_name("bin") / ("estune-pipe.exe" if os.name == "nt" else "estune-pipe")
    return os.environ.get("ESTUNE_BINARY") or str(bundled)


class Pipe:
    """A child process that runs `estune pipe` with the given flags. It ends with this object or this process."""

    def __init__(self, *flags: str) -> None:
        try:
            self._child = subprocess.Popen([_binary(), "pipe", *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        except OSError as error:
            raise PipeError(f"cannot start estune ({error}); install the wheel, or set ESTUNE_BINARY") from error
        self._lines = cast(IO[bytes], self._child.stdin)
        self._replies = cast(IO[bytes], self._child.stdout)
        self._unanswered = False
        self._end = weakref.finalize(self, _end, self._child)
        _pipes.add(self)
        self.ask({"command": "status"})

    @property
    def pid(self) -> int:
        return self._child.pid

    def ask(self, line: Mapping[str, Any]) -> dict[str, Any]:
        """Send a step or a command, and return the reply."""
        if not self._end.alive:
            raise PipeError("this connection to estune is closed, or belongs to the parent of a forked process")
        if self._unanswered:  # Ctrl-C came between a line and its reply.
            self._replies.readline()
        data = (_encode(line) + "\n").encode()
        with contextlib.suppress(OSError):  # The missing reply reports it.
            self._lines.write(data)
            self._unanswered = True
            self._lines.flush()
        text = self._replies.readline()
        self._unanswered = False
        if not text.endswith(b"\n"):
            raise PipeError(f"estune has ended with status {self._child.wait()}; its message is on standard error")
        reply: dict[str, Any] = _decode(text.decode())[0]
        if "error" in reply:
            raise PipeError(reply["error"])
        return reply

    def close(self) -> None:
        """End the child, once it has finished its log and stopped its plugins."""
        self._end()

    def __enter__(self) -> "Pipe":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _end(child: "subprocess.Popen[bytes]") -> None:
    try:
        child.communicate(timeout=_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        child.communicate()


_pipes: "weakref.WeakSet[Pipe]" = weakref.WeakSet()


def _let_go_after_fork() -> None:
    """A forked worker that kept the child's input open would keep the child alive."""
    for pipe in _pipes:
        if pipe._end.detach():
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, pipe._lines.fileno(), inheritable=False)
            os.close(null)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_after_fork)
