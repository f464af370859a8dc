"""Statements as the CPU's planner sees them: what each reads, and the cycles that it takes."""

import math
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from poptorch_like.compiler.backends.cpu.fusibility import COSTLY, SCALAR_ONLY
from poptorch_like.compiler.codegen import statements
from poptorch_like.compiler.codegen.body import Body
from poptorch_like.compiler.codegen.index import ZERO, Index, Loop, View, flat_position, with_splits
from poptorch_like.ops.ir import Node, Value
from poptorch_like.ops.ir.opset import OpClass, ops_of, source_of
from poptorch_like.ops.ir.size import divides, gcd, hint, is_zero

_SHARED_CYCLES, _SHARED_COLUMNS = 20_000, 128
"""From about these sizes, `c/multiply.c` offers parts of a matmul to idle workers."""
_CROSSING_CYCLES = 8
"""What helping loses for each element of the left operand and the result, which change caches."""
_SHARED_BYTES = 1 << 20
_SCATTERS = ops_of(OpClass.SCATTER) - {"Fold"}
_LEAST_RUN = 32
"""The contiguous elements from which a `Pad` is one statement."""
_LINE = 16
"""The floats in a cache line."""


class Access(NamedTuple):
    buffer: Value
    partitions: int
    """See `Index.partitions`."""
    in_step: bool
    """Whether element i of the nest touches element i of the buffer."""


@dataclass(eq=False)
class Statement(statements.Statement):
    """A statement, and what `analyse` finds out about it."""

    splits: frozenset[int] = frozenset()
    loads: list[Access] = field(default_factory=list)
    partitions: int = 1
    cycles: float = 0.0
    cycles_per_task: float = 40.0
    shared_cycles: float = 0.0
    """How much of `cycles` workers without a task can share."""
    calls_routine: bool = False
    """If so, it is a loop nest by itself."""
    form: tuple[Hashable, ...] = ()
    """Equal for the statements that compute alike, each from its own `values`."""
    values: Sequence[Value] = ()

    def analyse(self, materialized: Container[Value]) -> None:
        def attempt(position: Index) -> tuple[Body, Index]:
            body = Body(materialized)
            return body, self.evaluate(body, position)[1]

        self.splits, loops, (body, index) = with_splits({1, self.size}, attempt)
        loads = body.loads()
        self._note(loops, index, loads)
        by_lines = [_by_cache_lines(loops, at) for _, at in loads]
        self.partitions = gcd(self.partitions, *by_lines)
        is_copy = len(body.instructions) == 1 and self.is_plain and self.target.dtype.itemsize == 4
        self.calls_routine = is_copy and not all(map(is_zero, by_lines))
        weights = (
            40 if i.op in SCALAR_ONLY else 2 if i.op in COSTLY else 0.08 for i in body.instructions
        )
        self.cycles = hint(self.size) * (0.2 + sum(weights))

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


def _by_cache_lines(loops: list[Loop], index: Index) -> int:
    """If a load transposes, the partitions that leave each task whole cache lines. Otherwise 0."""
    steps = dict(index.terms)
    along = next((loop for loop in loops[:-1] if steps.get(loop) == 1), None)
    if along is None or steps.get(loops[-1], 1) == 1:
        return 0
    return loops[0].stride * loops[0].size // (along.stride * gcd(along.size, _LINE))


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
        self.calls_routine = True
        batch, rows, panels, depth = self.dims
        lanes = self.target.node.inputs[1].shape[-1]
        splits = {1, depth, depth * panels, depth * panels * rows, self.size}
        self.splits, loops, found = with_splits(
            splits, lambda at: self.operands(Body(materialized), at)
        )
        # A task takes whole rows of the result, and all of a matrix on the right.
        self._note(
            [loop for loop in loops if divides(depth * panels, loop.stride)],
            found.result,
            [found.left],
        )
        right, index = found.right
        batches = [loop for loop in loops if divides(depth * panels * rows, loop.stride)]
        self.loads = [self.loads[0]._replace(in_step=False)]
        self.loads.append(Access(right, index.partitions(batches, right.numel), in_step=False))
        if found.bias:
            self.loads.append(Access(found.bias[0], partitions=1, in_step=False))
        batch, rows, panels, depth = map(hint, self.dims)
        # Fewer than four rows wait for the right matrix to arrive.
        self.cycles = hint(self.size) * lanes / 14 * max(4 / rows, 1)
        if self.cycles / batch > _SHARED_CYCLES and panels * lanes >= _SHARED_COLUMNS:
            crossing = _CROSSING_CYCLES * batch * rows * (depth + panels * lanes)
            self.shared_cycles = max(self.cycles - crossing, 0)
        # Each further task reads the right matrix again, and may end in a part-filled tile.
        self.cycles_per_task = 200 + depth * panels * lanes / 5 / batch


@dataclass(eq=False)
class Clear(Statement):
    """The zeros that a large scatter starts from. It has one task, so idle workers help."""

    def analyse(self, materialized: Container[Value]) -> None:
        super().analyse(materialized)
        self.partitions, self.shared_cycles, self.calls_routine = 1, self.cycles, True


def _clears_much(node: Node) -> bool:
    from_zeros = node.op in _SCATTERS and repr(source_of(node.inputs[0]).number) in ("0", "0.0")
    return from_zeros and hint(node.output.nbytes) >= _SHARED_BYTES


def _pads_whole_vectors(node: Node) -> bool:
    """If so, one statement can choose between the fill and the input outside its inner loop."""
    inner = 1
    for size, padded in zip(node.inputs[0].shape[::-1], node.output.shape[::-1], strict=True):
        if size != padded:
            break
        inner *= size
    return hint(inner) >= _LEAST_RUN


def statements_for(node: Node) -> list[Statement]:
    if node.op == "Pad" and _pads_whole_vectors(node):
        return [Statement(node.output, node.output, node.output.numel)]
    if node.op != "PanelMatMul":
        first, *rest = statements.statements_for(node)
        first_type = Clear if _clears_much(node) else Statement
        return [first_type(**vars(first)), *(Statement(**vars(each)) for each in rest)]
    out, (panels, depth) = node.output, node.inputs[1].shape[-3:-1]
    return [MatMul(out, out, out.numel // out.shape[-1] * panels * depth, View(()))]


class Analyser:
    """Analyses each expression once, however many layers compute it from their own tensors."""

    def __init__(self, materialized: Container[Value]) -> None:
        self._materialized = materialized
        self._known: dict[Hashable, tuple[list[Statement], list[Value]]] = {}

    def statements_for(self, node: Node) -> list[Statement]:
        own, (key, values) = statements_for(node), self._expression(node)
        # A scatter's first statement depends on the number that it starts from.
        first, first_values = self._known.setdefault((key, type(own[0]) is Clear), (own, values))
        numbers = tuple([repr(x.number) for x in values if x.number is not None])
        if first is own:
            for statement in own:
                statement.analyse(self._materialized)
                # Naming the statement itself would make a cycle that holds the whole graph.
                statement.form, statement.values = (object(), numbers), values
            return own
        counterparts = dict(zip(first_values, values, strict=True))
        return [
            replace(
                alike,
                target=statement.target,
                source=statement.source,
                scatter=statement.scatter,
                loads=[x._replace(buffer=counterparts[x.buffer]) for x in alike.loads],
                form=(alike.form[0], numbers),
                values=values,
            )
            for alike, statement in zip(first, own, strict=True)
        ]

    def _expression(self, root: Node) -> tuple[Hashable, list[Value]]:
        """The form of what computes `root` from materialized values, and the values in it."""
        values, numbers, parts = [root.output], {root.output: 0}, []
        for value in values:
            node, part = value.node, (value.dtype, value.shape)
            # A number is printed in the code, even if it also has memory.
            is_loaded = value in self._materialized and value.number is None
            if node is not None and (node is root or not is_loaded):
                for x in node.inputs:
                    if numbers.setdefault(x, len(values)) == len(values):
                        values.append(x)
                # Neither a constant's number nor a copy's port changes the analysis.
                attrs = () if node.op in ("Constant", "Identity") else node.attrs.items()
                parts.append((*part, node.op, *attrs, *map(numbers.get, node.inputs)))
            else:
                parts.append(part)
        return tuple(parts), values
