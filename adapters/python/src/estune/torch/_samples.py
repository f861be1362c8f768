"""Per-sample gradients from torch.func."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from estune.torch import _private
from estune.torch._isolation import RandomState
from estune.torch._recorder import Recorder
from estune.torch._trace import unnoted
from estune.torch._vectors import Vector, real

LossFn = Callable[[Tensor, Tensor], Tensor]
_MAX_SENT_VALUES = 2_000_000  # What fits on one line of the pipe.
_CHUNK_ELEMENTS = 1 << 24


def measure_samples(
    recorder: Recorder, model: nn.Module, loss_fn: LossFn, inputs: Tensor, targets: Tensor, *, is_alone: bool
) -> None:
    """Add the samples' gradients to the batch in hand, if the step asks for them."""
    if recorder.is_at_other_weights or not {"noise", "sample_grads"}.intersection(recorder.measure):
        return
    if _couples_samples(model):
        recorder.say_no_samples("batch norm leaves a sample no gradient of its own")
        return
    recorder.has_passes()
    params, batch = recorder.layout.params, recorder.batch
    batch.samples.parts += len(inputs)
    is_sent = "sample_grads" in recorder.measure
    if is_sent and not (is_alone and batch.samples.parts * sum(map(torch.numel, params)) <= _MAX_SENT_VALUES):
        recorder.say_once(
            "unavailable", "plugins get per-sample gradients only from one rank, up to two million values"
        )
        is_sent = False
    with unnoted():
        for stacks in _sample_gradients(model, loss_fn, inputs, targets, params):
            for p, stack in stacks.items():
                batch.samples.add(p, stack, 1.0)
            if is_sent:
                rows = [real(stack).reshape(len(stack), -1) for stack in stacks.values()]
                batch.sample_grads += torch.cat(rows, dim=1).tolist()


def _couples_samples(model: nn.Module) -> bool:
    """Whether a sample's loss depends on the rest of its batch, so that it has no gradient of its own."""
    return any(_private.is_batch_norm(m) and (m.training or m.running_mean is None) for m in model.modules())


def _sample_gradients(
    model: nn.Module,
    loss_fn: LossFn,
    inputs: Tensor,
    targets: Tensor,
    params: Sequence[Tensor],
) -> Iterator[Vector]:
    """Yield stacks of the samples' gradients, in memory that does not grow with the batch."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    wanted = set(params)
    named = {name: p for name, p in model.named_parameters() if p in wanted}
    values = {name: p.detach() for name, p in named.items()}

    def loss_of(values: dict[str, Tensor], one_input: Tensor, one_target: Tensor) -> Tensor:
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        return loss_fn(functional_call(model, (values, buffers), (one_input.unsqueeze(0),)), one_target.unsqueeze(0))

    each = vmap(grad(loss_of), in_dims=(None, 0, 0), randomness="different")
    chunk = max(1, _CHUNK_ELEMENTS // max(1, sum(p.numel() for p in values.values())))
    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.callback(RandomState(p.device for p in params).restore)
        for some_inputs, some_targets in zip(inputs.split(chunk), targets.split(chunk), strict=True):
            yield {named[name]: grads for name, grads in each(values, some_inputs, some_targets).items()}
