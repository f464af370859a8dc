"""The grouped matmul of mixture-of-experts layers, whose groups change with the data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops import context
from poptorch_like.ops.aten.groups import GROUPED_MATMUL, GROUPED_WEIGHT_GRAD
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
    """torch's own rule for the shapes takes only bfloat16."""
    if offs is None or bias is not None or rows.dim() != 2 or experts.dim() not in (2, 3):
        reason = "only a matrix with offsets compiles as its first operand, and no bias"
        raise UnsupportedOpError(
            [MissingOp("aten._grouped_mm", reason, context.running().source())]
        )
    if rows.shape[1] != experts.shape[-2] or offs.shape != (experts.shape[:-2] or offs.shape[:1]):
        raise RuntimeError(
            f"grouped_mm cannot multiply {list(rows.shape)} by {list(experts.shape)} with offsets "
            f"of shape {list(offs.shape)}"
        )
    if experts.dim() == 2:
        product: Tensor = GROUPED_WEIGHT_GRAD(rows.T, experts, offs)
    else:
        # The weights and their gradient then keep the order that they have in memory.
        transposed = experts.mT.is_contiguous()
        product = GROUPED_MATMUL(rows, experts.mT if transposed else experts, offs, transposed)
    return product.to(out_dtype or rows.dtype)
