"""What a plugin's author implements and receives."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence

from .plugin_pb2 import Input, Output, Spec


def setting[T](default: T, doc: str) -> T:
    """A field of a settings dataclass, with the sentence that `estune plugins` shows for it."""
    return dataclasses.field(default=default, metadata={"doc": doc})


@dataclasses.dataclass(frozen=True)
class Step:
    """What a plugin sees of one step."""

    input: Input
    sample_grads: Sequence[memoryview[float]]
    """Each sample's gradient, if the plugin asked for it. numpy.asarray takes a row without a copy."""

    def number(self, name: str) -> float | None:
        """A declared numeric signal, or None while it is unknown."""
        return next((reading.number for reading in self.input.signals if reading.name == name), None)

    def label(self, name: str) -> str | None:
        """A declared text signal, or None while it is unknown."""
        return next((reading.label for reading in self.input.signals if reading.name == name), None)


class Plugin(ABC):
    """One part of a chain. Its methods are called one at a time."""

    @abstractmethod
    def spec(self) -> Spec:
        """The plugin's name, role and signals."""

    @abstractmethod
    def step(self, step: Step, out: Output) -> None:
        """Answer one step by filling out. After an exception the plugin gets no more steps."""

    def save(self) -> bytes:
        """The state to keep in a checkpoint. A plugin that has any overrides this and restore."""
        return b""

    def restore(self, version: int, state: bytes) -> None:
        """Load what save gave under that state_version, or raise and change nothing."""
        raise NotImplementedError("it overrides save but not restore")

    def close(self) -> None:  # noqa: B027
        """Finish any files. It is called once, also when the host has died."""
