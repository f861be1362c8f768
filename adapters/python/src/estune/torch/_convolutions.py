"""The squared per-sample gradients of a convolution's kernel, by whichever route costs least for its shape."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from estune.torch import _private
from estune.torch._batch import Squares

# The samples of one chunk take about this many elements of temporary memory.
_CHUNK_ELEMENTS = 1 << 23
# Below this many input channels a grouped convolution leaves most of its vector lanes empty.
_FEW_CHANNELS = 4


def add_kernel_squares(
    squares: Squares, node: Any, kernel: Tensor, inputs: Tensor, errors: Tensor, share: float
) -> None:
    """A sample's gradient is E·Uᵀ, for its errors E and input patches U, each with a column for every position."""
    outputs, patch, positions = kernel.shape[0], math.prod(kernel.shape[1:]), math.prod(errors.shape[2:])
    is_whole = _private.saved(node, "groups") == 1
    if is_whole and not squares.by_element and positions * (outputs + patch) < outputs * patch:
        # ‖E·Uᵀ‖² = ⟨EᵀE, UᵀU⟩, which is cheaper where the kernel is large and the picture small.
        for some_inputs, some_errors in _chunks(inputs, errors, positions * (patch + 2 * positions)):
            patches, flat = _patches(node, kernel, some_inputs), some_errors.flatten(2)
            squares.add_sum(kernel, patches.mT.bmm(patches).ravel().dot(flat.mT.bmm(flat).ravel()), share)
    elif is_whole and kernel.shape[1] < _FEW_CHANNELS:
        for some_inputs, some_errors in _chunks(inputs, errors, patch * (positions + outputs)):
            grads = some_errors.flatten(2).bmm(_patches(node, kernel, some_inputs).mT)
            squares.add(kernel, grads.view(-1, *kernel.shape), share)
    else:
        for some_inputs, some_errors in _chunks(inputs, errors, outputs * patch):
            squares.add(kernel, _grouped_grads(node, kernel, some_inputs, some_errors), share)


def _chunks(inputs: Tensor, errors: Tensor, sample_elements: int) -> Iterator[tuple[Tensor, Tensor]]:
    size = max(1, _CHUNK_ELEMENTS // sample_elements)
    if size >= inputs.shape[0]:
        yield inputs, errors
    else:
        yield from zip(inputs.split(size), errors.split(size), strict=True)


def _patches(node: Any, kernel: Tensor, inputs: Tensor) -> Tensor:
    """U for each sample. It is a copy of a view, as torch.nn.functional.unfold is slow and only for two dimensions."""
    settings = (_private.saved(node, name) for name in ("padding", "dilation", "stride"))
    paddings, dilations, strides = (each * (kernel.dim() - 2) if len(each) == 1 else each for each in settings)
    padded = torch.constant_pad_nd(inputs, [side for pad in reversed(paddings) for side in (pad, pad)])
    within, across = [], []
    for size, step, taps, dilation, stride in zip(
        padded.shape[2:], padded.stride()[2:], kernel.shape[2:], dilations, strides, strict=True
    ):
        within.append((taps, step * dilation))
        across.append(((size - (taps - 1) * dilation - 1) // stride + 1, step * stride))
    shape, steps = zip(*zip(padded.shape[:2], padded.stride(), strict=False), *within, *across, strict=True)
    return padded.as_strided(shape, steps).reshape(shape[0], math.prod(kernel.shape[1:]), -1)


def _grouped_grads(node: Any, kernel: Tensor, inputs: Tensor, errors: Tensor) -> Tensor:
    """One convolution in which every sample is a group of its own gives all the samples' gradients."""
    count, shape = inputs.shape[0], kernel.shape
    kernels = inputs.new_empty(1).expand(count * shape[0], *shape[1:])
    saved = functools.partial(_private.saved, node)
    settings = saved("stride"), saved("padding"), saved("dilation"), False, saved("output_padding")
    grads: Tensor = torch.ops.aten.convolution_backward(
        errors.flatten(0, 1)[None],
        inputs.flatten(0, 1)[None],
        kernels,
        None,
        *settings,
        count * saved("groups"),
        (False, True, False),
    )[1]
    return grads.reshape(count, *shape)
