"""New tensors, copies and casts."""

import functools
from typing import Any

import torch

from poptorch_like.ops.ir import Operand, Value
from poptorch_like.ops.ir.size import varies
from poptorch_like.ops.registry import Lowering, aten, compute_type, lowers


@lowers(
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor),
    *(aten.empty, aten.empty_like, aten.new_empty),
    *(aten.empty_strided, aten.new_empty_strided, aten.empty_permuted),
)
def zeros(g: Lowering, *_: Any) -> Value:
    return g.full(g.out.shape, 0, g.out.dtype)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(g: Lowering, *_: Any) -> Value:
    return g.full(g.out.shape, 1, g.out.dtype)


@lowers(aten.full, aten.full_like, aten.fill, aten.copy.default)
def full(g: Lowering, _like: Any, fill: Operand, *_: Any) -> Value:
    return g.full(g.out.shape, fill, g.out.dtype)


@lowers(aten.new_full)
def new_full(g: Lowering, _like: Value, _size: list[int], fill: Operand, *_: Any) -> Value:
    return g.full(g.out.shape, fill, g.out.dtype)


@lowers(aten.scalar_tensor, aten._to_copy.default, aten.clone.default)
@lowers(torch.ops.prims.convert_element_type.default)
def convert(g: Lowering, x: Operand, *_: Any) -> Value:
    return g.cast(x, g.out.dtype)


@lowers(aten.arange.default)
def arange(g: Lowering, *_: Any) -> Value:
    return g.iota(g.out.shape[0], g.out.dtype)


@lowers(aten.arange.start, aten.arange.start_step)
def arange_from(g: Lowering, start: float, _end: float, step: Any, *_: Any) -> Value:
    step = step if isinstance(step, Operand) else 1
    exact = torch.float64 if g.out.dtype.is_floating_point else torch.int64
    return g.iota(g.out.shape[0], exact) * step + start


def _table(op: Any, g: Lowering, *arguments: Any) -> Value:
    """A factory that takes only numbers gives a constant."""
    *numbers, _dtype, _layout, _device, _pinned = arguments
    if op is aten.linspace.default and varies(tuple(numbers)):
        return linspace(g, *numbers)
    return g.constant(op(*numbers, dtype=g.out.dtype, device="cpu"))


for _op in (
    *(aten.linspace.default, aten.logspace.default, aten.range.step),
    *(aten.hann_window.default, aten.hann_window.periodic),
    *(aten.bartlett_window.default, aten.bartlett_window.periodic),
    *(aten.blackman_window.default, aten.blackman_window.periodic),
    *(aten.kaiser_window.default, aten.kaiser_window.periodic, aten.kaiser_window.beta),
    *(aten.hamming_window.default, aten.hamming_window.periodic),
    *(aten.hamming_window.periodic_alpha, aten.hamming_window.periodic_alpha_beta),
    *(aten.tril_indices.default, aten.triu_indices.default),
    *(aten.fft_fftfreq.default, aten.fft_rfftfreq.default),
):
    lowers(_op)(functools.partial(_table, _op))


@lowers(aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor)
def linspace(g: Lowering, start: Operand, end: Operand, count: int, *_: Any) -> Value:
    """Eager gives the ends the result's dtype first, which torch's decomposition does not."""
    dtype = compute_type(g.out.dtype) if g.out.dtype.is_floating_point else torch.float64
    first, last = (g.cast(g.cast(x, g.out.dtype), dtype) for x in (start, end))
    if count == 1:
        return first
    step, positions = (last - first) / (count - 1), g.iota(count, dtype)
    return g.where(
        positions < count // 2, first + step * positions, last - step * (count - 1 - positions)
    )


@lowers(aten.eye.default, aten.eye.m)
def eye(g: Lowering, *_: Any) -> Value:
    rows, columns = g.out.shape
    return g.iota(rows, trailing=1).eq(g.iota(columns))


@lowers(aten._assert_async.default, aten._assert_async.msg)
def assert_async(g: Lowering, condition: Value, message: str = "An assertion failed") -> None:
    g.check(~g.cast(condition, torch.bool), f"{message.rstrip('.')}.", "Check the batch's values.")
