"""Embeddings and bags of them. Autograd gets dense gradients, and lowering makes them sparse."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from poptorch_like import _torch
from poptorch_like.ops.aten.markers import SPARSE_INDICES
from poptorch_like.ops.registry import overrides


@overrides(functional.embedding)
def embedding(function: Callable[..., Any], ids: Tensor, table: Tensor, **options: Any) -> Any:
    if options["sparse"] and not options["scale_grad_by_freq"] and not _torch.is_wrapper(ids):
        ids = SPARSE_INDICES(ids)
    return function(ids, table, **options | {"sparse": False})


class _Rows:
    """Bags of equal size, one in each row of the indices."""

    def sum(self, values: Tensor) -> Tensor:
        return values.sum(1)

    def best(self, values: Tensor) -> Tensor:
        return values.max(1).values


class _Runs:
    """Bags that start at `offsets` in one vector of indices."""

    def __init__(self, offsets: Tensor, size: int, has_end: bool) -> None:
        ordered = (offsets[:1] == 0).all() & (offsets.diff() >= 0).all() & (offsets <= size).all()
        _torch.assert_async(ordered, f"The offsets of bags must rise from 0 to at most {size}")
        self.count, self.positions = len(offsets) - has_end, torch.arange(size)
        # What lies past the last bag goes to a spare one.
        self.bags = torch.searchsorted(offsets, self.positions, right=True) - 1

    def _blank(self, values: Tensor, fill: float) -> Tensor:
        return values.new_full((self.count + 1, values.shape[1]), fill)

    def sum(self, values: Tensor) -> Tensor:
        return self._blank(values, 0).index_add(0, self.bags, values)[:-1]

    def best(self, values: Tensor) -> Tensor:
        seen, bags, size = values.detach(), self.bags[:, None].expand_as(values), len(values)
        peaks = self._blank(seen, -math.inf).scatter_reduce(0, bags, seen, "amax")
        hits = torch.where((seen == peaks[self.bags]) | seen.isnan(), self.positions[:, None], size)
        first = self._blank(hits, size).scatter_reduce(0, bags, hits, "amin")[:-1]
        return functional.pad(values, (0, 0, 0, 1)).gather(0, first)


@overrides(functional.embedding_bag)
def embedding_bag(function: Callable[..., Any], ids: Tensor, table: Tensor, **options: Any) -> Any:
    # torch checks the arguments and applies `max_norm`. Its result is dropped from the trace.
    function(ids, table, **options)
    padding, weights = options["padding_idx"], options["per_sample_weights"]
    has_end = options["include_last_offset"]
    bags = _Rows() if ids.ndim == 2 else _Runs(options["offsets"], len(ids), has_end)
    lookup = {key: options[key] for key in ("padding_idx", "scale_grad_by_freq", "sparse")}
    rows = embedding(functional.embedding, ids, table, **lookup)
    counted = ids[..., None] != (-1 if padding is None else padding % len(table))
    sizes = bags.sum(counted.to(table.dtype))
    if options["mode"] == "max":
        return bags.best(rows.where(counted, -math.inf)).where(sizes > 0, 0)
    rows = rows if weights is None else rows * weights[..., None]
    sums = bags.sum(rows if padding is None else rows.where(counted, 0))
    return sums / sizes.clamp(min=1) if options["mode"] == "mean" else sums
