"""Weight normalisation. torch's kernel for it has a backward that does not decompose."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops.registry import overrides


@overrides(_torch.weight_norm)
def weight_norm(_function: Callable[..., Any], v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))
