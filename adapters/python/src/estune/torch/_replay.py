"""Takes a noted loss again, at the weights that are in place."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from estune.torch import _private
from estune.torch._backward import unwatched_backward
from estune.torch._isolation import undisturbed
from estune.torch._nested import mapped, tensors_in
from estune.torch._trace import Call, Constant, Result, outcome, unnoted
from estune.torch._vectors import LARGE, Vector, gradients


class ReplayError(Exception):
    """The loss cannot be taken again. The message says why."""


@dataclass(frozen=True)
class Pass:
    calls: list[Call]
    loss: Result

    def is_partial(self) -> bool:
        return any(call.is_partial for call in self.calls)

    def have_weights_changed(self) -> bool:
        return any(_private.version(p) != version for call in self.calls for p, version in call.versions)

    def replay(self, params: Sequence[Tensor], take: Callable[[Vector], object] | None, *, with_hooks: bool) -> Tensor:
        """Returns the loss. take gets the gradient in terms that add up to it, so that it is never held whole."""
        modules = [call.function for call in self.calls if isinstance(call.function, nn.Module)]
        try:
            with unnoted(), undisturbed(params, modules), contextlib.ExitStack() as stack:
                # FSDP must reach its own parameters, and expects a backward pass wherever there is a graph.
                is_sharded = any(map(_private.is_sharded, params))
                stack.enter_context(torch.set_grad_enabled(take is not None or not is_sharded))
                stack.enter_context(torch.autocast(params[0].device.type, enabled=False))
                run = _Run(stack, with_hooks, is_sharded)
                loss = run.value_of(self)
                if take:
                    run.backward(loss, params, take)
                return loss.detach()
        except ReplayError:
            raise
        except Exception as error:  # It is the user's forward pass, which may raise anything.
            raise ReplayError(f"running its forward pass again failed ({error!r})") from error


def _hand_over(take: Callable[[Vector], object], p: Tensor, stand_in: Tensor) -> None:
    if (grad := stand_in.grad) is not None:
        stand_in.grad = None
        take({p: grad})


class _Run:
    def __init__(self, stack: contextlib.ExitStack, with_hooks: bool, is_sharded: bool) -> None:
        self._stack, self._with_hooks, self._is_sharded = stack, with_hooks, is_sharded
        self._results: dict[Call, list[Tensor]] = {}
        self._stand_ins: Vector = {}
        self._made: set[Tensor] = set()

    def _stand_in(self, p: Tensor) -> Tensor:
        """A leaf that shares p's memory, and has none of its hooks."""
        if p in self._made or not p.requires_grad or type(p) not in (Tensor, nn.Parameter):
            return p
        if p not in self._stand_ins:
            self._stand_ins[p] = nn.Parameter(p.data) if type(p) is nn.Parameter else p.data.requires_grad_()
            self._made.add(self._stand_ins[p])
        return self._stand_ins[p]

    def backward(self, loss: Tensor, params: Sequence[Tensor], take: Callable[[Vector], object]) -> None:
        for p in params:
            if p.numel() >= LARGE and p in self._stand_ins:
                self._stand_ins[p].register_post_accumulate_grad_hook(functools.partial(_hand_over, take, p))
        unwatched_backward(loss)
        grads = gradients(params)  # A module may reach a parameter other than as its attribute.
        for p in params:
            if p in self._stand_ins and (grad := self._stand_ins[p].grad) is not None:
                grads[p] = grad + grads[p] if p in grads else grad
        take(grads)

    def value_of(self, noted: Pass) -> Tensor:
        last_use = {earlier: call for call in noted.calls for earlier in call.inputs if earlier is not noted.loss.call}
        for call in noted.calls:
            self._results[call] = list(tensors_in(self._repeat(call)))
            for earlier in call.inputs:
                if last_use.get(earlier) is call:
                    self._results.pop(earlier, None)
        loss: Tensor = self._argument(noted.loss)
        self._results.clear()
        return loss

    def _argument(self, item: Any) -> Any:
        if isinstance(item, Result):
            return self._results[item.call][item.index]
        if not isinstance(item, Constant):
            return self._stand_in(item) if isinstance(item, Tensor) else item
        if _private.version(item.tensor) != item.version:
            raise ReplayError("it overwrites a large input before the step")
        return item.tensor.detach().requires_grad_(item.requires_grad).clone()

    def _repeat(self, call: Call) -> Any:
        if call.fault:
            raise ReplayError(call.fault)
        args, kwargs = mapped(call.arguments, self._argument)
        if call.module:
            call.module.put_in(self._stack, None if self._is_sharded else self._stand_in, self._with_hooks)
        if before := call.randomness:
            self._stack.callback(before.again().restore)
            before.restore()
        with torch.autocast(*call.autocast):
            result = outcome(call.function, args, call.function(*args, **kwargs))
        if before and call.randomness_after:
            now = before.again()
            if not (now.matches(call.randomness_after) or now.matches(before)):
                raise ReplayError("its random numbers cannot be drawn again, as when another thread draws too")
        return result
