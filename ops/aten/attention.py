"""The CPU's fused attention in its math form, for models that call or select it themselves."""

import math

import torch
from torch import Tensor

from poptorch_like.ops.aten.pullback import pullback
from poptorch_like.ops.registry import Unsupported, aten, compute_type, decomposes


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
    dtype, heads = compute_type(query.dtype), query.shape[1]
    key, value = (x.to(dtype).repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    scores = query.to(dtype) @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    if attn_mask is not None:
        scores = scores + attn_mask
    total = scores.logsumexp(-1)
    y = (aten._safe_softmax(scores, -1) @ value).to(query.dtype)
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
