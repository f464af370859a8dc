"""torch's fused attention in its math form, for models that call or select it themselves."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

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


@decomposes(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    *rest: Any,
) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`, which Dynamo records in evaluation."""
    norms, (up, up_bias, down, down_bias, mask, mask_type) = (rest[:2], rest[2:4]), rest[4:]

    def attend(x: Tensor) -> Tensor:
        projected = functional.linear(x, qkv_weight, qkv_bias).unflatten(-1, (3, heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        scores = query * (width // heads) ** -0.5 @ key.mT
        if mask is not None:
            is_for_keys = mask_type == 1 and mask.dim() == 2
            hidden = (mask[:, None, None] if is_for_keys else mask).bool()
            scores = scores.masked_fill(hidden, -math.inf)
        attended = (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)
        return functional.linear(attended, out_weight, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        activation: Any = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, up, up_bias)), down, down_bias)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x
