"""The composites `Attention` and `AttentionGrad`: their operands, and how to add them to a graph.

Their bodies are in `ops/aten/fused_attention.py`, since dropout needs the random numbers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from poptorch_like.ops.ir.builder import Builder
from poptorch_like.ops.ir.graph import Node, TensorType, Value
from poptorch_like.ops.ir.size import varies

ATTENTION, ATTENTION_GRAD = "Attention", "AttentionGrad"
_LEAST_QUERIES, _LEAST_KEYS = 32, 64


def is_long(queries: int, keys: int) -> bool:
    """Whether the CPU gains by computing attention as a whole, and not as separate matmuls.

    A length that varies may grow, and the memory of separate matmuls would grow with its square.
    """
    return (varies(queries) or queries >= _LEAST_QUERIES) and (varies(keys) or keys >= _LEAST_KEYS)


class Attention(NamedTuple):
    """What both passes of `scaled_dot_product_attention` need.

    The query, the key and the value are `[batch, heads, sequence, features]`. The last two may
    have fewer heads than the query. A query whose scores are all masked gives zeros.
    """

    query: Value
    key: Value
    value: Value
    rng_key: tuple[Value, Value]
    """The two words from which dropout's mask follows; zeros without dropout."""
    bias: Value | None
    """Is added to the scores, with broadcasting. It has no gradient."""
    scale: float
    dropout: float
    causal: bool

    @classmethod
    def of(cls, node: Node, inputs: Sequence[Value] | None = None) -> "Attention":
        """The operands of a node of either op: its own inputs, or these in their place."""
        skipped = len(Gradient._fields) if node.op == ATTENTION_GRAD else 0
        query, key, value, first, second, *bias = (inputs or node.inputs)[skipped:]
        scale, dropout, causal = (node.attrs[name] for name in ("scale", "dropout", "causal"))
        given = bias[0] if bias else None
        return cls(query, key, value, (first, second), given, scale, dropout, bool(causal))

    def forward(self, g: Builder) -> tuple[Value, ...]:
        """The result, and the float32 logsumexp of each query's scores."""
        rows = self.query.shape[:-1]
        result = TensorType(self.query.dtype, (*rows, self.value.shape[-1]))
        return self._emit(g, ATTENTION, (), [result, TensorType(torch.float32, (*rows, 1))])

    def backward(self, g: Builder, gradient: "Gradient") -> tuple[Value, ...]:
        """The gradients of the query, the key and the value."""
        results = [TensorType.of(x) for x in (self.query, self.key, self.value)]
        return self._emit(g, ATTENTION_GRAD, gradient, results)

    def _emit(
        self, g: Builder, op: str, first: Sequence[Value], results: list[TensorType]
    ) -> tuple[Value, ...]:
        bias = [] if self.bias is None else [self.bias]
        inputs = [*first, self.query, self.key, self.value, *self.rng_key, *bias]
        attrs: dict[str, Any] = {"scale": self.scale, "dropout": self.dropout}
        return g.emit(op, inputs, results, **attrs, causal=int(self.causal))


class Gradient(NamedTuple):
    """The first operands of `AttentionGrad`: the result's gradient, and the forward results."""

    grad: Value
    out: Value
    logsumexp: Value

    @classmethod
    def of(cls, inputs: Sequence[Value]) -> "Gradient":
        return cls(*inputs[: len(cls._fields)])
