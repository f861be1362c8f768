"""Turns the adapter's records into plain data that torch.load reads with weights_only, and back."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from estune.torch._batch import Batch, Squares
from estune.torch._kept import Kept
from estune.torch._observer import Clipping
from estune.torch._probe import Probe
from estune.torch._sizes import Progress

FORMAT = 1
_RECORDS = {record.__name__: record for record in (Batch, Squares, Clipping, Kept, Probe, Progress)}


def pack(value: Any, params: Sequence[Tensor]) -> Any:
    """A copy of value in which parameters, as keys, are replaced by their place in params."""
    places = {p: place for place, p in enumerate(params)}

    def packed(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return {"record": type(value).__name__, **packed(vars(value))}
        if isinstance(value, dict):
            return {f"#{places[key]}" if isinstance(key, Tensor) else key: packed(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [packed(item) for item in value]
        return value.detach().clone() if isinstance(value, Tensor) else value

    return packed(value)


def unpack(value: Any, params: Sequence[Tensor], owner: Tensor | None = None, *, on_host: bool = False) -> Any:
    """The inverse of pack. Tensors go to the device of the parameter that they belong to, but for the kept copy's."""
    if isinstance(value, list):
        return [unpack(item, params) for item in value]
    if isinstance(value, Tensor):
        return value.to("cpu" if on_host else (params[0] if owner is None else owner).device, copy=True)
    if not isinstance(value, dict):
        return value
    items: dict[Any, Any] = {}
    on_host |= value.get("record") == Kept.__name__
    for key, item in value.items():
        param = params[int(key[1:])] if key.startswith("#") else None
        items[key if param is None else param] = unpack(item, params, param, on_host=on_host)
    return _RECORDS[items.pop("record")](**items) if "record" in items else items
