"""Large tables with sparse gradients, which are measured and copied in time proportional to the rows in use."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from estune.torch import _private
from estune.torch._joint import members_of
from estune.torch._vectors import HUGE, real


def is_by_rows(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_sparse and tensor.sparse_dim() == 1 and tensor.is_floating_point()


def rows_of(tensor: Tensor, rows: Tensor) -> Tensor:
    """Those rows of a dense or sparse tensor, laid flat."""
    if not is_by_rows(tensor):
        return real(tensor.to_dense().index_select(0, rows)).ravel()
    tensor = tensor.coalesce()
    held, values = tensor.indices()[0], real(tensor.values())
    if not len(held):
        return values.new_zeros(len(rows) * tensor.numel() // len(tensor))
    at = torch.searchsorted(held, rows).clamp_(max=len(held) - 1)
    return values[at].reshape(len(rows), -1).where((held[at] == rows)[:, None], 0).ravel()


def sparse_dot(sparse: Tensor, other: Tensor) -> Tensor:
    sparse = sparse.coalesce()
    return real(sparse.values()).ravel().dot(rows_of(other, sparse.indices()[0]))


def some_rows(p: Tensor, rows: Tensor) -> Tensor:
    """A copy of p's rows, which are sorted and distinct, as a sparse tensor."""
    return torch.sparse_coo_tensor(rows[None], p.detach()[rows], p.shape, is_coalesced=True, check_invariants=False)


class Tables:
    """Knows which rows have changed, where the optimizer leaves alone the rows that have no gradient."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._members = [member for member in members_of(optimizer) if type(member) in (SGD, SparseAdam, Adagrad)]
        self._changed: dict[Tensor, dict[str, list[Tensor]]] = {}
        self._versions: dict[Tensor, int] = {}
        self._squares: dict[tuple[Tensor, str], Tensor] = {}

    def coming_rows(self) -> dict[Tensor, Tensor]:
        """The rows that the coming update will change."""
        groups = (group for member in self._members for group in member.param_groups if not group.get("momentum"))
        grads = ((p, p.grad) for group in groups for p in group["params"] if p.numel() >= HUGE)
        return {p: grad.coalesce().indices()[0] for p, grad in grads if is_by_rows(grad)}

    def before_update(self, rows: Mapping[Tensor, Tensor]) -> None:
        for p, some in rows.items():
            uses = self._uses(p)
            for use, changed in list(uses.items()):
                changed.append(some)
                if len(changed) * len(some) > 4 * len(p):  # Nobody asks, and all of it would be as quick.
                    del uses[use]

    def after_update(self, rows: Mapping[Tensor, Tensor]) -> None:
        for p in rows:
            self._versions[p] = _private.version(p)

    def forget(self) -> None:
        self._changed = {}

    def has(self, p: Tensor) -> bool:
        return p in self._changed

    def _uses(self, p: Tensor) -> dict[str, list[Tensor]]:
        if p not in self._changed or self._versions.get(p) != _private.version(p):  # Something else wrote to it.
            self._changed[p], self._versions[p] = {}, _private.version(p)
        return self._changed[p]

    def changed_rows(self, p: Tensor, use: str) -> Tensor | None:
        """The rows that have changed since the last call for that use, or None for all."""
        if not self.has(p):
            return None
        uses = self._uses(p)
        changed: Sequence[Tensor] | None = uses.get(use)
        uses[use] = []
        return None if changed is None else torch.cat([*changed, p.new_empty(0, dtype=torch.long)]).unique()

    def length_sq(self, p: Tensor, use: str, origin: Tensor | None = None) -> Tensor:
        """‖p − origin‖², from a sum for each row that is kept up to date."""
        rows = self.changed_rows(p, use)
        at = slice(None) if rows is None else rows
        move = real(p.detach()[at]) if origin is None else real(p.detach()[at]) - real(origin[at])
        squares = move.square().reshape(-1, p.numel() // len(p)).sum(1)
        if rows is None:
            self._squares[p, use] = squares
        else:
            self._squares[p, use][rows] = squares
        return self._squares[p, use].sum()
