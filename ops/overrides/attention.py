"""Traces attention as one operator where a back end can gain from seeing it whole.

That is so in half precision, which cuDNN fuses, and for all but short sequences on the CPU.
Every other call is traced in torch's math form, as matmuls and a softmax.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from poptorch_like import _torch
from poptorch_like.ops.aten.fused_attention import BACKWARD, FORWARD, RNG_KEY, math_attention
from poptorch_like.ops.autocast import cuda
from poptorch_like.ops.autocast.cast_rules import cast_all, with_globals
from poptorch_like.ops.ir.attention import is_long
from poptorch_like.ops.ir.size import varies
from poptorch_like.ops.ir.symints import depends_on_data, from_torch
from poptorch_like.ops.registry import HALF_TYPES, overrides


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *operands: Any) -> Tensor:
        out, logsumexp = FORWARD(*operands)
        context.save_for_backward(out, logsumexp, *operands[:5])
        context.numbers = operands[5:]
        return out

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, logsumexp, *tensors = context.saved_tensors
        if torch.is_grad_enabled() or _torch.is_wrapper(grad):
            grads = _differentiable_gradients(grad, *tensors, *context.numbers)
        else:
            grads = BACKWARD(grad, out, logsumexp, *tensors, *context.numbers)
        return *grads, *[None] * 5


def _differentiable_gradients(grad: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    """For `create_graph=True`. Each input gets a view of its own, as one tensor may be several."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        inputs = [x.view_as(x).requires_grad_() for x in operands[:3]]
        out = math_attention(*inputs, *operands[3:])[0]
        return torch.autograd.grad(out, inputs, grad, create_graph=is_recorded)


@overrides(functional.scaled_dot_product_attention)
def attention(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    on_the_cpu = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    if dtype := cuda.acting_dtype.get() or on_the_cpu:
        args, kwargs = cast_all((args, kwargs), dtype)
    fused = _fused(*args, **kwargs)
    out = function(*args, **kwargs) if fused is None else fused
    return _with_eager_strides(out, *args, **kwargs)


def math_attention_only() -> contextlib.AbstractContextManager[object]:
    """The CPU's fused attention decomposes to wrong gradients, so a trace turns it off.

    A kernel that the CPU lacks stays on in its place, and shows whether the user has done the same.
    """
    return sdpa_kernel([SDPBackend.MATH, *[SDPBackend.EFFICIENT_ATTENTION] * _may_fuse()])


def _may_fuse() -> bool:
    switches = torch.backends.cuda
    return bool(switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled())


def _with_eager_strides(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *_args: Any,
    enable_gqa: bool = False,
    **_kwargs: Any,
) -> Tensor:
    """Where eager runs its fused CPU kernel, the result is laid out like the query.

    A model may rely on that to `view` it. The copy moves no data once it is lowered.
    """
    tensors, rank = (query, key, value), query.dim()
    is_fused = (
        _may_fuse()
        and not dropout_p
        and rank in _torch.FUSED_ATTENTION_RANKS
        and all(x.dim() == rank and _is_plain(x, query) and x.stride(-1) == 1 for x in tensors)
        and all(x.shape[:-3] == query.shape[:-3] for x in (key, value))
        and value.shape[-1] == query.shape[-1]
        and key.shape[-3] == value.shape[-3]
        and (enable_gqa or key.shape[-3] == query.shape[-3])
        and not _torch.is_wrapper(out)
        and (attn_mask is None or (attn_mask.dim() in (2, rank) and not attn_mask.requires_grad))
    )
    return torch.empty_like(query, dtype=out.dtype).copy_(out) if is_fused else out


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """None for a call that the operator does not cover, which includes every wrong one."""
    tensors = query, key, value
    if {x.dim() for x in tensors} not in ({3}, {4}):
        return None
    if query.dtype not in HALF_TYPES and not _is_long_float32(query, key):
        return None
    if not all(x.dtype == query.dtype and _is_plain(x, query) for x in tensors):
        return None
    rank = query.dim()
    query, key, value = (x.unsqueeze(0) if rank == 3 else x for x in tensors)
    (batch, heads, queries, features), (_, groups, keys, _) = query.shape, key.shape
    if scale is None and varies(from_torch(features)):  # The operator's scale is a plain number.
        return None
    scale = 1 / math.sqrt(features) if scale is None else scale
    is_covered = (
        key.shape == (batch, groups, keys, features)
        and value.shape[:3] == key.shape[:3]
        and (groups == heads or (enable_gqa and heads % groups == 0))
        and all(isinstance(number, int | float) for number in (scale, dropout_p))
        and scale > 0
        and 0 <= dropout_p < 0.999
    )
    if is_covered and attn_mask is not None:
        sizes = zip(attn_mask.shape[::-1], (keys, queries, heads, batch), strict=False)
        is_covered = (
            not is_causal
            and _is_plain(attn_mask, query)
            and attn_mask.dtype in (torch.bool, query.dtype)
            and not (attn_mask.requires_grad and torch.is_grad_enabled())
            and 2 <= attn_mask.dim() <= rank
            and all(size in (1, full) for size, full in sizes)
        )
    if not is_covered:
        return None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        masked = torch.scalar_tensor(-math.inf, dtype=query.dtype)
        attn_mask = torch.where(attn_mask, 0.0, masked)
    rng_key = RNG_KEY(query.detach()) if dropout_p else None
    operands = (query, key, value, rng_key, attn_mask, float(scale), float(dropout_p), is_causal)
    out = _Attention.apply(*operands)
    return out.squeeze(0) if rank == 3 else out


def _is_long_float32(query: Tensor, key: Tensor) -> bool:
    """Sizes that depend on data need the masks that only the math form's operators can be given."""
    if query.dtype != torch.float32 or depends_on_data(*query.shape, *key.shape):
        return False
    return is_long(from_torch(query.shape[-2]), from_torch(key.shape[-2]))


def _is_plain(x: Tensor, like: Tensor) -> bool:
    """`torch.func`, forward-mode gradients and subclasses need operators that they know."""
    is_dual = forward_ad.unpack_dual(x).tangent is not None
    return type(x) is type(like) and x.numel() > 0 and not (is_dual or _torch.is_wrapper(x))


@overrides(functional.multi_head_attention_forward)
def multi_head_attention(function: Any, *args: Any, **kwargs: Any) -> Any:
    """A trace does not see the calls within this function, so a copy of it calls the override."""

    def inner(*args: Any, **kwargs: Any) -> Tensor:
        return attention(functional.scaled_dot_product_attention, *args, **kwargs)

    return with_globals(function, scaled_dot_product_attention=inner)(*args, **kwargs)
