"""Our own operators for attention as a whole, their lowering, and the bodies of its composites.

The bodies are what torch's math form lowers to, node for node: float32 matmuls and a softmax.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptorch_like.ops.aten import rng
from poptorch_like.ops.aten.attention import attention_weights, repeat_heads
from poptorch_like.ops.ir import Builder, Node, Shape, Value
from poptorch_like.ops.ir.attention import ATTENTION, ATTENTION_GRAD, Attention, Gradient
from poptorch_like.ops.ir.composites import composite
from poptorch_like.ops.registry import Lowering, lowers

_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? rng_key, Tensor? bias, "
    "float scale, float dropout, bool causal"
)
_library = torch.library.Library("poptorch_like", "FRAGMENT")
_library.define("rng_key(Tensor like) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.define("dropout_factors(Tensor rng_key, int[] shape, float dropout) -> Tensor")
_library.define(f"attention({_OPERANDS}) -> (Tensor, Tensor)")
_library.define(
    f"attention_backward(Tensor grad, Tensor out, Tensor logsumexp, {_OPERANDS}) "
    "-> (Tensor, Tensor, Tensor)"
)
RNG_KEY = torch.ops.poptorch_like.rng_key.default
DROPOUT_FACTORS = torch.ops.poptorch_like.dropout_factors.default
FORWARD = torch.ops.poptorch_like.attention.default
BACKWARD = torch.ops.poptorch_like.attention_backward.default


def math_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rng_key: Tensor | None,
    bias: Tensor | None,
    scale: float,
    dropout: float,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """The operator in torch's own ones, which can be differentiated any number of times."""
    weights, logsumexp = attention_weights(query, key, bias, scale, causal)
    if dropout:
        weights = weights * DROPOUT_FACTORS(rng_key, weights.shape, dropout)
    return (weights @ repeat_heads(value, query)).to(query.dtype), logsumexp.unsqueeze(-1)


def _forward_types(query: Tensor, _key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    rows = query.shape[:-1]
    return query.new_empty(*rows, value.shape[-1]), query.new_empty(*rows, 1, dtype=torch.float32)


_library.impl(FORWARD, math_attention, "CPU")  # For a trace that reads a constant's value.
_library.impl(FORWARD, _forward_types, "Meta")
_library.impl(BACKWARD, lambda *args: tuple(x.new_empty(x.shape) for x in args[3:6]), "Meta")
_library.impl(RNG_KEY, lambda like: like.new_empty(2, dtype=torch.uint32), "Meta")
_library.impl(DROPOUT_FACTORS, lambda x, size, _: x.new_empty(size, dtype=torch.float32), "Meta")


# Lowering


@lowers(RNG_KEY)
def rng_key(g: Lowering, _like: Value) -> Value:
    return g.concat([g.reshape(word, [1]) for word in rng.key_of(g, g.next_rng_stream())], 0)


@lowers(DROPOUT_FACTORS)
def dropout_factors(g: Lowering, rng_key: Value, shape: list[int], dropout: float) -> Value:
    return _dropout_factors(g, _words(g, rng_key), tuple(shape), _in_float32(g, dropout))


@lowers(FORWARD)
def attention(g: Lowering, *operands: Any) -> tuple[Value, ...]:
    return _operands(g, *operands).forward(g)


@lowers(BACKWARD)
def attention_backward(
    g: Lowering, grad: Value, out: Value, logsumexp: Value, *operands: Any
) -> tuple[Value, ...]:
    return _operands(g, *operands).backward(g, Gradient(grad, out, logsumexp))


def _operands(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    rng_key: Value | None,
    bias: Value | None,
    scale: float,
    dropout: float,
    causal: bool,
) -> Attention:
    scale, dropout = _in_float32(g, scale), _in_float32(g, dropout)
    return Attention(query, key, value, _words(g, rng_key), bias, scale, dropout, causal)


def _in_float32(g: Builder, number: float) -> float:
    """A saved file keeps no more of an attribute."""
    return float(g.scalar(number, torch.float32).number or 0)


def _words(g: Builder, rng_key: Value | None) -> tuple[Value, Value]:
    if rng_key is None:
        return g.scalar(0, torch.uint32), g.scalar(0, torch.uint32)
    return g.reshape(g.slice(rng_key, 0, 0, 1), ()), g.reshape(g.slice(rng_key, 0, 1, 1), ())


# Bodies


class _Forward(NamedTuple):
    """The float32 values of the forward pass, with a key and a value for each head of the query."""

    query: Value
    key: Value
    """Transposed. It and the query are each scaled by the root of the scale."""
    value: Value
    scores: Value
    weights: Value
    factors: Value
    """What dropout multiplies the weights by."""


@composite(ATTENTION)
def attention_body(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value]:
    forward = _forward(g, Attention.of(node, inputs))
    out = _batched(g, forward.weights * forward.factors, forward.value, node.output)
    largest = g.reduce("ReduceMax", forward.scores, [3])
    total = g.sum(g.apply("Exp", forward.scores - largest), [3])
    return g.cast(out, node.output.dtype), largest + g.apply("Log", total)


@composite(ATTENTION_GRAD)
def attention_gradient_body(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value]:
    attention, origin = Attention.of(node, inputs), g.origin
    # Under the forward node's origin these merge with its nodes, even if those are recomputed.
    source = Gradient.of(node.inputs).logsumexp.node
    g.origin = source.origin if source else origin
    query, key, value, scores, weights, factors = _forward(g, attention)
    dropped = _matrices(g, weights * factors)
    g.origin = origin

    grad, root = _matrices(g, g.cast(inputs[0], torch.float32)), math.sqrt(attention.scale)
    of_value = _batched(g, _swapped(g, dropped), grad, value)
    of_weights = _batched(g, grad, _swapped(g, _matrices(g, value)), scores) * factors
    of_scores = _matrices(g, weights * (of_weights - g.sum(of_weights * weights, [3])))
    of_key = _batched(g, _swapped(g, _matrices(g, query)), of_scores, key)
    of_query = _batched(g, of_scores, _swapped(g, _matrices(g, key)), query)
    of_key = _swapped(g, of_key * root)
    of_value = _summed_heads(g, of_value, attention.value.shape)
    of_key = _summed_heads(g, of_key, attention.key.shape)
    return [g.cast(x, node.output.dtype) for x in (of_query * root, of_key, of_value)]


def _forward(g: Builder, attention: Attention) -> _Forward:
    tensors = attention.query, attention.key, attention.value
    query, key, value = (g.cast(x, torch.float32) for x in tensors)
    root, bias = math.sqrt(attention.scale), attention.bias
    query, shape = query * root, (*query.shape[:-1], key.shape[2])
    key, value = (_repeated_heads(g, x, query.shape[1]) for x in (key, value))
    key = _swapped(g, key) * root
    scores = g.reshape(g.matmul(_matrices(g, query), _matrices(g, key)), shape)
    if bias is not None:
        scores = scores + g.cast(bias, torch.float32)
    if attention.causal:
        ahead = g.iota(shape[3], torch.int32) - g.iota(shape[2], torch.int32, trailing=1)
        scores = scores + g.where(ahead <= 0, g.scalar(0, torch.float32), -math.inf)
    is_masked = g.reduce("ReduceMax", scores, [3]).eq(-math.inf)
    weights = g.where(is_masked, 0, g.op("Softmax", [scores], shape, axis=3))
    factors = _dropout_factors(g, attention.rng_key, shape, attention.dropout)
    return _Forward(query, key, value, scores, weights, factors)


def _dropout_factors(g: Builder, key: tuple[Value, Value], shape: Shape, dropout: float) -> Value:
    if not dropout:
        return g.scalar(1, torch.float32)
    kept = rng.to_unit(g, rng.hashed(g, shape, key)) < 1 - dropout
    return g.cast(kept, torch.float32) / (1 - dropout)


def _repeated_heads(g: Builder, x: Value, heads: int) -> Value:
    batch, groups, *rest = x.shape
    repeated = g.expand(g.unsqueeze(x, 2), (batch, groups, heads // groups, *rest))
    return g.reshape(repeated, (batch, heads, *rest))


def _summed_heads(g: Builder, x: Value, shape: Shape) -> Value:
    return g.reshape(g.sum(g.reshape(x, (*shape[:2], -1, *shape[2:])), [2]), shape)


def _matrices(g: Builder, x: Value) -> Value:
    return g.reshape(x, (-1, *x.shape[-2:]))


def _swapped(g: Builder, x: Value) -> Value:
    return g.move_axis(x, x.rank - 1, x.rank - 2)


def _batched(g: Builder, left: Value, right: Value, like: Value) -> Value:
    return g.reshape(g.matmul(_matrices(g, left), _matrices(g, right)), like.shape)
