"""`torch.autocast("cuda")` for a trace, whose tensors all lie on the CPU.

torch's own kernels for it skip every tensor that is not on a GPU. These follow the same lists of
operators, and also sit in the dispatcher, where they see the calls that composite operators make.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops.autocast.cast_rules import CAST_TYPES, cast_all, floats_in

_IN_HALF = """
    _convolution _scaled_dot_product_flash_attention addbmm addmm addmv addr baddbmm bmm
    chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution cudnn_convolution cudnn_convolution_transpose einsum linalg_multi_dot linalg_vecdot
    linear matmul mm mv prelu scaled_dot_product_attention
    _thnn_fused_gru_cell _thnn_fused_lstm_cell gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell
"""
_GIVEN_FLOAT32 = """
    cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax prod softmax sum
"""
_IN_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
"""
_RECURRENT = {
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
    *(torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell),
}
"""These are taken apart before they reach the dispatcher, so they are cast as functions."""

acting_dtype = contextvars.ContextVar[torch.dtype | None]("acting_dtype", default=None)
"""Set during a call that this autocast acts on, for an override that bypasses a listed operator."""


def _cast_to(dtype: torch.dtype, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return op(*cast_all(args, dtype), **cast_all(kwargs, dtype))


def _in_half(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _cast_to(torch.get_autocast_dtype("cuda"), op, *args, **kwargs)


def _in_widest(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_half = {x.dtype for x in floats_in((args, kwargs))} == {torch.get_autocast_dtype("cuda")}
    return op(*args, **kwargs) if is_half else _cast_to(torch.float32, op, *args, **kwargs)


def _given_float32(op: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """The result is float32 unless the caller asks for a dtype."""
    asked = kwargs.get("dtype") or any(isinstance(arg, torch.dtype) for arg in args)
    return op(x if asked or x.dtype not in CAST_TYPES else x.float(), *args, **kwargs)


def _refused(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    raise RuntimeError(
        "binary_cross_entropy and nn.BCELoss are unsafe to autocast. Drop the sigmoid and use "
        "binary_cross_entropy_with_logits or nn.BCEWithLogitsLoss."
    )


@functools.cache
def _key() -> _torch.AutocastKey:
    """torch lists the operators that CUDA's autocast handles. Most of them run in float32."""
    rules = {
        **dict.fromkeys(_IN_HALF.split(), _in_half),
        **dict.fromkeys(_GIVEN_FLOAT32.split(), _given_float32),
        **dict.fromkeys(_IN_WIDEST.split(), _in_widest),
        "binary_cross_entropy": _refused,
    }
    in_float32 = functools.partial(_cast_to, torch.float32)
    return _torch.AutocastKey(
        {op: rules.get(op.overloadpacket.__name__, in_float32) for op in _torch.cuda_autocast_ops()}
    )


def call(
    function: Callable[..., Any], run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`run`, which computes `function`, as CUDA's autocast would."""
    if function in _RECURRENT:
        return _in_half(run, *args, **kwargs)
    token = acting_dtype.set(torch.get_autocast_dtype("cuda"))
    try:
        with _key().active():
            return run(*args, **kwargs)
    finally:
        acting_dtype.reset(token)
