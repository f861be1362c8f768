"""Finished runs, one JSON line each, so that none is trained twice."""

import contextlib
import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from .training import Result

SHIPPED = Path(__file__).with_name("measured.jsonl")


@dataclass(frozen=True)
class Key:
    task: str
    fingerprint: str
    method: str
    rate: float | None
    seed: int


class Ledger:
    """Several processes may share one: each look-up reads it anew, and each line is one appending write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def find(self, key: Key) -> Result | None:
        for path in (self.path, SHIPPED):
            for line in reversed(path.read_bytes().splitlines()):
                with contextlib.suppress(ValueError, KeyError, TypeError):  # A run whose line was cut is run again.
                    entry = json.loads(line)
                    if Key(**part(entry, Key)) == key:
                        return Result(**part(entry, Result))
        return None

    def add(self, key: Key, result: Result) -> None:
        after_cut_line = self.path.read_bytes()[-1:] not in (b"", b"\n")
        with self.path.open("ab", buffering=0) as file:
            file.write(b"\n" * after_cut_line + json.dumps(asdict(key) | asdict(result)).encode() + b"\n")


def part(entry: dict[str, Any], kind: type[Key | Result]) -> dict[str, Any]:
    return {field.name: entry[field.name] for field in fields(kind)}
