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
    query = g.argument("query")
    scores = _scores(g, attrs, query, g.argument("key", transposed=True))
    scores = _causal(g, scores) if attrs["causal"] else scores
    largest = g.reduce("MAX", scores)
    powers = g.pointwise("EXP", g.pointwise("SUB", scores, largest))
    total = g.reduce("ADD", powers)
    statistics = g.argument("logsumexp") if "logsumexp" in g.call.views else None
    g.pointwise("ADD", largest, g.pointwise("LOG", total), out=statistics)
    rounded = g.virtual(scores.shape, query.dtype)
    if attrs["dropout"]:
        kept = g.pointwise("MUL", g.pointwise("DIV", powers, total), _mask(g, attrs, scores.shape))
        g.pointwise("MUL", kept, 1 / (1 - attrs["dropout"]), out=rounded)
    else:
        g.pointwise("DIV", powers, total, out=rounded)
    g.matmul(rounded, g.argument("value"), g.argument("out"))


def _attention_gradient(g: OperationGraph, attrs: Attributes) -> None:
    query, grad, dropout = g.argument("query"), g.argument("grad"), attrs["dropout"]
    key, value = (g.argument(name, transposed=True) for name in ("key", "value"))
    rows = query.shape[:-1]
    mask = _mask(g, attrs, (*rows, key.shape[-1])) if dropout else None
    rescale = g.scalar(1 / (1 - dropout)) if dropout else None
    scale = g.scalar(attrs["scale"])

    def times(x: Tensor, factor: Tensor | None) -> Tensor:
        return x if factor is None else g.pointwise("MUL", x, factor)

    # The sum that the softmax's gradient subtracts from each row.
    dots = g.reduce("ADD", g.pointwise("MUL", grad, g.argument("out")))
    dots = g.pointwise("MUL", dots, 1 - dropout, out=g.scratch(dots.shape))

    shifted = g.pointwise("SUB", _scores(g, attrs, query, key, scale), g.argument("logsumexp"))
    weights = g.pointwise("EXP", _causal(g, shifted) if attrs["causal"] else shifted)
    _over_heads(g, times(times(weights, mask), rescale), grad, g.argument("value_grad"))

    of_weights = g.pointwise("SUB", times(g.matmul(grad, value), mask), dots)
    of_scores = times(times(times(of_weights, weights), rescale), scale)
    _over_heads(g, of_scores, query, g.argument("key_grad"))

    if attrs["atomics"]:
        total = g.matmul(of_scores, g.transpose(key), g.scratch(query.shape))
        g.pointwise("IDENTITY", total, out=g.argument("query_grad"))
    else:
        # Without a float32 total to add to, cuDNN keeps the scores' gradient in its workspace.
        g.matmul(of_scores, g.transpose(key), g.argument("query_grad"))


def _scores(
    g: OperationGraph, attrs: Attributes, query: Tensor, key: Tensor, scale: Tensor | None = None
) -> Tensor:
    scores = g.pointwise("MUL", g.matmul(query, key), scale or attrs["scale"])
    return g.pointwise("ADD", scores, g.argument("bias")) if "bias" in g.call.views else scores


def _causal(g: OperationGraph, scores: Tensor) -> Tensor:
    rows, columns = (
        g.pointwise("GEN_INDEX", scores, out=g.virtual(scores.shape, torch.int32), AXIS=axis)
        for axis in (2, 3)
    )
    visible = g.pointwise("CMP_GE", rows, columns, out=g.virtual(scores.shape, torch.bool))
    return g.pointwise("BINARY_SELECT", scores, -math.inf, visible)


def _mask(g: OperationGraph, attrs: Attributes, shape: tuple[int, ...]) -> Tensor:
    """Dropout's ones and zeros. Both passes draw the same ones from the same seed and offset."""
    return g.bernoulli(shape, 1 - attrs["dropout"], g.argument("seed"), g.argument("offset"))


def _over_heads(g: OperationGraph, left: Tensor, right: Tensor, out: Tensor) -> None:
    """`out` is the transpose of `left` times `right`, summed over the heads of each group."""
    left = g.transpose(left, out.dtype)
    if left.shape[1] == out.shape[1]:
        g.matmul(left, right, out)
    else:
        each = g.matmul(left, right, g.virtual((*left.shape[:-1], out.shape[-1]), out.dtype))
        g.reduce("ADD", each, out)


OPERATIONS: dict[str, Callable[[OperationGraph, Attributes], None]] = {
    "cudnn::Conv": _convolution("FORWARD"),
    "cudnn::ConvTranspose": _convolution("BACKWARD_DATA"),
    "cudnn::ConvWeightGrad": _convolution("BACKWARD_FILTER"),
    "cudnn::Attention": _attention,
    "cudnn::AttentionGrad": _attention_gradient,
}
