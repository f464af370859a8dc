"""Embedding tables."""

from typing import Any

import torch

from poptorch_like.ops.aten.indexing import in_range, index_add
from poptorch_like.ops.ir import Value
from poptorch_like.ops.registry import Lowering, aten, compute_type, decomposes, lowers


@lowers(aten.embedding.default)
def embedding(g: Lowering, table: Value, ids: Value, *_: Any) -> Value:
    return g.gather(table, in_range(g, ids, table.shape[0], "An embedding index"), 0)


@lowers(aten.embedding_dense_backward.default)
def embedding_backward(
    g: Lowering, grad: Value, ids: Value, count: int, padding: int, by_frequency: bool
) -> Value:
    ids = in_range(g, ids, count, "An embedding index")
    grad = g.cast(grad, compute_type(grad.dtype))
    if by_frequency:
        ones = g.full(ids.shape, 1, grad.dtype)
        seen = index_add(g, g.full((count, 1), 0, grad.dtype), ids, ones)
        grad = grad / g.gather(seen, ids, 0)
    if padding >= 0:
        grad = g.where(g.unsqueeze(ids.eq(padding), ids.rank), 0, grad)
    return index_add(g, g.full(g.out.shape, 0, grad.dtype), ids, grad)


@decomposes(aten.embedding_renorm_.default)
def embedding_renorm(
    table: torch.Tensor, ids: torch.Tensor, limit: float, norm_type: float
) -> torch.Tensor:
    rows = table[ids]
    norms = torch.linalg.vector_norm(rows, norm_type, -1, keepdim=True)
    return table.index_put_(
        (ids,), torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    )
