"""Every name of PyTorch's that is private or undocumented. tests/test_private.py checks each one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    flat: Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def divide_each(tensors: Sequence[Tensor], divisors: Sequence[Tensor]) -> None:
    torch._foreach_div_(tuple(tensors), tuple(divisors))


def version(tensor: Tensor) -> int:
    """A count that rises with each change in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def is_sharded(param: Tensor) -> bool:
    return hasattr(param, "device_mesh") or hasattr(param, "_fsdp_flattened")


def saved(node: Any, name: str) -> Any:
    """What a node of the autograd graph has saved of its operation's argument."""
    return getattr(node, "_saved_" + name)


def uses_batch_statistics(node: Any) -> bool:
    """Whether a batch norm node was in training. Those of the fused kernels do not say, and count as if they were."""
    return bool(getattr(node, "_saved_training", True))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def has_saved_tensor_hooks() -> bool:
    """Whether checkpointing or offloading is in force. Older releases cannot tell."""
    return getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)(True) is not None


def innermost_function_mode() -> object:
    return torch.overrides._get_current_function_mode()


def may_have_compiled() -> bool:
    """Whether the program has called torch.compile. Older releases cannot tell."""
    return any(map(callable, getattr(torch._dynamo.eval_frame, "cached_backends", {0: callable}).values()))


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def is_initialised(module: nn.Module) -> bool:
    return hasattr(module, "_modules")


def registries(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The module's own parameters, buffers and children, by name. Any may be None."""
    return module._parameters, module._buffers, module._modules


def is_hook_registry(name: str) -> bool:
    """Whether an optimizer keeps hooks in the attribute of this name."""
    return name.startswith("_optimizer_")


def add_hook_registries(optimizer: Optimizer) -> None:
    """Make hooks work on an optimizer that has not run Optimizer.__init__."""
    Optimizer.__setstate__(optimizer, {})


class ScalerAware(Optimizer):
    """GradScaler calls the step of such an optimizer after an overflow too, and leaves it the unscaling."""

    _step_supports_amp_scaling = True


def scaler_state(optimizer: ScalerAware) -> tuple[Tensor | None, Tensor | None]:
    """During GradScaler.step: whether a gradient overflowed, and the scale unless the loop has unscaled them."""
    return optimizer.__dict__.get("found_inf"), optimizer.__dict__.get("grad_scale")
