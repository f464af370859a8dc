"""Takes the counts out of a lowered graph, so that every shape is known before a call.

An axis whose size depends on data gets its capacity, the most that it can hold, with the true
entries first. The rest is arbitrary, so an operator that reads across the axis gets a mask.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from poptorch_like.ops.ir import Builder, Graph, Node, Operand, Shape, TensorType, Value
from poptorch_like.ops.ir.builder import neutral
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.ir.opset import GROUPED, POINTWISE, REDUCTIONS
from poptorch_like.ops.ir.scan import OUTER, Scan
from poptorch_like.ops.ir.size import always, hint, is_zero
from poptorch_like.ops.ir.variables import Variables
from poptorch_like.ops.registry import registers

Rule = Callable[..., Value | Sequence[Value] | None]
_WIDE = 128
"""From this width, a matmul gains more by leaving rows out than by fusing with its neighbours."""
_RULES: dict[str, Rule] = {}
"""`rule(at, node, *inputs)` gives the results at capacity, or None if it cannot."""


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    return registers(_RULES, ops)


class Capacities:
    """Builds the graph at capacity, and knows each count's capacity and true value."""

    def __init__(self, variables: Variables) -> None:
        self.g, self._variables = Builder(), variables
        self._capacities: dict[int, int] = {}
        self._values: dict[int, Value] = {}

    def without_counts(self, graph: Graph) -> Graph:
        """Afterwards no shape or attribute has a count. Each `Count` node precedes its uses."""
        return self.g.rebuild(graph, self._rewrite)

    def _rewrite(self, g: Builder, node: Node, inputs: list[Value]) -> Any:
        if node.op == "Count":
            number = node.attrs["number"]
            self._capacities[number] = self.capacity(node.attrs["capacity"])
            self._values[number] = inputs[0]
            return inputs[0]
        divides = node.op in ("Div", "Mod") and not node.output.dtype.is_floating_point
        if divides and inputs[1].number is None:
            # A count may be zero, and an integer division by it would end the process.
            inputs[1] = g.where(inputs[1].eq(0), 1, inputs[1])
        within = (value for body in node.bodies.values() for value in body.values())
        shapes = (value.shape for value in (*node.inputs, *node.outputs, *within))
        if not self.is_counted(sizes := (*shapes, *node.attrs.values())):
            return None
        results = _RULES[node.op](self, node, *inputs) if node.op in _RULES else None
        if results is None:
            self._variables.require_no_counts(sizes)
        return results

    def within_loop(self, scan: Scan) -> Scan:
        """A loop whose operands are at capacity, with such a body. It reads the counts so far."""
        inner = Capacities(self._variables)
        ports = (f"{OUTER}{len(scan.outer) + i}" for i in range(len(self._values)))
        inner._values = {
            n: inner.g.input(port, torch.int64) for n, port in zip(self._values, ports, strict=True)
        }
        inner._capacities = self._capacities
        inputs = {
            k: inner.g.input(k, x.dtype, self.shape(x.shape)) for k, x in scan.body.inputs.items()
        }
        body = inner.g.finish(inner.g.inline(scan.body, inputs, inner._rewrite))
        return scan._replace(body=body, outer=[*scan.outer, *self._values.values()])

    # Sizes

    def is_counted(self, size: Any) -> bool:
        return bool(self._variables.counts_in(size))

    def capacity(self, size: Any) -> int:
        """The most that `size` can be."""
        if not self.is_counted(size):
            return size
        terms = (
            math.prod(map(self._variable_capacity, monomial), start=factor)
            for monomial, factor in size.terms
            if factor > 0 or not self.is_counted(tuple(map(self._variables.variable, monomial)))
        )
        return sum(terms)

    def _variable_capacity(self, number: int) -> int:
        variable = self._variables.variable(number)
        if number in self._capacities or not self.is_counted(variable):
            return self._capacities.get(number, variable)
        dividend, divisor = self._variables.operands_of(number)
        if number in self._variables.counts or self.is_counted(divisor) or divisor < 0:
            self._variables.require_no_counts(variable)
        return self.capacity(dividend) // divisor

    def shape(self, shape: Shape) -> Shape:
        return tuple(map(self.capacity, shape))

    def value(self, size: Any) -> Value:
        """The true size, as the program computes it."""
        if not self.is_counted(size):
            return self.g.scalar(size, torch.int64)
        terms = (
            functools.reduce(operator.mul, map(self._variable_value, monomial), self.value(factor))
            for monomial, factor in size.terms
        )
        return functools.reduce(operator.add, terms)

    def _variable_value(self, number: int) -> Value:
        g, variable = self.g, self._variables.variable(number)
        if number in self._values:
            return self._values[number]
        if not self.is_counted(variable):
            return self.value(variable)
        if number in self._variables.counts:
            self._variables.require_no_counts(variable)
        dividend, divisor = map(self.value, self._variables.operands_of(number))
        divisor = g.where(divisor.eq(0), 1, divisor)
        quotient = dividend / divisor
        is_rounded_up = (dividend - quotient * divisor) * divisor < 0
        return quotient - g.cast(is_rounded_up, torch.int64)

    # Masks and positions

    def positions(self, shape: Shape, axis: int) -> Value:
        """Along `axis` of a value of this true shape, ready to broadcast."""
        return self.g.iota(self.capacity(shape[axis]), trailing=len(shape) - axis - 1)

    def is_true_entry(self, shape: Shape, axes: Sequence[int]) -> Value:
        inside = self.g.scalar(True, torch.bool)
        for axis in axes:
            if self.is_counted(shape[axis]):
                inside = inside & (self.positions(shape, axis) < self.value(shape[axis]))
        return inside

    def masked(self, x: Value, shape: Shape, axes: Sequence[int], fill: Operand = 0) -> Value:
        """`x`, of this true shape, with `fill` beyond the true size of these axes."""
        return self.g.where(self.is_true_entry(shape, axes), x, fill)

    def safe(self, index: Value, size: int) -> Value:
        return self.g.clamp(index, 0, size - 1)

    def gather(self, x: Value, index: Value, axis: int) -> Value:
        return self.g.gather(x, self.safe(index, x.shape[axis]), axis)

    def offsets(self, shape: Shape, strides: Shape, start: int = 0) -> Value:
        """For each element of a strided view, its position in the true elements."""
        steps = (self.positions(shape, i) * self.value(stride) for i, stride in enumerate(strides))
        return self.g.expand(sum(steps, self.value(start)), self.shape(shape))

    def flattened(self, x: Value, shape: Shape) -> Value:
        """A vector that starts with the true elements of `x`, in row-major order."""
        g, flat = self.g, self.g.reshape(x, [-1])
        if _has_same_gaps(self, shape, (math.prod(shape),)):
            return flat
        rest, index = g.iota(x.numel), g.scalar(0, torch.int64)
        for size, stride in zip(shape[::-1], contiguous_strides(x.shape)[::-1], strict=True):
            size_value = g.apply("Max", self.value(size), 1)
            index = index + (rest - rest / size_value * size_value) * stride
            rest = rest / size_value
        return self.gather(flat, index, 0)

    def unflattened(self, flat: Value, shape: Shape) -> Value:
        wanted = self.shape(shape)
        if flat.numel == math.prod(wanted) and _has_same_gaps(self, shape, (math.prod(shape),)):
            return self.g.reshape(flat, wanted)
        return self.gather(flat, self.offsets(shape, contiguous_strides(shape)), 0)


def _has_same_gaps(at: Capacities, a: Shape, b: Shape) -> bool:
    """Whether both shapes put their true elements in the same places of their capacity."""

    def gaps(shape: Shape) -> list[tuple[int, int]]:
        axes = (axis for axis, size in enumerate(shape) if at.is_counted(size))
        return [(math.prod(shape[i:]), math.prod(at.shape(shape[i:]))) for i in axes]

    return gaps(a) == gaps(b)


@_rule("Size")
def _size(at: Capacities, node: Node) -> Value:
    return at.value(node.attrs["size"])


@_rule("Range")
def _range(at: Capacities, node: Node) -> Value:
    return at.g.iota(at.capacity(node.output.numel), node.output.dtype)


@_rule("Constant")
def _empty(at: Capacities, node: Node) -> Value:
    return at.g.full(at.shape(node.output.shape), 0, node.output.dtype)


@_rule(*POINTWISE)
def _pointwise(at: Capacities, node: Node, *inputs: Value) -> Value:
    return at.g.apply(node.op, *inputs, **node.attrs)


@_rule(*REDUCTIONS)
def _reduction(at: Capacities, node: Node, x: Value) -> Value:
    axes, fill = node.attrs["axes"], neutral(REDUCTIONS[node.op], x.dtype)
    return at.g.reduce(node.op, at.masked(x, node.inputs[0].shape, axes, fill), axes)


@_rule("Reshape")
def _reshape(at: Capacities, node: Node, x: Value) -> Value:
    before, after = node.inputs[0].shape, node.output.shape
    if _has_same_gaps(at, before, after):
        return at.g.reshape(x, at.shape(after))
    return at.unflattened(at.flattened(x, before), after)


@_rule("Expand")
def _expand(at: Capacities, node: Node, x: Value) -> Value:
    return at.g.expand(x, at.shape(node.output.shape))


@_rule("Transpose")
def _transpose(at: Capacities, node: Node, x: Value) -> Value:
    return at.g.transpose(x, node.attrs["perm"])


@_rule("Slice")
def _slice(at: Capacities, node: Node, x: Value) -> Value:
    axis, start, count, step = (node.attrs[key] for key in ("axis", "start", "count", "step"))
    count = at.capacity(count)
    if not at.is_counted((start, step)):
        ends = (start, start + (count - 1) * step)
        if all(always(0, end) and always(end + 1, x.shape[axis]) for end in ends):
            return at.g.slice(x, axis, start, count, step)
    return at.gather(x, at.g.iota(count) * at.value(step) + at.value(start), axis)


@_rule("Strided")
def _strided(at: Capacities, node: Node, x: Value) -> Value:
    index = at.offsets(node.output.shape, node.attrs["strides"], node.attrs["offset"])
    return at.gather(at.flattened(x, node.inputs[0].shape), index, 0)


@_rule("Fold")
def _fold(at: Capacities, node: Node, x: Value) -> Value:
    g, shape, total = at.g, node.inputs[0].shape, math.prod(at.shape(node.output.shape))
    index = at.safe(at.offsets(shape, node.attrs["strides"], node.attrs["offset"]), total)
    terms = g.reshape(at.masked(x, shape, range(x.rank)), (-1, 1))
    operands = [g.full((total, 1), 0, x.dtype), g.reshape(index, [-1]), terms]
    return at.unflattened(
        g.reshape(g.op("IndexAdd", operands, (total, 1)), [-1]), node.output.shape
    )


@_rule("Concat")
def _concat(at: Capacities, node: Node, *parts: Value) -> Value:
    g, axis = at.g, node.attrs["axis"]
    sizes = [part.shape[axis] for part in node.inputs]
    joined, count = g.concat(parts, axis), at.capacity(node.output.shape[axis])
    if not at.is_counted(tuple(sizes[:-1])) and joined.shape[axis] == count:
        return joined
    index = positions = g.iota(count)
    for i, (size, part) in enumerate(zip(sizes[:-1], parts, strict=False), start=1):
        gap = at.value(part.shape[axis] - size)
        index = index + g.where(positions >= at.value(sum(sizes[:i])), gap, 0)
    return at.gather(joined, index, axis)


@_rule("Pad")
def _pad(at: Capacities, node: Node, x: Value, fill: Value) -> Value:
    g, pads, shape = at.g, list(node.attrs["pads"]), node.output.shape
    for axis, (size, pair) in enumerate(zip(node.inputs[0].shape, pads, strict=True)):
        if at.is_counted((size, pair)) and not all(map(is_zero, pair)):
            index = at.positions(shape, axis) - at.value(pair[0])
            moved = at.gather(x, g.reshape(index, [-1]), axis)
            x, pads[axis] = g.where((index >= 0) & (index < at.value(size)), moved, fill), (0, 0)
    return g.pad(x, pads, fill)


@_rule("Gather")
def _gather(at: Capacities, node: Node, x: Value, index: Value) -> Value:
    return at.gather(x, index, node.attrs["axis"])


def _wide_enough(g: Builder, x: Value, index: Value, axis: int) -> Value:
    """ONNX's operators on elements allow `index` no more room than `x` on the other axes."""
    sizes = enumerate(zip(x.shape, index.shape, strict=True))
    return g.pad(x, [(0, 0 if i == axis or b <= a else b - a) for i, (a, b) in sizes])


@_rule("GatherElements")
def _gather_elements(at: Capacities, node: Node, x: Value, index: Value) -> Value:
    axis = node.attrs["axis"]
    operands = [_wide_enough(at.g, x, index, axis), at.safe(index, x.shape[axis])]
    return at.g.op(node.op, operands, index.shape, axis=axis)


@_rule("ScatterElements")
def _scatter_elements(at: Capacities, node: Node, x: Value, index: Value, source: Value) -> Value:
    """What lies beyond the true size goes to one spare entry."""
    g, axis, size = at.g, node.attrs["axis"], x.shape[node.attrs["axis"]]
    index = at.masked(at.safe(index, size), node.inputs[1].shape, range(index.rank), size)
    wide = g.pad(_wide_enough(g, x, index, axis), [(0, int(i == axis)) for i in range(x.rank)])
    written = g.op(node.op, [wide, index, source], wide.shape, **node.attrs)
    return g.pad(written, [(0, a - b) for a, b in zip(x.shape, wide.shape, strict=True)])


@_rule("IndexAdd")
def _index_add(at: Capacities, node: Node, table: Value, index: Value, rows: Value) -> Value:
    operands = [table, at.safe(index, table.shape[0]), at.masked(rows, node.inputs[2].shape, [0])]
    return at.g.op(node.op, operands, table.shape)


@_rule("MatMul")
def _matmul(at: Capacities, node: Node, left: Value, right: Value) -> Value:
    a, b = (x.shape for x in node.inputs)
    if len(a) == 2 and left.dtype.is_floating_point:
        counted = [at.is_counted(size) for size in (*a, b[1])]
        fixed = [hint(size) for size in (*a, b[1]) if not at.is_counted(size)]
        if not counted[2] and len(fixed) == 2 and min(fixed) >= _WIDE:
            return _on_true_rows(at, a[counted.index(True)], left, right, sums_rows=counted[1])
    return at.g.matmul(at.masked(left, a, [len(a) - 1]), at.masked(right, b, [len(b) - 2]))


def _on_true_rows(
    at: Capacities, rows: int, left: Value, right: Value, *, sums_rows: bool
) -> Value:
    """The true rows are one group, so a back end may leave the others out."""
    g, shape = at.g, (left.shape[0], right.shape[1])
    end = g.reshape(g.clamp(at.value(rows), 0, at.capacity(rows)), [1])
    if sums_rows:
        operands = [g.transpose(left, (1, 0)), right, end]
        return g.reshape(g.op("GroupedWeightGrad", operands, (1, *shape)), shape)
    transposed = right.made_by("Transpose")
    weights = g.unsqueeze(transposed.inputs[0] if transposed else right, 0)
    return g.op("GroupedMatMul", [left, weights, end], shape, transposed=int(bool(transposed)))


def _at_capacity(at: Capacities, node: Node, *inputs: Value) -> Sequence[Value]:
    results = (TensorType(x.dtype, at.shape(x.shape)) for x in node.outputs)
    return at.g.emit(node.op, inputs, results, **node.attrs)


_rule("Identity", *GROUPED)(_at_capacity)


@_rule("Conv", "ConvTranspose", "ConvWeightGrad")
def _convolution(at: Capacities, node: Node, *inputs: Value) -> Sequence[Value] | None:
    """Only the batch may be counted."""
    shapes = [x.shape for x in node.inputs]
    if at.is_counted((shapes[0][1:], shapes[1][1:], node.output.shape[1:], *node.attrs.values())):
        return None
    if node.op == "ConvWeightGrad":
        inputs = tuple(at.masked(x, shape, [0]) for x, shape in zip(inputs, shapes, strict=True))
    elif at.is_counted(shapes[1]):
        return None
    return _at_capacity(at, node, *inputs)


@_rule("Softmax", "LogSoftmax")
def _softmax(at: Capacities, node: Node, x: Value) -> Sequence[Value]:
    axis = node.attrs["axis"] % x.rank
    return _at_capacity(at, node, at.masked(x, node.output.shape, [axis], -math.inf))


@_rule("CumSum")
def _cumulative_sum(at: Capacities, node: Node, x: Value, axis: Value) -> Sequence[Value]:
    return _at_capacity(at, node, at.masked(x, node.output.shape, range(x.rank)), axis)


@_rule("TopK")
def _top(at: Capacities, node: Node, keys: Value, _count: Value) -> Sequence[Value] | None:
    """Ties keep their order, so a true entry comes before any filler that equals it."""
    axis, fill = node.attrs["axis"], neutral("Max" if node.attrs["largest"] else "Min", keys.dtype)
    count = at.capacity(node.output.shape[axis])
    if count > keys.shape[axis]:
        return None
    keys = at.masked(keys, node.inputs[0].shape, [axis], fill)
    return _at_capacity(at, node, keys, at.g.full((1,), count, torch.int64))


@_rule("Scan")
def _scan(at: Capacities, node: Node, *inputs: Value) -> Sequence[Value] | None:
    if at.is_counted(Scan.of(node).steps):
        return None
    return at.within_loop(Scan.of(node, inputs)).emit(at.g)
