"""Matrix products."""

import torch
from torch import Tensor

from poptorch_like.ops.ir import Value
from poptorch_like.ops.registry import Lowering, aten, compute_type, decomposes, lowers


@lowers(aten.mm.default, aten.bmm.default, aten._int_mm.default)
def matmul(g: Lowering, a: Value, b: Value) -> Value:
    return g.matmul(g.cast(a, g.out.dtype), g.cast(b, g.out.dtype))


@lowers(aten.addmm.default, aten.baddbmm.default)
def addmm(g: Lowering, bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    dtype = compute_type(g.out.dtype)
    product = g.cast(g.matmul(a, b), dtype) * alpha
    # With beta = 0 torch ignores the bias, even its NaNs.
    return product + g.cast(bias, dtype) * beta if beta else product


@lowers(aten.addbmm.default)
def addbmm(g: Lowering, bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    (batch, rows, inner), columns = a.shape, b.shape[2]
    left = g.reshape(g.move_axis(a, 0, 1), (rows, batch * inner))
    return addmm(g, bias, left, g.reshape(b, (batch * inner, columns)), beta, alpha)


@decomposes(aten._trilinear.default)
def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: list[int]) -> Tensor:
    """`axes` lists those that each factor lacks, then those to sum over."""
    every = range(a.ndim + len(axes[0]))
    of_a, of_b, of_c, kept = ([i for i in every if i not in lacking] for lacking in axes[:4])
    return torch.einsum(a, of_a, b, of_b, c, of_c, kept)
