"""Operators that move, select or add elements. Their real rules apply to each part."""

import functools
from collections.abc import Container
from typing import Any

import torch

from poptorch_like.ops.aten import loops
from poptorch_like.ops.aten.markers import NOP
from poptorch_like.ops.complex.pairs import Complex, lowers_complex
from poptorch_like.ops.ir import TensorType, Value
from poptorch_like.ops.registry import RULES, Lowering, Unsupported, aten

_PADS = [f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)]
_DATA_POSITIONS = {
    (0,): f"""
        view _unsafe_view _reshape_alias squeeze unsqueeze alias detach lift_fresh_copy view_copy
        _reshape_copy detach_copy expand expand_copy permute permute_copy transpose t flip slice
        slice_copy select select_copy split split_with_sizes split_copy split_with_sizes_copy
        unsafe_split unsafe_split_with_sizes unbind unbind_copy cat stack repeat roll tril triu
        slice_backward select_backward as_strided diagonal diagonal_copy diagonal_backward unfold
        unfold_copy unfold_backward index _unsafe_index index_select gather take embedding clone
        _to_copy scalar_tensor neg sum mean cumsum masked_scatter_backward im2col col2im
        {" ".join(_PADS)} {" ".join(f"{name}_backward" for name in _PADS)}
    """,
    (1,): "copy full full_like fill",
    (2,): "new_full",
    (0, 1): "slice_scatter select_scatter as_strided_scatter diagonal_scatter",
    (0, 2): """
        constant_pad_nd masked_fill masked_scatter put index_put _unsafe_index_put _index_put_impl
    """,
    (1, 2): "where",
    (0, 3): "scatter_add index_add index_copy index_fill",
    (): """
        zeros zeros_like new_zeros zero _efficientzerotensor empty empty_like new_empty
        empty_strided new_empty_strided empty_permuted ones ones_like new_ones eye
    """,
}
"""The operators by the positions of the arguments whose elements reach the result."""


def _part(g: Lowering, x: Any, index: int) -> Any:
    if isinstance(x, list):
        return [_part(g, item, index) for item in x]
    if isinstance(x, Complex):
        return x.whole_parts()[index]
    if isinstance(x, complex):
        return (x.real, x.imag)[index]
    if index == 0:
        return x
    return g.full(x.shape, 0, x.dtype) if isinstance(x, Value) else 0


def _real_call(op: Any, data: Container[int], index: int, g: Lowering, args: Any) -> list[Value]:
    """The real rule's results for one part. Other complex tensors give only their shapes."""
    if any(isinstance(x, complex) for i, x in enumerate(args) if i not in data):
        raise Unsupported("its factor is complex")
    whole = g.results
    g.results = types = tuple(TensorType(t.dtype.to_real(), t.shape) for t in whole if t)
    try:
        results = RULES[op](g, *(_part(g, x, index * (i in data)) for i, x in enumerate(args)))
    finally:
        g.results = whole
    listed = zip(results if isinstance(results, list) else [results], types, strict=True)
    return [g.reshape(g.cast(x, dtype), shape) for x, (dtype, shape) in listed]


def _partwise(op: Any, data: Container[int], g: Lowering, *args: Any) -> list[Any]:
    reals = _real_call(op, data, 0, g, args)
    dtype = g.out.dtype
    if not data:
        return [Complex(x) if dtype.is_complex else x for x in reals]
    parts = zip(reals, _real_call(op, data, 1, g, args), strict=True)
    if dtype.is_complex:
        return [Complex(*pair) for pair in parts]
    return [re | im if dtype == torch.bool else re for re, im in parts]


def _register(op: Any, data: Container[int]) -> None:
    if op in RULES:
        lowers_complex(op)(functools.partial(_partwise, op, data))


for _data, _names in _DATA_POSITIONS.items():
    for _packet in (getattr(aten, name) for name in _names.split()):
        for _overload in _packet.overloads():
            _register(getattr(_packet, _overload), _data)
for _op in (aten.scatter.src, aten.scatter.value):
    _register(_op, (0, 3))
for _op in (NOP, torch.ops.prims.convert_element_type.default):
    _register(_op, (0,))


def _on_pairs(op: Any, g: Lowering, *args: Any) -> Any:
    """A loop passes whole tensors, so its real rules apply to the pairs as they are."""

    def joined(x: Any) -> Any:
        if isinstance(x, list):
            return [*map(joined, x)]
        return x.joined() if isinstance(x, Complex) else x

    g.results = tuple(result and result.as_reals for result in g.results)
    return RULES[op](g, *map(joined, args))


for _op in (loops.CARRIED, loops.ENTRY, loops.FINAL, loops.STACK, loops.SUM, loops.CLOSE_LOOP):
    lowers_complex(_op)(functools.partial(_on_pairs, _op))
