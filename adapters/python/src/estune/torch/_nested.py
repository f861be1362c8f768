"""Tensors in the containers that modules take and return."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from estune.torch import _private


def tensors_in(value: Any, depth: int = 8) -> Iterator[Tensor]:
    """depth bounds the search, as a container may hold itself."""
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, depth - 1)
    elif isinstance(value, Distribution) or (dataclasses.is_dataclass(value) and not callable(value)):
        yield from tensors_in(getattr(value, "__dict__", ()), depth)


def mapped(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """A copy of the lists, tuples and dicts, with leaf applied to all else."""
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = mapped(item, leaf)
        return result
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [mapped(item, leaf) for item in value]
        kind: Any = type(value)
        return tuple.__new__(kind, items) if _private.is_named_tuple(value) else kind(items)
    return leaf(value)
