"""The three-way contraction behind `Bilinear` and its gradients."""

import torch
from torch import Tensor

from poptorch_like.ops.registry import aten, decomposes


@decomposes(aten._trilinear.default)
def trilinear(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    a_lacks: list[int],
    b_lacks: list[int],
    c_lacks: list[int],
    summed: list[int],
    _unrolled: int,
) -> Tensor:
    rank = a.ndim + len(a_lacks)

    def axes_but(left_out: list[int]) -> list[int]:
        return sorted(set(range(rank)) - {axis % rank for axis in left_out})

    operands = (a, axes_but(a_lacks), b, axes_but(b_lacks), c, axes_but(c_lacks))
    return torch.einsum(*operands, axes_but(summed))
