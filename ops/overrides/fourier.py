"""The inverse short-time Fourier transform, whose check of the window reads the data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops.registry import aten, overrides


@overrides(torch.istft, Tensor.istft)
def istft(_function: Callable[..., Any], input: Tensor, *args: Any, **options: Any) -> Tensor:
    """torch's form in Python leaves the check out, and divides by zero where that would fail."""
    decomposition = _torch.torch_decomposition(aten.istft.default)
    assert decomposition is not None
    signal: Tensor = decomposition(input, *args, **options)
    _torch.assert_async(
        signal.isfinite().all() | ~input.isfinite().all(),
        "The windows of istft do not overlap enough to cover every sample",
    )
    return signal
