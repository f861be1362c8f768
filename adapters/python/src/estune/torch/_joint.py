"""Several optimizers on one model, as one."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from estune.torch import _private


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def members_of(optimizer: Optimizer) -> Sequence[Optimizer]:
    return optimizer.optimizers if isinstance(optimizer, Joint) else [optimizer]


def saves_itself(optimizer: Optimizer) -> bool:
    """Whether only the optimizer's own methods know its state, which may then lie outside optimizer.state."""
    kind = type(optimizer)
    return kind.state_dict is not Optimizer.state_dict or kind.load_state_dict is not Optimizer.load_state_dict


class _States(MutableMapping[Tensor, Any]):
    """The members' states, each of which stays with its member."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    def _holder(self, param: Tensor) -> MutableMapping[Tensor, Any]:
        for optimizer in self._optimizers:
            if param in optimizer.state or any(p is param for p in params_of(optimizer)):
                return optimizer.state
        raise KeyError(param)

    def __getitem__(self, param: Tensor) -> Any:
        return self._holder(param)[param]

    def __setitem__(self, param: Tensor, state: Any) -> None:
        self._holder(param)[param] = state

    def __delitem__(self, param: Tensor) -> None:
        del self._holder(param)[param]

    def __contains__(self, param: object) -> bool:
        return any(param in optimizer.state for optimizer in self._optimizers)

    def __iter__(self) -> Iterator[Tensor]:
        return itertools.chain.from_iterable(optimizer.state for optimizer in self._optimizers)

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self._optimizers)


class Joint(Optimizer):
    """Its groups are the members' own, in order, and its state_dict has the usual form."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        if len(set(params_of(self))) < sum(len(set(params_of(member))) for member in optimizers):
            raise ValueError("a parameter is in more than one of the optimizers")
        self.state = _States(self.optimizers)  # type: ignore[assignment]
        # A scheduler takes a default as a promise that every group has that setting.
        first, *others = (getattr(member, "defaults", {}) for member in optimizers)
        self.defaults = {name: value for name, value in first.items() if all(name in other for other in others)}
        _private.add_hook_registries(self)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.optimizers for group in member.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        if len(groups) != len(self.param_groups):
            raise ValueError("joined optimizers cannot tell whose these groups are; set them on each optimizer")
        remaining = iter(groups)
        for member in self.optimizers:
            member.param_groups = list(itertools.islice(remaining, len(member.param_groups)))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The last member gets the group."""
        taken, last = set(params_of(self)), self.optimizers[-1]
        last.add_param_group(param_group)
        if not taken.isdisjoint(last.param_groups[-1]["params"]):
            last.param_groups.pop()
            raise ValueError("a parameter is in more than one of the optimizers")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.optimizers:
            member.zero_grad(set_to_none)

    def step(self) -> None:  # type: ignore[override]
        for member in self.optimizers:
            member.step()

    def state_dict(self) -> dict[str, Any]:
        own = {str(at): member.state_dict() for at, member in enumerate(self.optimizers) if saves_itself(member)}
        return super().state_dict() | ({"members": own} if own else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for at, state in state_dict.get("members", {}).items():
            self.optimizers[int(at)].load_state_dict(state)

    def __setstate__(self, loaded: dict[str, Any]) -> None:
        """Optimizer.load_state_dict ends here."""
        self.param_groups = loaded["param_groups"]
        for member in itertools.filterfalse(saves_itself, self.optimizers):
            state = {p: loaded["state"][p] for p in params_of(member) if p in loaded["state"]}
            member.__setstate__({"state": defaultdict(dict, state), "param_groups": member.param_groups})
