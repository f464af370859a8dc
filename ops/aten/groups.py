"""Operators of our own for matmuls over consecutive groups of rows, and their gradients."""

import itertools
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.aten.matmul import require_one_dtype
from poptorch_like.ops.ir import Value
from poptorch_like.ops.registry import Lowering, lowers

_library = torch.library.Library("poptorch_like", "FRAGMENT")
_library.define("grouped_matmul(Tensor x, Tensor weights, Tensor ends, bool transposed) -> Tensor")
_library.define("grouped_weight_grad(Tensor left, Tensor right, Tensor ends) -> Tensor")

GROUPED_MATMUL = torch.ops.poptorch_like.grouped_matmul.default
"""Each group of the rows of `x` times its matrix. Rows after the last group give zeros."""
GROUPED_WEIGHT_GRAD = torch.ops.poptorch_like.grouped_weight_grad.default
"""For each group, its rows of `left`, transposed, times its rows of `right`."""


def _groups(ends: Tensor) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))


def _blank_rows(x: Tensor, weights: Tensor, _ends: Tensor, transposed: bool) -> Tensor:
    return x.new_zeros(x.shape[0], weights.shape[1 if transposed else 2])


def _matmul(x: Tensor, weights: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    result = _blank_rows(x, weights, ends, transposed)
    for rows, weight in zip(_groups(ends), weights.mT if transposed else weights, strict=True):
        result[rows] = x[rows] @ weight
    return result


def _blank_weights(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_zeros(ends.shape[0], left.shape[1], right.shape[1])


def _weight_grad(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return torch.stack([left[rows].T @ right[rows] for rows in _groups(ends)])


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weights, ends), (transposed,) = ctx.saved_tensors, ctx.options
    of_weights = GROUPED_WEIGHT_GRAD(*((grad, x) if transposed else (x, grad)), ends)
    return GROUPED_MATMUL(grad, weights, ends, not transposed), of_weights, None, None


def _weight_grad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, ends = ctx.saved_tensors
    return GROUPED_MATMUL(right, grad, ends, True), GROUPED_MATMUL(left, grad, ends, False), None


for _op, _kernel, _blank, _backward in (
    (GROUPED_MATMUL, _matmul, _blank_rows, _matmul_backward),
    (GROUPED_WEIGHT_GRAD, _weight_grad, _blank_weights, _weight_grad_backward),
):
    _library.impl(_op, _kernel, "CPU")
    _library.impl(_op, _blank, "Meta")
    torch.library.register_autograd(_op, _backward, setup_context=_keep, lib=_library)


def _grouped(g: Lowering, op: str, a: Value, b: Value, ends: Value, **attrs: int) -> Value:
    require_one_dtype(g, a, b)
    if not (a.numel and b.numel):
        return g.full(g.out.shape, 0, a.dtype)
    ends = g.cast(ends, torch.int64)
    is_wrong = (ends < g.pad(ends, [(1, -1)])) | (ends > a.shape[0])
    g.check(
        is_wrong,
        f"The offsets of grouped_mm must ascend, from 0 to at most its {a.shape[0]} rows.",
        "Pass the cumulative sum of the groups' sizes.",
    )
    return g.op(op, [a, b, g.where(g.any(is_wrong, [0]), 0, ends)], g.out.shape, **attrs)


@lowers(GROUPED_MATMUL)
def grouped_matmul(g: Lowering, x: Value, weights: Value, ends: Value, transposed: bool) -> Value:
    return _grouped(g, "GroupedMatMul", x, weights, ends, transposed=int(transposed))


@lowers(GROUPED_WEIGHT_GRAD)
def grouped_weight_grad(g: Lowering, left: Value, right: Value, ends: Value) -> Value:
    return _grouped(g, "GroupedWeightGrad", left, right, ends)
