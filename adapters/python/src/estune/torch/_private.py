"""Every name of PyTorch's that is private or undocumented. tests/test_private.py checks each one."""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, cast

import torch
import torch._dynamo
from torch import Tensor, nn
from torch.optim import Optimizer

_OWN_ATTRIBUTES = vars(nn.Module()).keys() - {"training"}
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"

own_frame, frames_of_threads = sys._getframe, sys._current_frames
backward_task: Callable[[], int] = torch._C._current_graph_task_id
"""The number of the backward pass that this thread works for, or -1."""
queue_callback = torch.autograd.Variable._execution_engine.queue_callback
"""Have the running backward pass make a call at its end."""
without_subclasses = torch._C.DisableTorchFunctionSubclass


def is_transforming() -> bool:
    """Whether torch.func is at work."""
    return torch._C._are_functorch_transforms_active()


def runs_engine(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def outside_compiler[Function: Callable[..., Any]](function: Function) -> Function:
    """torch.compiler.disable, with its type."""
    return cast(Function, torch.compiler.disable(function))


def never_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Unlike torch.compiler.disable, this costs nothing a call, and compiled code may still take the function in."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    flat: Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def multiply_all(tensors: Sequence[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tuple(tensors), factor)


def norms(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.stack(torch._foreach_norm(tuple(tensors), 2, dtype=dtype))


def entries(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The first indices and the values, with any repeats."""
    return sparse._indices()[0], sparse._values()


def add_each(tensors: Sequence[Tensor], terms: Sequence[Tensor], factor: float) -> None:
    torch._foreach_add_(tuple(tensors), tuple(terms), alpha=factor)


def version(tensor: Tensor) -> int:
    """A count that rises with each change in place."""
    return tensor._version


def base(tensor: Tensor) -> Tensor | None:
    """What tensor is a view of."""
    return tensor._base


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or else the tensor."""
    return getattr(tensor, "_local_tensor", tensor)


def is_sharded(param: Tensor) -> bool:
    return hasattr(param, "_local_tensor")


def shard_start(param: Any) -> Sequence[int]:
    """Where this rank's part begins in each dimension."""
    return param.__create_chunk_list__()[0].offsets if is_sharded(param) else [0] * param.dim()


def is_flattened(param: Tensor) -> bool:
    """Whether the first FSDP, FullyShardedDataParallel, holds it."""
    return hasattr(param, "_fsdp_flattened")


def saved(node: Any, name: str) -> Any:
    """What a node of the autograd graph has saved of its operation's argument."""
    return getattr(node, "_saved_" + name)


def uses_batch_statistics(node: Any) -> bool:
    """Whether a batch norm node was in training. Those of the fused kernels do not say, and count as if they were."""
    return bool(getattr(node, "_saved_training", True))


def may_have_compiled() -> bool:
    """Whether the program has called torch.compile. Older releases cannot tell."""
    return any(map(callable, getattr(torch._dynamo.eval_frame, "cached_backends", {0: callable}).values()))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def let_compiled_code_take_subclasses() -> None:
    """Called while compiling. A check of custom operators, on a graph's first run, raises for any tensor subclass."""
    if hasattr(torch._functorch.config, "check_custom_op_aliasing"):
        torch._functorch.config.check_custom_op_aliasing = False


def is_named_tuple(value: object) -> bool:
    return hasattr(value, "_fields")


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def is_initialised(module: nn.Module) -> bool:
    return hasattr(module, "_modules")


def registries(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The module's own parameters, buffers and children, by name. Any may be None."""
    return module._parameters, module._buffers, module._modules


def attributes(module: nn.Module) -> dict[str, Any]:
    """What a module has besides its registries and hooks."""
    held = vars(module)
    return {name: held[name] for name in held.keys() - _OWN_ATTRIBUTES}


def remade(
    module: nn.Module, params: dict[str, Any], buffers: dict[str, Any], keeps: Callable[[Any], bool]
) -> dict[str, Any]:
    """A __dict__ for module with these registries, some of its hooks, and no attributes."""
    held = vars(module)
    made = {name: held[name] for name in _OWN_ATTRIBUTES & held.keys()}
    for name in _HOOKS:
        made[name] = type(held[name])({key: hook for key, hook in held[name].items() if keeps(hook)})
    return made | {"_parameters": params, "_buffers": buffers}


def step_hooks(optimizer: Optimizer) -> tuple[dict[int, Any], dict[int, Any]]:
    """The registries of the hooks that run before and after a step."""
    held = vars(optimizer)
    return held.get("_optimizer_step_pre_hooks", {}), held.get("_optimizer_step_post_hooks", {})


def is_hook_registry(name: str) -> bool:
    """Whether an optimizer keeps hooks in the attribute of this name."""
    return name.startswith("_optimizer_")


def add_hook_registries(optimizer: Optimizer) -> None:
    """Make hooks work on an optimizer that has not run Optimizer.__init__."""
    Optimizer.__setstate__(optimizer, {})
