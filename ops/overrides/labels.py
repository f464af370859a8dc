"""PopTorch programs pass int32 labels and indices where torch wants int64."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from poptorch_like import _torch
from poptorch_like.ops.registry import overrides


def _widening(position: int, keyword: str, *functions: Any) -> None:
    def widen(value: Any) -> Any:
        narrow = isinstance(value, torch.Tensor) and value.dtype == torch.int32
        return value.long() if narrow else value

    @overrides(*functions)
    def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args = tuple(widen(arg) if i == position else arg for i, arg in enumerate(args))
        return function(*args, **{k: widen(v) if k == keyword else v for k, v in kwargs.items()})


_widening(1, "target", functional.cross_entropy, functional.nll_loss)
_widening(1, "indices", torch.take_along_dim, torch.Tensor.take_along_dim)
_widening(
    2,
    "index",
    *(
        getattr(owner, name + suffix)
        for name in ("gather", "scatter", "scatter_add", "scatter_reduce", "index_copy")
        for owner, suffix in ((torch, ""), (torch.Tensor, ""), (torch.Tensor, "_"))
        if hasattr(owner, name + suffix)
    ),
)


@overrides(functional.one_hot)
def one_hot(function: Callable[..., Any], input: torch.Tensor, num_classes: int = -1) -> Any:
    labels = input.long() if input.dtype == torch.int32 else input
    if num_classes == -1:
        num_classes = int(labels.max()) + 1
    # torch leaves its range check out when it traces.
    fits = ((labels >= 0) & (labels < num_classes)).all()
    _torch.assert_async(fits, f"A one_hot class is out of range for {num_classes} classes")
    return function(labels, num_classes)
