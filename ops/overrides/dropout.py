"""Dropout in place after an activation whose gradient needs its result, as a ReLU's does.

Eager's autograd refuses that. PopTorch differentiates the graph, so its programs have it.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from poptorch_like import _torch
from poptorch_like.ops.registry import overrides


def _is_in_place(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    return kwargs.get("inplace", function.__name__.endswith("_"))


def _may_keep_copy(x: Tensor) -> bool:
    """Checkpoints and `torch.func` decide themselves what is kept."""
    return x.requires_grad and not (_torch.is_wrapper(x) or _torch.is_in_checkpoint())


@overrides(
    *(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(functional.alpha_dropout, functional.feature_alpha_dropout, torch.dropout_),
)
def dropout(function: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if _is_in_place(function, kwargs) and _may_keep_copy(input):
        _torch.save_copy_of_result(input)
    return function(input, *args, **kwargs)


@overrides(functional.relu, torch.relu_, Tensor.relu_)
def relu(function: Callable[..., Any], input: Tensor, **kwargs: Any) -> Any:
    """After a write to a view, autograd hides what it has saved, so the copy is made at once."""
    with contextlib.ExitStack() as stack:
        is_view = _torch.base_of(input) is not input
        if _is_in_place(function, kwargs) and is_view and _may_keep_copy(input):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.clone, lambda x: x))
        return function(input, **kwargs)
