"""Tensor methods that bypass the dispatcher, so that the tracer would not see them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops import context
from poptorch_like.ops.registry import overrides
from poptorch_like.options.errors import Error


@overrides(Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(function: Callable[..., Any], tensor: Tensor, value: Tensor) -> None:
    function(tensor, value)
    context.running().note_new_memory(tensor)


@overrides(Tensor.ipu)  # type: ignore[attr-defined]
def ipu(_function: Callable[..., Any], tensor: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
    return tensor


@overrides(Tensor.data_ptr)
def data_ptr(_function: Callable[..., Any], tensor: Tensor) -> int:
    """Models compare these to see if two tensors are one. Without data they would all be 0."""
    return (_torch.storage_id(tensor) << 40) + int(tensor.storage_offset()) * tensor.itemsize


@overrides(Tensor.__deepcopy__)
def deep_copy(function: Callable[..., Any], tensor: Tensor, memo: dict[int, Any]) -> Any:
    if not tensor.is_leaf:
        return function(tensor, memo)  # torch refuses it.
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@overrides(Tensor.numpy, Tensor.__array__)
def to_numpy(function: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    trace = context.running()
    with trace.known_value(tensor) as value:
        if value is not None:
            array = function(value, *args, **kwargs)
            # A write to it would not reach the traced tensor.
            array.flags.writeable = function is Tensor.__array__
            return array
    raise Error(
        "numpy reads a tensor's value here, so the graph would be right for one input only.",
        trace.source(),
        "Compute with torch instead, or return the tensor and convert it outside the model.",
    )


@overrides(Tensor.__repr__, Tensor.__format__)
def to_text(function: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Printing is harmless, so it says what is known rather than fail."""
    with context.running().known_value(tensor) as value:
        if value is not None:
            return function(value, *args, **kwargs)
    return f"tensor(<traced>, size={tuple(tensor.shape)}, dtype={tensor.dtype})"


@overrides(Tensor.backward, torch.autograd.backward)
def backward(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    trace = context.running()
    if trace.is_in_backward():
        return function(*args, **kwargs)  # A reentrant checkpoint, inside our own backward pass.
    raise Error(
        "backward() cannot be called explicitly inside forward.",
        trace.source(),
        "Remove the call: trainingModel differentiates the loss. torch.autograd.grad works.",
    )
