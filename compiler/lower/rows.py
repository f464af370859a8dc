"""The rows of a weight that an update reads and writes: all, or those of a sparse gradient."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from poptorch_like.compiler.lower.lowerer import Lowerer
from poptorch_like.ops.ir import Value


class Rows:
    """The part of a weight, and of its moments, that an update works on. This one is all of it."""

    def take(self, table: Value) -> Value:
        return table

    def put(self, table: Value, rows: Value) -> Value:
        """`table` with these new values for what `take` gave."""
        return rows

    def indices(self) -> Value | None:
        """If the gradient is sparse: for each of its rows the weight's, or -1 if there is none."""
        return None


class MaskedRows(Rows):
    """A dense gradient stands for a sparse one: rows that were not looked up stay as they are."""

    def __init__(self, lookups: Value) -> None:
        self._is_used = ~lookups.eq(0)

    def put(self, table: Value, rows: Value) -> Value:
        return table.g.where(self._is_used, rows, table)

    def indices(self) -> Value:
        g, length = self._is_used.g, self._is_used.numel
        return g.where(g.reshape(self._is_used, [length]), g.iota(length), -1)


class AddedRows(Rows):
    """For a linear rule, which steps a weight of zero. Repeated indices need not be found then."""

    def __init__(self, indices: Value, length: int) -> None:
        self._indices = indices.g.clamp(indices, 0, length - 1)

    def take(self, table: Value) -> Value:
        return table.g.full((self._indices.numel, table.shape[1]), 0, table.dtype)

    def put(self, table: Value, rows: Value) -> Value:
        return table.g.op("IndexAdd", [table, self._indices, rows], table.shape)


class DistinctRows(Rows):
    """Each row that was looked up, once. Unused entries follow, so that the size is known."""

    def __init__(self, indices: Value, length: int) -> None:
        g = indices.g
        self._is_used, self._indices = indices < length, g.clamp(indices, 0, length - 1)
        count = g.sum(g.cast(self._is_used, torch.int64), [0])
        self._written = g.apply("Min", g.iota(indices.numel), g.apply("Max", count - 1, 0))
        """An unused entry writes what the last used one does, so their order cannot matter."""

    def take(self, table: Value) -> Value:
        return table.g.gather(table, self._indices, 0)

    def put(self, table: Value, rows: Value) -> Value:
        g = table.g
        rows = g.where(g.unsqueeze(self._is_used, 1), rows, self.take(table))
        indices, rows = (g.gather(x, self._written, 0) for x in (self._indices, rows))
        return g.op("IndexCopy", [table, indices, rows], table.shape)

    def indices(self) -> Value:
        return self._indices.g.where(self._is_used, self._indices, -1)


def coalesced(lowerer: Lowerer, indices: Value, rows: Value, length: int) -> Sequence[Value]:
    """Each index once, in order, and the sum of its rows. Padding fills the rest."""
    function, inputs = functools.partial(_coalesced, length), {"indices": indices, "rows": rows}
    results: Sequence[Value] = lowerer.call((_coalesced, length), function, inputs)
    return results


def _coalesced(length: int, x: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    indices, order = x["indices"].sort(stable=True)
    rows = x["rows"].index_select(0, order)
    is_first = indices != torch.nn.functional.pad(indices, (1, -1), value=-1)
    positions = is_first.cumsum(0) - 1
    distinct = torch.full_like(indices, length).scatter(0, positions, indices)
    return distinct, torch.zeros_like(rows).index_add(0, positions, rows)
