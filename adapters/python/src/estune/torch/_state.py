"""Turns the adapter's records into plain data that torch.load reads with weights_only, and back."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from estune.torch._batch import Batch, Squares
from estune.torch._kept import Kept
from estune.torch._merge import Merge
from estune.torch._probe import Probe
from estune.torch._repeater import Route
from estune.torch._sizes import Progress
from estune.torch._vectors import copied

FORMAT = 2
_RECORDS = {record.__name__: record for record in (Batch, Squares, Kept, Merge, Probe, Progress, Route)}


def pack(value: Any, params: Sequence[Tensor]) -> Any:
    """A copy of value in which parameters, as keys, are replaced by their place in params."""
    places = {p: place for place, p in enumerate(params)}

    def packed(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return {"record": type(value).__name__, **packed(vars(value))}
        if isinstance(value, dict):
            return {f"#{places[key]}" if isinstance(key, Tensor) else key: packed(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(packed(item) for item in value)
        return copied(value, value.device) if isinstance(value, Tensor) else value

    return packed(value)


def unpack(value: Any, params: Sequence[Tensor], owner: Tensor | None = None, *, on_host: bool = False) -> Any:
    """The inverse of pack. Tensors go to the device of the parameter that they belong to, but for the kept copy's."""
    if type(value) in (list, tuple):
        return type(value)(unpack(item, params, owner, on_host=on_host) for item in value)
    if isinstance(value, Tensor):
        return copied(value, "cpu" if on_host else (params[0] if owner is None else owner).device)
    if not isinstance(value, dict):
        return value
    items: dict[Any, Any] = {}
    on_host |= value.get("record") == Kept.__name__
    for key, item in value.items():
        param = params[int(key[1:])] if isinstance(key, str) and key.startswith("#") else None
        items[key if param is None else param] = unpack(item, params, param, on_host=on_host)
    return _RECORDS[items.pop("record")](**items) if "record" in items else items


def migrate(saved: dict[str, Any]) -> dict[str, Any]:
    """The packed state in the present format."""
    try:
        if saved.get("format") == 1:
            saved = _from_format_1(dict(saved))
    except (KeyError, ValueError) as error:
        raise ValueError(f"estune's saved state is damaged or cut off: {error!r}") from error
    if saved.get("format") != FORMAT:
        raise ValueError(f"estune's saved state has format {saved.get('format')}; this release reads 1 to {FORMAT}")
    return {"lead": {}} | saved


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Move the usual clipping, the sizes that had fitted and what had been said into the chain's state."""
    clipping, said, progress = saved.pop("clipping"), saved.pop("said"), saved["progress"]
    sizes, refused = progress["asked"] or [0], progress["refused"]
    if saved["chain"] is not None:
        state = json.loads(saved["chain"])
        moved = {"clipping": {name: clipping[name] for name in ("log_usual", "count")}, "said": said}
        moved |= {"batch_size": sizes[-1], "batch": {"first": sizes[0], "fitted": sizes[-1 if refused else -2 :][0]}}
        if len(sizes) > 1 or refused:
            moved["batch"] |= {"rule": "batchgrowth", "refused": refused, "is_untold": refused > 0}
        state["chain"]["progress"] |= moved
        saved["chain"] = json.dumps(state)
    progress = {"record": Progress.__name__, "samples": progress["samples"], "first": sizes[0], "asked": sizes[-1]}
    # A probe in hand takes its curvature anew at the step, and what could not be probed is tried again.
    probe = saved["probe"] and {name: value for name, value in saved["probe"].items() if name != "curvature"}
    return saved | {
        "format": 2,
        "progress": progress,
        "has_clipped": clipping["log_usual"] != 0,
        "probe": probe,
        "route": {"record": Route.__name__},
        "kept": saved.get("kept") or {"record": Kept.__name__},
        "merge": None,
        **{name: saved["_" + name] for name in ("has_closure", "is_stopped")},
    }
