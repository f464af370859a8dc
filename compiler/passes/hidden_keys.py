"""Splits long attention into chunks of queries, each with only the keys that its mask may show.

Under a causal mask, four chunks compute five eighths of the scores. A sliding window leaves fewer.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from poptorch_like.compiler.passes.constants import constant_values, evaluate
from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.compiler.passes.masks import MOST_EVALUATED, constant_part
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.attention import (
    ATTENTION,
    ATTENTION_GRAD,
    QUERY_CHUNK,
    Attention,
    Gradient,
)
from poptorch_like.ops.ir.size import varies

_MOST_CHUNKS = 4
"""Each chunk adds nodes and kernels to compile, and a further one saves less."""
_ALIGNMENT = 32
_MOST_SHARE = 0.8
"""Chunks must leave no more than this share of the scores."""


class _Span(NamedTuple):
    start: int
    size: int


class _Chunk(NamedTuple):
    queries: _Span
    keys: _Span


def skip_hidden_keys(graph: Graph) -> Graph:
    """Afterwards no attention computes large blocks of scores that its mask is known to hide."""
    chunks_of = _chunk_finder(graph)
    split = (n for n in graph.nodes if n.op in (ATTENTION, ATTENTION_GRAD) and chunks_of(n))

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        whole = Attention.of(node, inputs)
        parts = {chunk: _part(g, whole, chunk) for chunk in chunks_of(node)}
        if not parts:
            return None
        if node.op == ATTENTION:
            results = zip(*(part.forward(g) for part in parts.values()), strict=True)
            return [g.concat(each, 2) for each in results]
        of_queries, of_keys, of_values = [], [], []
        for chunk, part in parts.items():
            gradient = Gradient(*(g.slice(x, 2, *chunk.queries) for x in Gradient.of(inputs)))
            of_query, of_key, of_value = part.backward(g, gradient)
            of_queries.append(of_query)
            of_keys.append(_padded(g, of_key, chunk.keys, whole.key))
            of_values.append(_padded(g, of_value, chunk.keys, whole.value))
        totals = (g.cast(sum(x[1:], x[0]), whole.key.dtype) for x in (of_keys, of_values))
        return [g.concat(of_queries, 2), *totals]

    return rewritten(graph, {node.op for node in split}, rewrite)


def _chunk_finder(graph: Graph) -> Callable[[Node], list[_Chunk]]:
    """It gives a node's chunks, or none. Layers that share a mask share the work on it."""
    constants = functools.cache(lambda: constant_values(graph))

    @functools.cache
    def find(bias: Value | None, causal: bool, queries: int, keys: int) -> list[_Chunk]:
        visible = torch.ones((), dtype=torch.bool, device="cpu")
        known = None if bias is None else constant_part(bias, constants())
        if known is not None and not varies(known.numel) and known.numel <= MOST_EVALUATED:
            g = known.g
            shown = g.any(~known.eq(-math.inf), range(known.rank - 2))
            visible = evaluate(g.finish({"mask": shown}), [shown])[0].view(known.shape[-2:])
        return _chunks(visible.expand(queries, keys), causal)

    def chunks_of(node: Node) -> list[_Chunk]:
        each = Attention.of(node)
        queries, keys = each.query.shape[2], each.key.shape[2]
        if (
            varies((queries, keys))
            or queries < 2 * QUERY_CHUNK
            or queries * keys > 8 * MOST_EVALUATED
        ):
            return []
        return find(each.bias, each.causal, queries, keys)

    return chunks_of


def _chunks(visible: torch.Tensor, causal: bool) -> list[_Chunk]:
    queries, count = len(visible), min(len(visible) // QUERY_CHUNK, _MOST_CHUNKS)
    height = queries // count // _ALIGNMENT * _ALIGNMENT
    edges = [*range(0, count * height, height), queries]
    chunks = []
    for top, bottom in itertools.pairwise(edges):
        # Queries that see no key at all keep one, which is hidden from them.
        shown = visible[top:bottom, : bottom if causal else None].any(
            0
        ).nonzero().flatten().tolist() or [0]
        first = shown[0] // _ALIGNMENT * _ALIGNMENT
        chunks.append(_Chunk(_Span(top, bottom - top), _Span(first, shown[-1] + 1 - first)))
    scores = sum(chunk.queries.size * chunk.keys.size for chunk in chunks)
    return chunks if scores <= _MOST_SHARE * visible.numel() else []


def _part(g: Builder, whole: Attention, chunk: _Chunk) -> Attention:
    queries, keys = chunk
    bias = whole.bias
    if bias is not None:
        for axis, span in ((bias.rank - 2, queries), (bias.rank - 1, keys)):
            bias = bias if bias.shape[axis] == 1 else g.slice(bias, axis, *span)
    if whole.causal:  # The flag would start the diagonal at the chunk's own corner.
        ahead = g.iota(keys.size, torch.int32) - g.iota(queries.size, torch.int32, trailing=1)
        shown = g.scalar(0, whole.query.dtype) if bias is None else bias
        bias = g.where(ahead <= queries.start - keys.start, shown, -math.inf)
    return whole._replace(
        query=g.slice(whole.query, 2, *queries),
        key=g.slice(whole.key, 2, *keys),
        value=g.slice(whole.value, 2, *keys),
        rng_key=_rng_key(g, whole, chunk) if whole.dropout else whole.rng_key,
        bias=bias,
        causal=False,
    )


def _rng_key(g: Builder, whole: Attention, chunk: _Chunk) -> tuple[Value, Value]:
    """Dropout numbers the scores. An offset for each row gives a chunk the same numbers."""
    (batch, heads, queries, _), keys = whole.query.shape, whole.key.shape[2]
    head = g.reshape(g.iota(batch * heads, torch.uint32), (batch, heads, 1, 1))
    row = g.iota(chunk.queries.size, torch.uint32, trailing=1)
    in_whole = (head * queries + row + chunk.queries.start) * keys + chunk.keys.start
    in_chunk = (head * chunk.queries.size + row) * chunk.keys.size
    return whole.rng_key[0] + (in_whole - in_chunk), whole.rng_key[1]


def _padded(g: Builder, grad: Value, keys: _Span, like: Value) -> Value:
    """A chunk's gradient in float32, with zeros for the other keys."""
    around = (keys.start, like.shape[2] - keys.start - keys.size)
    return g.pad(g.cast(grad, torch.float32), [(0, 0), (0, 0), around, (0, 0)])
