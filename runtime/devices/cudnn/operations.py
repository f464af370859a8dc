"""The operation graph of each library call: the three convolutions, and attention.

cuDNN recognises flash attention by the pattern of its operations, so those below must keep their
order and their dtypes, even where another form would compute the same. This form works in every
cuDNN that torch ships; cuDNN's single attention operation has dropout's gradient only from 9.28.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from poptorch_like.runtime.devices.cudnn.api import Descriptor
from poptorch_like.runtime.devices.cudnn.graph import OperationGraph, Tensor

Attributes = Mapping[str, Any]


def _convolution(kind: str) -> Callable[[OperationGraph, Attributes], None]:
    def build(g: OperationGraph, attrs: Attributes) -> None:
        how = Descriptor(
            "CONVOLUTION",
            COMP_TYPE="DATA_FLOAT",
            CONV_MODE="CROSS_CORRELATION",
            SPATIAL_DIMS=len(attrs["strides"]),
            FILTER_STRIDES=attrs["strides"],
            DILATIONS=attrs["dilations"],
            PRE_PADDINGS=attrs["padding"],
            POST_PADDINGS=attrs["padding"],
        )
        # The number of groups follows from the channels of the map and of the filter.
        ports = {name.upper(): g.argument(name) for name in g.call.views}
        g.add(f"CONVOLUTION_{kind}", CONV_DESC=how, ALPHA=1.0, BETA=0.0, **ports)

    return build


def _attention(g: OperationGraph, attrs: Attributes) -> None:
    query, dropout = g.argument("query"), attrs["dropout"]
    products = g.matmul(query, g.argument("key", transposed=True))
    scores = _biased(g, g.pointwise("MUL", products, attrs["scale"]))
    scores = _causal(g, scores) if attrs["causal"] else scores
    largest = g.reduce("MAX", scores)
    powers = g.pointwise("EXP", g.pointwise("SUB", scores, largest))
    total = g.reduce("ADD", powers)
    g.pointwise("ADD", largest, g.pointwise("LOG", total), out=g.argument("logsumexp"))
    rounded = g.virtual(scores.shape, query.dtype)
    if dropout:
        kept = g.pointwise(
            "MUL", g.pointwise("DIV", powers, total), _mask(g, dropout, scores.shape)
        )
        g.pointwise("MUL", kept, 1 / (1 - dropout), out=rounded)
    else:
        g.pointwise("DIV", powers, total, out=rounded)
    g.matmul(rounded, g.argument("value"), g.argument("out"))


def _attention_gradient(g: OperationGraph, attrs: Attributes) -> None:
    query, grad, dropout = g.argument("query"), g.argument("grad"), attrs["dropout"]
    key, value = (g.argument(name, transposed=True) for name in ("key", "value"))
    queries, keys = (g.argument(x) if x in g.call.views else None for x in ("queries", "keys"))
    mask = _mask(g, dropout, (*query.shape[:-1], key.shape[-1])) if dropout else None
    rescale = g.scalar(1 / (1 - dropout)) if dropout else None
    scale = g.scalar(attrs["scale"])

    def times(x: Tensor, factor: Tensor | None) -> Tensor:
        return x if factor is None else g.pointwise("MUL", x, factor)

    def sum_over_queries(left: Tensor, right: Tensor, out: Tensor) -> None:
        """If heads share a key or a value, its gradient is also summed over them."""
        left = g.transpose(left, out.dtype)
        if left.shape[1] == out.shape[1]:
            g.matmul(left, right, out, M=keys, K=queries)
        else:
            each = g.virtual((*left.shape[:-1], out.shape[-1]), out.dtype)
            g.reduce("ADD", g.matmul(left, right, each, M=keys, K=queries), out)

    # The sum that the softmax's gradient subtracts from each row.
    dots = g.reduce("ADD", g.pointwise("MUL", grad, g.argument("out")))
    dots = g.pointwise("MUL", dots, 1 - dropout, out=g.scratch(dots.shape))

    scores = _biased(g, times(g.matmul(query, key, M=queries, N=keys), scale))
    scores = _within(g, scores, queries, keys) if queries and keys else scores
    shifted = g.pointwise("SUB", scores, g.argument("logsumexp"))
    weights = g.pointwise("EXP", _causal(g, shifted) if attrs["causal"] else shifted)
    sum_over_queries(times(times(weights, mask), rescale), grad, g.argument("value_grad"))

    of_weights = g.pointwise("SUB", times(g.matmul(grad, value, M=queries, N=keys), mask), dots)
    of_scores = times(times(times(of_weights, weights), rescale), scale)
    sum_over_queries(of_scores, query, g.argument("key_grad"))

    # cuDNN zeroes this float32 total and adds to it. Without one, it stores the scores' gradient.
    total = g.scratch(query.shape) if attrs["atomics"] else g.argument("query_grad")
    g.matmul(of_scores, g.transpose(key), total, M=queries, K=keys)
    if attrs["atomics"]:
        g.pointwise("IDENTITY", total, out=g.argument("query_grad"))


def _biased(g: OperationGraph, scores: Tensor) -> Tensor:
    return g.pointwise("ADD", scores, g.argument("bias")) if "bias" in g.call.views else scores


def _causal(g: OperationGraph, scores: Tensor) -> Tensor:
    visible = _test(g, "CMP_GE", *_indices(g, scores))
    return g.pointwise("BINARY_SELECT", scores, -math.inf, visible)


def _within(g: OperationGraph, scores: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """cuDNN's padding mask, which hides the rows and the columns beyond these lengths."""
    rows, columns = _indices(g, scores, MATH_PREC="DATA_INT32")
    inside = _test(g, "CMP_LT", rows, queries), _test(g, "CMP_LT", columns, keys)
    return g.pointwise("BINARY_SELECT", scores, -math.inf, _test(g, "LOGICAL_AND", *inside))


def _indices(g: OperationGraph, scores: Tensor, **settings: Any) -> list[Tensor]:
    """The row and the column of each score."""
    results = {axis: g.virtual(scores.shape, torch.int32) for axis in (2, 3)}
    return [g.pointwise("GEN_INDEX", scores, out=x, AXIS=i, **settings) for i, x in results.items()]


def _test(g: OperationGraph, mode: str, *operands: Tensor) -> Tensor:
    return g.pointwise(mode, *operands, out=g.virtual(operands[0].shape, torch.bool))


def _mask(g: OperationGraph, dropout: float, shape: tuple[int, ...]) -> Tensor:
    """Dropout's ones and zeros. Both passes draw the same ones from the same seed and offset."""
    return g.bernoulli(shape, 1 - dropout, g.argument("seed"), g.argument("offset"))


OPERATIONS: dict[str, Callable[[OperationGraph, Attributes], None]] = {
    "cudnn::Conv": _convolution("FORWARD"),
    "cudnn::ConvTranspose": _convolution("BACKWARD_DATA"),
    "cudnn::ConvWeightGrad": _convolution("BACKWARD_FILTER"),
    "cudnn::Attention": _attention,
    "cudnn::AttentionGrad": _attention_gradient,
}
