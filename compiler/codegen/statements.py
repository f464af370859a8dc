"""Turns a node into statements, each of which is a loop nest with one store."""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from poptorch_like.compiler.codegen.body import Body
from poptorch_like.compiler.codegen.fusibility import COSTLY, INLINABLE, SCALAR_ONLY
from poptorch_like.compiler.codegen.index import (
    ZERO,
    Index,
    Loop,
    Split,
    View,
    broadcasting,
    flat_position,
    loops_of,
)
from poptorch_like.ops.ir import Node, Value
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.ir.opset import REDUCTIONS

T = TypeVar("T")
_COMBINERS = {"none": None, "add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_SHARED_CYCLES, _SHARED_COLUMNS = 20_000, 128
"""From about these sizes, `c/multiply.c` offers parts of a matmul to idle workers."""
_CROSSING_CYCLES = 8
"""What helping loses for each element of the left operand and the result, which change caches."""


class Scatter(NamedTuple):
    """Adds `indices[index_map(i)] * step` to the position that a statement writes."""

    indices: Value
    index_map: View
    size: int
    step: int


class Access(NamedTuple):
    buffer: Value
    partitions: int
    """See `Index.partitions`."""
    in_step: bool
    """Whether element i of the nest touches element i of the buffer."""


@dataclass(eq=False)
class Statement:
    """For each `i` below `size`, combines `source[i]` into `target[index_map(i)]`."""

    target: Value
    source: Value
    size: int
    index_map: View | None = None
    combine: str | None = None
    fresh: bool = False
    """Whether `target` starts as the neutral element of `combine`."""
    scatter: Scatter | None = None

    # What `analyse` finds.
    splits: frozenset[int] = frozenset()
    loads: list[Access] = field(default_factory=list)
    partitions: int = 1
    cycles: float = 0.0
    cycles_per_task: float = 40.0
    shared_cycles: float = 0.0
    """How much of `cycles` workers without a task can share."""

    @property
    def is_plain(self) -> bool:
        return self.index_map is None and self.size == self.target.numel

    def evaluate(self, body: Body, position: Index) -> tuple[int, Index]:
        """The instruction to store, and where."""
        if self.source is self.target:
            return body.compute(self.source, position), position
        result = body.at(self.source, position)
        if self.is_plain:
            body.remember(self.target, position, result)
        index = self.index_map.at(position) if self.index_map else position
        if self.scatter:
            indices, index_map, size, step = self.scatter
            index = Index.sum(
                0, [(index, 1), (body.choice(indices, index_map.at(position), size), step)]
            )
        return result, index

    def analyse(self, materialized: Container[Value]) -> None:
        def attempt(position: Index) -> tuple[Body, Index]:
            body = Body(materialized)
            return body, self.evaluate(body, position)[1]

        self.splits, loops, (body, index) = with_splits({1, self.size}, attempt)
        loads = [
            (i.buffer, i.position)
            for i in body.instructions
            if i.buffer is not None and i.position is not None
        ]
        self._note(loops, index, loads)
        weights = (
            40 if i.op in SCALAR_ONLY else 2 if i.op in COSTLY else 0.08 for i in body.instructions
        )
        self.cycles = self.size * (0.2 + sum(weights))

    def _note(self, loops: list[Loop], store: Index, loads: list[tuple[Value, Index]]) -> None:
        flat = flat_position(loops)
        self.partitions = store.partitions(loops, self.target.numel)
        self.loads = [
            Access(
                buffer,
                index.partitions(loops, buffer.numel),
                index == flat and buffer.numel == self.size,
            )
            for buffer, index in loads
        ]


class Operands(NamedTuple):
    """Where a matmul's matrices lie, over a nest of batch, rows, panels and depth."""

    left: tuple[Value, Index]
    right: tuple[Value, Index]
    bias: tuple[Value, Index] | None
    result: Index


@dataclass(eq=False)
class MatMul(Statement):
    """A PanelMatMul: `[*batch, rows, depth]` times `[*batch, panels, depth, lanes]`.

    A third operand is a bias, `[columns]`, that lies in memory without gaps.
    """

    @property
    def dims(self) -> tuple[int, int, int, int]:
        assert self.target.node is not None
        left, right, *_ = self.target.node.inputs
        return math.prod(left.shape[:-2]), left.shape[-2], *right.shape[-3:-1]  # type: ignore[return-value]

    def operands(self, body: Body, position: Index) -> Operands:
        assert self.target.node is not None
        left, right, *biases = self.target.node.inputs
        _, rows, panels, depth = dims = self.dims
        lanes, columns = right.shape[-1], self.target.shape[-1]
        in_left = View.of(dims, (rows * depth, depth, 0, 1)).at(position)
        in_right = View.of(dims, (panels * depth * lanes, 0, depth * lanes, lanes)).at(position)
        result = View.of(dims, (rows * columns, columns, lanes, 0)).at(position)
        bias = body.memory_at(biases[0], ZERO) if biases else None
        return Operands(
            body.memory_at(left, in_left), body.memory_at(right, in_right), bias, result
        )

    def analyse(self, materialized: Container[Value]) -> None:
        assert self.target.node is not None
        batch, rows, panels, depth = self.dims
        lanes = self.target.node.inputs[1].shape[-1]
        splits = {1, depth, depth * panels, depth * panels * rows, self.size}
        self.splits, loops, found = with_splits(
            splits, lambda at: self.operands(Body(materialized), at)
        )
        # A task takes whole rows of the result, and all of a matrix on the right.
        self._note(
            [loop for loop in loops if loop.stride >= depth * panels], found.result, [found.left]
        )
        right, index = found.right
        batches = [loop for loop in loops if loop.stride >= depth * panels * rows]
        self.loads = [self.loads[0]._replace(in_step=False)]
        self.loads.append(Access(right, index.partitions(batches, right.numel), in_step=False))
        if found.bias:
            self.loads.append(Access(found.bias[0], partitions=1, in_step=False))
        # Fewer than four rows wait for the right matrix to arrive.
        self.cycles = self.size * lanes / 14 * max(4 / rows, 1)
        if self.cycles / batch > _SHARED_CYCLES and panels * lanes >= _SHARED_COLUMNS:
            crossing = _CROSSING_CYCLES * batch * rows * (depth + panels * lanes)
            self.shared_cycles = max(self.cycles - crossing, 0)
        # Each further task reads the right matrix again, and may end in a part-filled tile.
        self.cycles_per_task = 200 + depth * panels * lanes / 5 / batch


def with_splits(
    splits: set[int], attempt: Callable[[Index], T]
) -> tuple[frozenset[int], list[Loop], T]:
    """Run `attempt` on the nest's position, splitting loops until it needs no more splits."""
    while True:
        loops = loops_of(splits)
        try:
            return frozenset(splits), loops, attempt(flat_position(loops))
        except Split as split:
            splits = splits | {split.stride}


def statements_for(node: Node) -> Iterator[Statement]:
    out, inputs, attrs = node.output, node.inputs, node.attrs
    strides = contiguous_strides(out.shape)
    if node.op in INLINABLE:
        yield Statement(out, out, out.numel)
    elif node.op == "Identity":
        yield Statement(out, inputs[0], out.numel)
    elif node.op in REDUCTIONS:
        index_map = broadcasting(out.shape, inputs[0].shape)
        yield Statement(out, inputs[0], inputs[0].numel, index_map, REDUCTIONS[node.op], fresh=True)
    elif node.op == "Fold":
        index_map = View.of(inputs[0].shape, attrs["strides"], attrs["offset"])
        yield Statement(out, inputs[0], inputs[0].numel, index_map, "Add", fresh=True)
    elif node.op == "Concat":
        offset = 0
        for part in inputs:
            yield Statement(out, part, part.numel, View.of(part.shape, strides, offset))
            offset += part.shape[attrs["axis"]] * strides[attrs["axis"]]
    elif node.op == "Pad":
        yield from _padded(node)
    elif node.op == "PanelMatMul":
        panels, depth = inputs[1].shape[-3:-1]
        yield MatMul(out, out, out.numel // out.shape[-1] * panels * depth, View(()))
    else:
        yield Statement(out, inputs[0], out.numel)
        yield _scattered(node)


def _padded(node: Node) -> Iterator[Statement]:
    (x, fill), out = node.inputs, node.output
    strides = contiguous_strides(out.shape)
    offset = sum(pad[0] * stride for pad, stride in zip(node.attrs["pads"], strides, strict=True))
    yield Statement(out, fill, out.numel)
    yield Statement(out, x, x.numel, View.of(x.shape, strides, offset))


def _scattered(node: Node) -> Statement:
    out, (_, indices, source) = node.output, node.inputs
    axis, strides = node.attrs.get("axis", 0), list(contiguous_strides(out.shape))
    step, strides[axis] = strides[axis], 0
    own = (1, 0) if node.op == "IndexAdd" else contiguous_strides(source.shape)
    scatter = Scatter(indices, View.of(source.shape, own), out.shape[axis], step)
    combine = _COMBINERS[node.attrs.get("reduction", "add" if node.op == "IndexAdd" else "none")]
    return Statement(
        out, source, source.numel, View.of(source.shape, strides), combine, scatter=scatter
    )
