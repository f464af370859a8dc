"""Tensor methods that go round the dispatcher, and so would be lost on the recorder."""

from collections.abc import Callable
from typing import Any

import torch

from poptorch_like.ops.registry import stands_in_for
from poptorch_like.options.errors import Error


@stands_in_for(torch.Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(_function: Callable[..., Any], tensor: torch.Tensor, value: torch.Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        raise Error(
            "Assigning to .data changes a tensor's shape or dtype inside forward.",
            fix="Make a new tensor instead, or change it before wrapping the model.",
        )
    tensor.data.copy_(value.detach())


@stands_in_for(torch.Tensor.backward, torch.autograd.backward)
def backward(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch._C._current_autograd_node() is not None:
        return function(*args, **kwargs)  # A reentrant checkpoint, inside our own backward pass.
    raise Error(
        "backward() cannot be called explicitly inside forward.",
        fix="Remove the call: trainingModel differentiates the loss. torch.autograd.grad works.",
    )
