"""The grouped matmul of mixture-of-experts layers, whose groups change with the data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops import context
from poptorch_like.ops.registry import overrides
from poptorch_like.options.errors import MissingOp, UnsupportedOpError


@overrides(_torch.grouped_mm)
def grouped_mm(
    _function: Callable[..., Any],
    rows: Tensor,
    experts: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Shapes are fixed, so each expert gets all the rows, with those of the others set to zero."""
    if offs is None or bias is not None or (rows.dim(), experts.dim()) != (2, 3):
        reason = "only rows in groups, times one matrix for each group and without bias, compile"
        raise UnsupportedOpError(
            [MissingOp("aten._grouped_mm", reason, context.running().source())]
        )
    group = (torch.arange(len(rows))[:, None] >= offs).sum(1, keepdim=True)
    shares = rows.where(group == torch.arange(len(experts))[:, None, None], 0)
    return shares.bmm(experts).sum(0).to(out_dtype or rows.dtype)
