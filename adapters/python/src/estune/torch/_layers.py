"""Per-sample gradient norms of dense layers and convolutions, taken in the backward pass itself.

The autograd graph shows every use of a parameter, so a model that these rules do not cover is noticed.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.linalg import vector_norm

from estune.torch import _private
from estune.torch._batch import Squares
from estune.torch._convolutions import add_kernel_squares
from estune.torch._vectors import real

_CASTS = ("ToCopyBackward0", "TBackward0")
# For each kind of node: the places of the weight and the bias among its inputs, and the name of its saved input.
_RULES = {
    "AddmmBackward0": (2, 0, "mat1"),
    "MmBackward0": (1, None, "self"),
    "ConvolutionBackward0": (1, 2, "input"),
}


class NoRuleError(Exception):
    """The pass has no per-sample norms. The message says why."""


@dataclass
class Layer:
    node: Any
    weight: Tensor
    bias: Tensor | None
    saved_input: str


def _source(node: Any) -> tuple[Tensor | None, int]:
    """The leaf behind an input of a node, and how often it was transposed on its way."""
    transposes = 0
    while node is not None and (name := node.name()) in _CASTS:
        transposes += name == "TBackward0"
        node = node.next_functions[0][0]
    return getattr(node, "variable", None), transposes


def find_layers(loss: Tensor, params: Collection[Tensor], samples: int) -> list[Layer]:
    layers: list[Layer] = []
    used: set[Tensor] = set()
    seen, pending = set(), [loss.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        name = node.name()
        if "BatchNorm" in name and _private.uses_batch_statistics(node):
            raise NoRuleError("batch norm leaves a sample no gradient of its own")
        found: dict[int | None, tuple[Tensor, int]] = {}
        for place, (following, _) in enumerate(node.next_functions):
            leaf, transposes = _source(following)
            if leaf is None:
                pending.append(following)
            elif leaf in params:
                if leaf in used:
                    raise NoRuleError("a parameter is used twice")
                used.add(leaf)
                found[place] = leaf, transposes
        if found:
            layers.append(_layer(node, name, found, samples))
    return layers


def _layer(node: Any, name: str, found: dict[int | None, tuple[Tensor, int]], samples: int) -> Layer:
    weight_at, bias_at, saved_input = _RULES.get(name, (-1, -1, ""))
    (weight, transposes), (bias, _) = found.pop(weight_at, (None, 0)), found.pop(bias_at, (None, 0))
    is_dense = name != "ConvolutionBackward0"
    if (
        found
        or weight is None
        or weight.is_complex()
        or transposes != is_dense
        or (not is_dense and _private.saved(node, "transposed"))
    ):
        raise NoRuleError(f"{name} has no rule for per-sample norms")
    if _private.saved(node, saved_input).shape[0] != samples:
        raise NoRuleError("a layer's input does not have one row for each sample")
    return Layer(node, weight, bias, saved_input)


def hook_layers(layers: Sequence[Layer], squares: Squares, samples: int, limit: int) -> list[Any]:
    """Have the coming pass add its samples' squared gradients, estimated from at most limit of them."""
    stride = -(-samples // limit)
    return [layer.node.register_prehook(functools.partial(_add, layer, squares, stride)) for layer in layers]


def _add(layer: Layer, squares: Squares, stride: int, output_grads: Sequence[Tensor | None]) -> None:
    if (all_errors := output_grads[0]) is None:
        return
    inputs, errors = _private.saved(layer.node, layer.saved_input).detach(), all_errors.detach()
    if stride > 1:
        inputs, errors = inputs[::stride], errors[::stride]
    inputs, errors, share = real(inputs), real(errors), all_errors.shape[0] / errors.shape[0]
    if errors.dim() > 2:
        add_kernel_squares(squares, layer.node, layer.weight, inputs, errors, share)
        errors = errors.flatten(2).sum(2)
    elif squares.by_element:
        squares.add_sum(layer.weight, errors.square().T @ inputs.square(), share)
    else:  # A sample's gradient is an outer product, whose norm is the product of two norms.
        errors = vector_norm(errors, dim=1)
        squares.add(layer.weight, vector_norm(inputs, dim=1).mul_(errors), share)
    if layer.bias is not None:
        squares.add(layer.bias, errors, share)
