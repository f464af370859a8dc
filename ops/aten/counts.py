"""Operators of our own that tie a size to the tensor that holds it, such as a mask's sum."""

import torch

from poptorch_like.ops.ir import Value
from poptorch_like.ops.ir.size import Guard, Size
from poptorch_like.ops.registry import Count, Lowering, lowers

_library = torch.library.Library("poptorch_like", "FRAGMENT")
for _schema in (
    "count(Tensor value, SymInt size, SymInt? capacity, SymInt unit, int hint) -> ()",
    "assume(SymInt size, str relation) -> ()",
):
    _library.impl(_library.define(_schema), lambda *_: None, "CompositeExplicitAutograd")

COUNT = torch.ops.poptorch_like.count.default
"""With a capacity, `value` defines the variable `size`. Without, it is taken to equal `size`.

`hint` is -1 until data has shown the size. It tells apart traces that lowering may treat otherwise.
"""
ASSUME = torch.ops.poptorch_like.assume.default
"""A guard on sizes that depend on data. It is a node, so that the cache sees it."""


@lowers(COUNT)
def count(g: Lowering, value: Value, size: Size, capacity: int | None, unit: int, _: int) -> None:
    if capacity is None:
        g.counts.append(Count(value, ~value.eq(size), unit, g.origin))
        return
    (number,) = size.symbols()
    fitted = g.op("Count", [g.clamp(value, 0, capacity)], (), number=number, capacity=capacity)
    g.counts.append(Count(value, value > capacity, unit, g.origin, number, fitted))


@lowers(ASSUME)
def assume(_g: Lowering, size: Size, relation: str) -> None:
    size.variables.guards[Guard(size, relation)] = None
