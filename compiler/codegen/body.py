"""The body of a loop nest, as straight-line instructions. It belongs to no back end."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from poptorch_like.compiler.codegen.index import (
    ZERO,
    Index,
    Loaded,
    View,
    broadcasting,
    source_position,
)
from poptorch_like.ops.ir import Node, Value
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.ir.opset import GATHERS, POINTWISE, VIEWS
from poptorch_like.ops.ir.size import gcd, may_exceed, upper_bound

INLINABLE = POINTWISE | VIEWS | GATHERS | {"Range", "Size"}
"""Ops whose result at any one position is an expression of their operands at one position."""


class Instruction(NamedTuple):
    op: str
    """A pointwise op, or Load, Position, Number or Clamp."""
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    attrs: Mapping[str, Any] = {}
    buffer: Value | None = None
    position: Index | None = None


class Body:
    """A list of instructions, named by number. A value is computed once for each position."""

    def __init__(self, materialized: Container[Value]) -> None:
        self.instructions: list[Instruction] = []
        self._materialized = materialized
        self._known: dict[tuple[Value, Index], int] = {}
        self._bounded: dict[tuple[Index, int], tuple[int, Index]] = {}

    def at(self, value: Value, index: Index) -> int:
        """`value` at `index`: loaded if it is materialized, else computed here."""
        key = (value, index if value.numel != 1 else ZERO)
        if key not in self._known:
            if value.number is not None:
                found = self.add(Instruction("Number", value.dtype, (), {"number": value.number}))
            elif value in self._materialized:
                found = self.add(Instruction("Load", value.dtype, buffer=value, position=key[1]))
            else:
                found = self.compute(*key)
            self._known[key] = found
        return self._known[key]

    def compute(self, value: Value, index: Index) -> int:
        """`value` from its operands. Later reads of it at `index` in this body need no load."""
        node = value.node
        assert node is not None
        if node.op in VIEWS:
            result = self.at(node.inputs[0], source_position(node, index))
        elif node.op in GATHERS:
            result = self.at(node.inputs[0], self._gathered(node, index))
        elif node.op == "Pad":
            result = self._padded(node, index)
        elif node.op == "Concat":
            result = self._concatenated(node, index)
        elif node.op == "Size":
            result = self.add(
                Instruction("Number", value.dtype, (), {"number": node.attrs["size"]})
            )
        elif node.op == "Range":
            result = self.add(Instruction("Position", value.dtype, position=index))
        else:
            operands = tuple(self.at(x, _operand_position(x, value, index)) for x in node.inputs)
            result = self.add(Instruction(node.op, value.dtype, operands, node.attrs))
        self.remember(value, index, result)
        return result

    def remember(self, value: Value, index: Index, instruction: int) -> None:
        self._known[value, index if value.numel != 1 else ZERO] = instruction

    def loads(self) -> list[tuple[Value, Index]]:
        pairs = ((instruction.buffer, instruction.position) for instruction in self.instructions)
        return [(buffer, at) for buffer, at in pairs if buffer is not None and at is not None]

    def memory_at(self, value: Value, index: Index) -> tuple[Value, Index]:
        """The materialized value behind a chain of views, and the position in it."""
        while value not in self._materialized:
            assert value.node is not None
            index, value = source_position(value.node, index), value.node.inputs[0]
        return value, index

    def choice(self, indices: Value, position: Index, size: int) -> Index:
        """An index from data. Lowering checks its range; the clamp keeps memory safe regardless."""
        operands = (self.at(indices, position),)
        clamped = self.add(Instruction("Clamp", torch.int64, operands, {"size": size}))
        return Index.of(Loaded(clamped, size))

    def _gathered(self, node: Node, position: Index) -> Index:
        (table, indices), shape, axis = node.inputs, node.output.shape, node.attrs["axis"]
        strides = list(contiguous_strides(table.shape))
        step, inner = strides[axis], math.prod(table.shape[axis + 1 :])
        if node.op == "Gather":
            dims = (math.prod(table.shape[:axis]), indices.numel, inner)
            rest = View.of(dims, (table.shape[axis] * inner, 0, 1)).at(position)
            position = View.of(dims, (0, 1, 0)).at(position)
        else:
            strides[axis] = 0
            rest = View.of(shape, strides).at(position)
        return Index.sum(0, [(rest, 1), (self.choice(indices, position, table.shape[axis]), step)])

    def _padded(self, node: Node, position: Index) -> int:
        (x, fill), shape, conditions = node.inputs, list(node.output.shape), []
        for axis, (before, _) in enumerate(node.attrs["pads"]):
            if shape[axis] != x.shape[axis]:
                is_inside, position = self._in_part(position, shape, axis, before, x.shape[axis])
                shape[axis] = x.shape[axis]
                conditions.append(is_inside)
        result = self.at(x, position)
        for is_inside in conditions:
            result = self.add(
                Instruction("Where", x.dtype, (is_inside, result, self.at(fill, ZERO)))
            )
        return result

    def _concatenated(self, node: Node, position: Index) -> int:
        axis, start, result = node.attrs["axis"], 0, None
        for part in node.inputs:
            is_inside, at = self._in_part(
                position, node.output.shape, axis, start, part.shape[axis]
            )
            own, start = self.at(part, at), start + part.shape[axis]
            if result is not None:
                own = self.add(Instruction("Where", part.dtype, (is_inside, own, result)))
            result = own
        assert result is not None
        return result

    def _in_part(
        self, position: Index, shape: Sequence[int], axis: int, start: int, count: int
    ) -> tuple[int, Index]:
        """Whether `position` lies in these entries of `axis`, and its position among them.

        A position outside becomes one inside, so whatever is loaded there is valid memory.
        """
        inner = math.prod(shape[axis + 1 :])
        # No border falls inside a run of this length, so positions within a run stay affine.
        run = gcd(start, count, shape[axis])
        outer, within = position.split(shape[axis] * inner)
        number, rest = within.split(run * inner)
        is_inside, number = self._bound(Index.sum(-start // run, [(number, 1)]), count // run)
        return is_inside, Index.sum(0, [(outer, count * inner), (number, run * inner), (rest, 1)])

    def _bound(self, index: Index, size: int) -> tuple[int, Index]:
        """Whether `index` is in `range(size)`, and an index in that range that equals it if so."""
        if (index, size) not in self._bounded:
            low, high = index.bounds()
            dtype = torch.int64 if may_exceed(upper_bound([-low, high]), 2**30 - 1) else torch.int32
            position = self.add(Instruction("Position", dtype, position=index))
            clamped = self.add(Instruction("Clamp", dtype, (position,), {"size": size}))
            is_inside = self.add(Instruction("Equal", torch.bool, (position, clamped)))
            self._bounded[index, size] = (
                is_inside,
                Index.of(Loaded(clamped, size)) if size != 1 else ZERO,
            )
        return self._bounded[index, size]

    def add(self, instruction: Instruction) -> int:
        self.instructions.append(instruction)
        return len(self.instructions) - 1


def _operand_position(operand: Value, result: Value, index: Index) -> Index:
    if operand.numel in (1, result.numel):
        return index
    return broadcasting(operand.shape, result.shape).at(index)
