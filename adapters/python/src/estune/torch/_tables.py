"""Large tables with sparse gradients, which are measured and copied in time proportional to the rows in use."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from estune.torch import _private
from estune.torch._joint import members_of
from estune.torch._vectors import LARGE, in_pieces, is_by_rows, real, rows_a_piece


def is_table(p: Tensor) -> bool:
    return is_by_rows(p.grad) and p.numel() >= LARGE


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


def elements_of(sparse: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    sparse = sparse.coalesce()
    held, values = sparse.indices()[0], sparse.values()
    if not (count := held.numel()):
        return values.new_zeros(rows.shape)
    at = torch.searchsorted(held, rows).clamp_(max=count - 1)
    return values.take(columns.add(at, alpha=values.numel() // count)).masked_fill_(held.take(at) != rows, 0)


def sparse_dot(sparse: Tensor, other: Tensor) -> Tensor:
    sparse = sparse.coalesce()
    return real(sparse.values()).ravel().dot(rows_of(other, sparse.indices()[0]))


def some_rows(p: Tensor, rows: Tensor) -> Tensor:
    """A copy of p's rows, as a sparse tensor."""
    rows = rows.unique()
    values = p.detach().index_select(0, rows)
    return torch.sparse_coo_tensor(rows[None], values, p.shape, is_coalesced=True, check_invariants=False)


class Tables:
    """Knows which rows have changed, where the optimizer leaves alone the rows that have no gradient."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._members = [member for member in members_of(optimizer) if type(member) in (SGD, SparseAdam, Adagrad)]
        self._will_sort = all(type(member) is not SGD for member in self._members)
        self._changed: dict[Tensor, dict[str, list[Tensor]]] = {}
        self._versions: dict[Tensor, int] = {}
        self._squares: dict[tuple[Tensor, str], Tensor] = {}

    def coalesce(self) -> None:
        """Sort the tables' gradients once for all, if the optimizer would sort them anyway."""
        for p in self._changed if self._will_sort else ():
            if (grad := p.grad) is not None and grad.is_sparse:
                p.grad = grad.coalesce()

    def coming_rows(self, large: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        """The rows that the coming update will change, with repeats."""
        grads = ((p, p.grad) for p in large)
        return {
            p: _private.entries(g)[0].clone() for p, g in grads if g is not None and is_by_rows(g) and self._spares(p)
        }

    def _spares(self, p: Tensor) -> bool:
        groups = (group for member in self._members for group in member.param_groups if not group.get("momentum"))
        return any(p is other for group in groups for other in group["params"])

    def start(self, p: Tensor) -> None:
        """The table is at its origin."""
        if self._spares(p):
            self._uses(p)["distance"], self._squares[p, "distance"] = [], real(p.new_zeros(len(p)))

    def before_update(self, rows: Mapping[Tensor, Tensor]) -> None:
        for p, some in rows.items():
            uses = self._uses(p)
            for use, changed in list(uses.items()):
                changed.append(some)
                if len(changed) * len(some) > 4 * len(p):  # All of it is as quick.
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
        if changed is None:
            return None
        is_changed = p.new_zeros(len(p), dtype=torch.bool)
        for rows in changed:
            is_changed.index_fill_(0, rows, True)
        return is_changed.nonzero()[:, 0]

    def length_sq(self, p: Tensor, use: str, origin: Tensor | None = None) -> Tensor:
        """‖p − origin‖², from a sum for each row that is kept up to date."""
        rows, tables = self.changed_rows(p, use), [t.detach() for t in (p, origin) if t is not None]
        if rows is None:
            self._squares[p, use] = torch.cat([_row_squares(*piece) for piece in in_pieces(*tables)])
        elif len(rows):
            for some in rows.split(rows_a_piece(p)):
                self._squares[p, use][some] = _row_squares(*(table.index_select(0, some) for table in tables))
        return self._squares[p, use].sum()


def _row_squares(now: Tensor, then: Tensor | None = None) -> Tensor:
    move = real(now) if then is None else real(now) - real(then)
    norms: Tensor = torch.linalg.vector_norm(move.reshape(len(move), -1), dim=1)
    return norms.square_()
