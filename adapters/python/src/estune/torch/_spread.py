"""The saved state in the form that torch.distributed.checkpoint needs.

That keeps only an optimizer's "state" and "param_groups", and loads into what a new optimizer has saved. So every
copy of the weights gets a slot, filled or not, in each parameter's state, where it is sharded as the parameter is.
All the rest is one string in the first group, the same on every rank.
"""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from estune.torch._private import local
from estune.torch._ranks import Ranks
from estune.torch._vectors import LARGE, shaped_as, shards_of

_NAME = "estune"
_WEIGHTS = {"origin": ("origin",), "before": ("probe", "before"), "kept": ("kept", "weights")}
_GRADIENTS = {"old_grad": ("probe", "old_grad"), "merged": ("merge", "grads"), "squares": ("merge", "squares", "sums")}


def _slots(packed: Any, place: int, p: Tensor, state: Mapping[str, Any]) -> Iterator[tuple[str, Any, str, torch.dtype]]:
    """Each slot's name, the dict and key of what belongs in it, and its type."""

    def at(*path: str) -> Any:
        found = packed
        for key in path:
            found = found.get(key) or {}
        return found

    # A checkpoint without a slot cannot be loaded, so the average's lead borrows the one that is least in use.
    for name, path in (_WEIGHTS | _GRADIENTS | ({"squares": ("lead",)} if packed.get("lead") else {})).items():
        dtype = p.dtype if name in _WEIGHTS else torch.promote_types(p.dtype, torch.float32)
        yield f"{_NAME}-{name}", at(*path), f"#{place}", dtype
    for name, value in state.items():
        if isinstance(value, Tensor) and value.shape == p.shape and not str(name).startswith(_NAME):
            yield f"{_NAME}-kept-{name}", at("kept", "states", f"#{place}"), name, value.dtype


def _keys(plain: Mapping[str, Any]) -> Iterator[Any]:
    return (key for group in plain["param_groups"] for key in group["params"])


def _with_momentum(plain: dict[str, Any], params: Sequence[Tensor]) -> dict[str, Any]:
    """SGD has no momentum while it is averaged, and a new optimizer would miss it."""
    states, by_key = dict(plain["state"]), dict(zip(_keys(plain), params, strict=True))
    for group in plain["param_groups"]:
        for key in group["params"] if "dampening" in group and group["momentum"] else ():
            if by_key[key].requires_grad and not states.get(key):
                states[key] = {"momentum_buffer": torch.zeros_like(by_key[key])}
    return plain | {"state": states}


def spread(plain: dict[str, Any], packed: dict[str, Any], params: Sequence[Tensor], ranks: Ranks) -> dict[str, Any]:
    """Every rank must call it."""
    plain = _with_momentum(plain, params)
    states = {key: dict(state) for key, state in plain["state"].items()}
    if packed["lead"] and packed["merge"] and packed["merge"]["squares"]["by_element"]:
        packed["merge"]["squares"].update(parts=0, sums={})
    for place, (key, p) in enumerate(zip(_keys(plain), params, strict=True)):
        part = local(p).detach()
        for name, holder, entry, dtype in (
            _slots(packed, place, p, plain["state"].get(key, {})) if p.requires_grad else ()
        ):
            slot, value = part.new_zeros(part.shape, dtype=dtype), holder.get(entry)
            if type(value) is Tensor and not (value.is_sparse or p.is_complex()) and value.dim():
                slot.view(-1)[: value.numel()] = value.ravel()
                # An empty tensor stands for it, and says its type and whether it fills the slot.
                holder[entry] = value.new_empty(0, 0 if value.shape == part.shape else value.numel(), device="cpu")
            states.setdefault(key, {})[name] = shaped_as(p, slot)
    file = io.BytesIO()
    torch.save(packed | {"shards": list(map(shards_of, params))}, file)
    first, *others = plain["param_groups"]
    text = ranks.share(base64.b64encode(file.getvalue()).decode())
    return plain | {"state": states, "param_groups": [first | {_NAME: text}, *others]}


def gather(saved: dict[str, Any], params: Sequence[Tensor]) -> tuple[dict[str, Any], Any] | None:
    """The plain state and estune's, if saved has this form."""
    first, *others = map(dict, saved["param_groups"])
    if _NAME not in first:
        return None
    packed = torch.load(io.BytesIO(base64.b64decode(first.pop(_NAME))), map_location="cpu", weights_only=True)
    states = {key: dict(state) for key, state in saved["state"].items()}
    for place, (key, p) in enumerate(zip(_keys(saved), params, strict=True)):
        for name, holder, entry, _ in _slots(packed, place, p, saved["state"].get(key, {})):
            slot, mark = states.get(key, {}).pop(name, None), holder.get(entry)
            if slot is not None and type(mark) is Tensor and mark.dim() == 2 and not len(mark):
                holder[entry] = (local(slot).ravel()[: mark.shape[1]] if mark.shape[1] else local(slot)).to(mark.dtype)
    if packed.pop("shards") != list(map(shards_of, params)):
        _drop_what_is_tied_to_shards(packed, params)
    states = {key: state for key, state in states.items() if state}
    return saved | {"state": states, "param_groups": [first, *others]}, packed


def _drop_what_is_tied_to_shards(packed: dict[str, Any], params: Sequence[Tensor]) -> None:
    """That costs at most one probe and one sample of the noise, and weights that were sampled start anew."""
    has_samples = any(p.numel() >= LARGE for p in params)
    if has_samples:
        packed["probe"] = None
        starts = packed["origin"].items()
        packed["origin"] = {key: start for key, start in starts if start.shape == local(params[int(key[1:])]).shape}
    if packed["merge"] and (has_samples or not packed["merge"]["squares"]["by_element"]):
        packed["merge"]["squares"] |= {"parts": 0, "sums": {}}
