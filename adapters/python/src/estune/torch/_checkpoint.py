"""Saves and loads a run along with the optimizer's state."""

from collections.abc import Iterator
from typing import Any

from estune._pipe import PipeError
from estune.torch import _private, _spread, _state
from estune.torch._batch import Batch
from estune.torch._callers import is_called_by
from estune.torch._chain import logger
from estune.torch._joint import params_of
from estune.torch._kept import Kept, keep_types
from estune.torch._private import local
from estune.torch._repeater import Route
from estune.torch._run import Run
from estune.torch._sizes import Progress
from estune.torch._vectors import gradients, is_sample


def _fields(run: Run) -> Iterator[tuple[object, str]]:
    fields = (
        (run, ("step_size", "skipped", "merge")),
        (run.chain, ("is_stopped",)),
        (run.recorder, ("measure", "batch", "probe", "kept", "edits_gradients", "has_clipped", "has_closure", "notes")),
        (run.recorder.repeater, ("route",)),
        (run.observer, ("origin",)),
        (run.average, ("lead",)),
        (run.sizes, ("progress", "is_known")),
    )
    return ((holder, name) for holder, names in fields for name in names)


def _fresh(run: Run) -> dict[str, Any]:
    """What a new run would have saved."""
    own: dict[str, Any] = dict.fromkeys(("skipped", "is_stopped", "has_clipped", "has_closure", "is_known"), False)
    own.update(chain=run.chain.first_state, measure=run.chain.first_measure, edits_gradients=True, step_size=0.0)
    own.update(batch=Batch.empty(run.recorder.batch.passes.by_element), kept=Kept(), route=Route(), progress=Progress())
    return own | {"merge": None, "probe": None, "notes": [], "origin": {}, "lead": {}, "grads": {}}


def save(run: Run) -> dict[str, Any]:
    recorder, sampler, params = run.recorder, run.sizes.sampler, params_of(run.optimizer)
    is_sharded = any(map(_private.is_sharded, params))
    run.ranks.follow()
    has_passes = recorder.has_passes() and not is_sharded
    if has_passes and run.ranks.count == 1:  # What was noted of them cannot be saved.
        recorder.replay(is_last=False)
    own = {
        "format": _state.FORMAT,
        "chain": _save_chain(run),
        "grads": gradients(params) if has_passes else {},
        "rank": run.ranks.index,
        "sampler": sampler.state_dict() if sampler else None,
        **{name: getattr(holder, name) for holder, name in _fields(run)},
    }
    if not has_passes:
        own["batch"] = _fresh(run)["batch"]
    plain, packed = run.optimizer.state_dict(), _state.pack(own, params)
    if is_sharded or is_called_by("torch.distributed.checkpoint"):
        return _spread.spread(plain, packed, params, run.ranks)
    return {**plain, "estune": packed}


def _save_chain(run: Run) -> str | None:
    try:
        run.settle()
        return run.chain.ask({"command": "save"}).get("state")
    except PipeError as error:
        logger.warning("%s, so the checkpoint holds only the wrapped optimizer's state", error)
        return None


def load(run: Run, state: dict[str, Any]) -> None:
    run.ranks.follow()
    params = params_of(run.optimizer)
    plain = {key: value for key, value in state.items() if key != "estune"}
    if [len(g["params"]) for g in plain["param_groups"]] != [len(g["params"]) for g in run.optimizer.param_groups]:
        raise ValueError("the saved state is for other parameter groups")
    plain, saved = _spread.gather(plain, params) or (plain, state.get("estune", {}))
    is_plain = not saved or (saved.get("rank") == 0 and saved.get("chain") is None)
    own = _fresh(run) if is_plain else _checked(run, _state.unpack(_state.migrate(saved), params))
    run.settle()
    run.chain.restore(own["chain"])
    run.optimizer.load_state_dict(plain)
    if not is_plain:
        keep_types(run.optimizer, plain, {p for p, start in own["origin"].items() if p.dtype == start.dtype})
    run.recorder.watch()
    run.recorder.tables.forget()
    run.recorder.begin_step()
    for holder, name in _fields(run):
        setattr(holder, name, own[name])
    for p, grad in own["grads"].items():
        p.grad = grad
    if sampler := run.sizes.sampler:
        sampler.batch_size = sampler.first_batch_size
        if own.get("sampler"):
            sampler.load_state_dict(own["sampler"])
    run.sizes.is_just_over()
    run.recorder.start_noting()


def _checked(run: Run, own: dict[str, Any]) -> dict[str, Any]:
    if not {"chain", "grads", "sampler", *(name for _, name in _fields(run))} <= own.keys():
        raise ValueError("estune's saved state is damaged: a part is missing")
    if own["chain"] is None and run.ranks.index == 0:
        raise ValueError("this state was not saved by the first rank, which alone holds estune's estimates")
    if not all(local(p).shape == start.shape or is_sample(p, start) for p, start in own["origin"].items()):
        raise ValueError("estune's saved state is for parameters of other shapes")
    if own["probe"] and not own["probe"].can_go_on():
        own["probe"] = None
    return own
