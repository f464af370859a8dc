"""Finds the strides by which a routine reads a tensor where it lies, or writes it in its place.

The maps between positions are composed symbolically. So a chain of views is followed even if one
step of it, such as merging the batch with the heads, has no strides of its own.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from poptorch_like.compiler.codegen.index import (
    Digit,
    Index,
    Loop,
    Split,
    View,
    broadcasting,
    flat_position,
    source_position,
)
from poptorch_like.ops.ir import Node, Shape, Value
from poptorch_like.ops.ir.graph import contiguous_strides, inverse
from poptorch_like.ops.ir.opset import POINTWISE, VIEWS


class InMemory(NamedTuple):
    """A tensor as a strided view of the contiguous value `base`."""

    base: Value
    offset: int
    shape: Shape
    strides: Shape

    @classmethod
    def whole(cls, x: Value) -> "InMemory":
        return cls(x, 0, x.shape, contiguous_strides(x.shape))


def sources_of(x: Value) -> list[InMemory]:
    """`x` within itself, and within each earlier value of which it is a strided view."""

    def steps(value: Value, position: Index) -> Iterator[tuple[Value, Index]]:
        while (node := value.node) and node.op in VIEWS:
            value, position = node.inputs[0], source_position(node, position)
            yield value, position

    return _views(x, steps)


def destinations_of(x: Value, sole_users: Mapping[Value, Node]) -> list[InMemory]:
    """`x` within itself, and within each later value that only rearranges or concatenates it."""

    def steps(value: Value, position: Index) -> Iterator[tuple[Value, Index]]:
        while (node := sole_users.get(value)) and node.op in ("Reshape", "Transpose", "Concat"):
            value, position = node.output, _result_position(node, value, position)
            yield value, position

    return _views(x, steps)


def varying_axes(x: Value) -> set[int]:
    """The axes along which `x` may change. Along the others it repeats."""
    loops = _loops(x.shape)
    pending, found = [(x, flat_position(list(loops.values())))], set[Loop]()
    seen = set(pending)
    while pending:
        value, position = pending.pop()
        sources = _operand_positions(value.node, position) if value.node else None
        if sources is None:
            found.update(_loops_in(position))
        else:
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
    return {axis for axis, loop in loops.items() if loop in found}


def _operand_positions(node: Node, position: Index) -> list[tuple[Value, Index]] | None:
    with contextlib.suppress(Split):
        if node.op in VIEWS:
            return [(node.inputs[0], source_position(node, position))]
        if node.op in POINTWISE:
            return [(x, broadcasting(x.shape, node.output.shape).at(position)) for x in node.inputs]
    return None


def _result_position(node: Node, operand: Value, position: Index) -> Index:
    """Where an element of the operand lies in the result of a Reshape, Transpose or Concat."""
    if node.op == "Reshape":
        return position
    strides: Sequence[int] = contiguous_strides(node.output.shape)
    if node.op == "Transpose":
        strides = [strides[axis] for axis in inverse(node.attrs["perm"])]
        return View.of(operand.shape, strides).at(position)
    axis = node.attrs["axis"]
    start = sum(part.shape[axis] for part in node.inputs[: node.inputs.index(operand)])
    return View.of(operand.shape, strides, start * strides[axis]).at(position)


def _views(
    x: Value, steps: Callable[[Value, Index], Iterator[tuple[Value, Index]]]
) -> list[InMemory]:
    loops, dense = _loops(x.shape), contiguous_strides(x.shape)
    views = [InMemory.whole(x)]
    with contextlib.suppress(Split):
        for value, position in steps(x, flat_position(list(loops.values()))):
            terms = dict(position.terms)
            if terms.keys() <= set(loops.values()):
                strides = (
                    terms.get(loops[i], 0) if i in loops else dense[i] for i in range(x.rank)
                )
                views.append(InMemory(value, position.offset, x.shape, tuple(strides)))
    return views


def _loops(shape: Shape) -> dict[int, Loop]:
    """A loop for each axis that has more than one entry."""
    pairs = enumerate(zip(contiguous_strides(shape), shape, strict=True))
    return {axis: Loop(stride, size) for axis, (stride, size) in pairs if size != 1}


def _loops_in(position: Index) -> Iterator[Loop]:
    for atom, _ in position.terms:
        if isinstance(atom, Digit):
            yield from _loops_in(atom.of)
        elif isinstance(atom, Loop):
            yield atom
