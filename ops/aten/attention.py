"""The CPU's fused attention in its math form, for models that call or select it themselves."""

import math

import torch
from torch import Tensor

from poptorch_like.ops.aten.pullback import pullback
from poptorch_like.ops.registry import Unsupported, aten, compute_type, decomposes


def repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    """A key or a value in the dtype of the arithmetic, with one head for each of the query's."""
    return x.to(compute_type(query.dtype)).repeat_interleave(query.shape[1] // x.shape[1], 1)


def attention_weights(
    query: Tensor, key: Tensor, bias: Tensor | None, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    """The softmax of the scores, and their logsumexp."""
    scores = query.to(compute_type(query.dtype)) @ repeat_heads(key, query).mT * scale
    if is_causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    if bias is not None:
        scores = scores + bias
    return aten._safe_softmax(scores, -1), scores.logsumexp(-1)


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    if dropout:
        raise Unsupported("torch's fused CPU attention has no dropout")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights, total = attention_weights(query, key, attn_mask, scale, is_causal)
    y = (weights @ repeat_heads(value, query)).to(query.dtype)
    return y, total.where(total != -math.inf, 0)


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def flash_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _y: Tensor,
    _total: Tensor,
    dropout: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return flash_attention(query, key, value, dropout, is_causal, attn_mask, scale)[0]

    return pullback(attend, grad, query, key, value)
