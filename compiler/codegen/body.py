"""The body of a loop nest, as straight-line instructions. It belongs to no back end."""

import math
from collections.abc import Container, Mapping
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
from poptorch_like.ops.ir.opset import GATHERS, VIEWS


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

    def at(self, value: Value, index: Index) -> int:
        """`value` at `index`: loaded if it is materialized, else computed here."""
        key = (value, index if value.numel > 1 else ZERO)
        if key not in self._known:
            if value.number is not None:
                found = self._add(Instruction("Number", value.dtype, (), {"number": value.number}))
            elif value in self._materialized:
                found = self._add(Instruction("Load", value.dtype, buffer=value, position=key[1]))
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
        elif node.op == "Range":
            result = self._add(Instruction("Position", value.dtype, position=index))
        else:
            operands = tuple(self.at(x, _operand_position(x, value, index)) for x in node.inputs)
            result = self._add(Instruction(node.op, value.dtype, operands, node.attrs))
        self.remember(value, index, result)
        return result

    def remember(self, value: Value, index: Index, instruction: int) -> None:
        self._known[value, index if value.numel > 1 else ZERO] = instruction

    def memory_at(self, value: Value, index: Index) -> tuple[Value, Index]:
        """The materialized value behind a chain of views, and the position in it."""
        while value not in self._materialized:
            assert value.node is not None
            index, value = source_position(value.node, index), value.node.inputs[0]
        return value, index

    def choice(self, indices: Value, position: Index, size: int) -> Index:
        """An index from data. Lowering checks its range; the clamp keeps memory safe regardless."""
        operands = (self.at(indices, position),)
        clamped = self._add(Instruction("Clamp", torch.int64, operands, {"size": size}))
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

    def _add(self, instruction: Instruction) -> int:
        self.instructions.append(instruction)
        return len(self.instructions) - 1


def _operand_position(operand: Value, result: Value, index: Index) -> Index:
    if operand.numel in (1, result.numel):
        return index
    return broadcasting(operand.shape, result.shape).at(index)
