"""The client of `estune pipe`."""

import json
import os
import subprocess
import uuid
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, cast

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode
_READ_SIZE = 1 << 13
_EXIT_SECONDS = 60


class PipeError(RuntimeError):
    """estune refused a line, or its process could not start or has ended."""


def _binary() -> str:
    bundled = Path(__file__).with_name("bin") / ("estune-pipe.exe" if os.name == "nt" else "estune-pipe")
    return os.environ.get("ESTUNE_BINARY") or str(bundled)


class Pipe:
    """A child process that runs `estune pipe` with the given flags. It ends with this object or this process."""

    def __init__(self, *flags: str) -> None:
        try:
            self._child = subprocess.Popen(
                [_binary(), "pipe", *flags], bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        except OSError as error:
            raise PipeError(f"cannot start estune ({error}); install the wheel, or set ESTUNE_BINARY") from error
        self._lines = cast(IO[bytes], self._child.stdin)
        self._replies = cast(IO[bytes], self._child.stdout)
        self._is_asking = self._was_interrupted = False
        self._unsent: list[Mapping[str, Any]] = []
        self._end = weakref.finalize(self, _end, self._child, self._unsent)
        _pipes.add(self)
        self.ask({"command": "status"})

    @property
    def pid(self) -> int:
        return self._child.pid

    def ask(self, line: Mapping[str, Any]) -> dict[str, Any]:
        """Send a step or a command, and return the reply."""
        return self.catch_up(line)[-1]

    def put_off(self, line: Mapping[str, Any]) -> None:
        """Have a line sent with the next ones, or at the end. Waking the child costs more than answering a line."""
        self._check_free()
        self._unsent.append(line)

    def _check_free(self) -> None:
        if not self._end.alive:
            raise PipeError("this connection to estune is closed, or belongs to the parent of a forked process")
        if self._is_asking:
            raise PipeError("estune is in the middle of a step")

    def catch_up(self, *lines: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Send the lines that were put off and then these, and return the replies to all."""
        self._check_free()
        self._is_asking = True
        try:
            self._unsent += lines
            if self._was_interrupted:  # By Ctrl-C, which may have left half a line or an unread reply.
                mark = uuid.uuid4().hex
                text = self._exchange(f'\n{{"command":"{mark}"}}\n'.encode(), 1)
                while mark.encode() not in text:
                    text = self._exchange(b"", 1)
            self._was_interrupted, count = True, len(self._unsent)
            text = self._exchange(_take(self._unsent), count)
            self._was_interrupted = False
        finally:
            self._is_asking = False
        replies: list[dict[str, Any]] = _decode("[" + text[:-1].decode().replace("\n", ",") + "]")[0]
        for reply in replies:
            if "error" in reply:
                raise PipeError(reply["error"])
        return replies

    def _exchange(self, data: bytes, count: int) -> bytes:
        """Returns at least count whole lines."""
        try:
            while data:
                data = data[self._lines.write(data) :]
        except OSError:
            pass  # The child's last words, or their absence, tell more.
        pieces: list[bytes] = []
        while count > 0 or (pieces and not pieces[-1].endswith(b"\n")):
            if not (piece := self._replies.read(_READ_SIZE)):
                raise PipeError(f"estune has ended with status {self._child.wait()}")
            pieces.append(piece)
            count -= piece.count(b"\n")
        return b"".join(pieces)

    def close(self) -> None:
        """End the child, once it has finished its log and stopped its plugins."""
        self._end()

    def __enter__(self) -> Pipe:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _take(unsent: list[Mapping[str, Any]]) -> bytes:
    lines, unsent[:] = unsent[:], []
    return "".join([_encode(line) + "\n" for line in lines]).encode()


def _end(child: subprocess.Popen[bytes], unsent: list[Mapping[str, Any]]) -> None:
    try:
        child.communicate(_take(unsent), timeout=_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        child.communicate()


_pipes: weakref.WeakSet[Pipe] = weakref.WeakSet()


def _let_go_after_fork() -> None:
    """A forked worker that kept the child's input open would keep the child alive."""
    for pipe in _pipes:
        if pipe._end.detach():
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, pipe._lines.fileno(), inheritable=False)
            os.close(null)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_after_fork)
