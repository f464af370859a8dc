"""Computes a large softmax, with the matmuls around it, in blocks of rows.

Attention's scores and an output layer's logits are far larger than what leads to them and what
follows from them. In a loop over blocks of their rows, they never exist in full. A later loop that
needs them, as attention's backward pass does, computes them again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from poptorch_like.compiler.passes.rows import Rows, contracted_rows, operand_rows, result_rows
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.opset import POINTWISE, VIEWS
from poptorch_like.ops.ir.scan import CARRIED, OUTER, SLICE, Scan, result_ports
from poptorch_like.ops.ir.size import ceiling_divide, divides, hint
from poptorch_like.ops.registry import compute_type

_WIDE = 8
"""A matmul's result is wide if its rows are this many times as long as its left operand's."""
_LEAST_MATRIX, _LEAST_BLOCK, _LEAST_STEPS = 2**20, 128, 4
_SOFTMAXES = {"Softmax", "LogSoftmax", "Exp"}


@dataclass(eq=False)
class _Region:
    """The wide values that follow from some matmuls, and the nodes that make them narrow again."""

    matmul: Node
    wide: dict[Value, Rows] = field(default_factory=dict)
    ends: dict[Node, Rows | None] = field(default_factory=dict)
    """The rows of each one's result, or None if it sums over them."""
    is_closed: bool = True
    """Whether nothing needs a wide value whole."""

    @property
    def block(self) -> int:
        """As many rows as the matmul is deep, so that summing a weight's gradient costs little."""
        rows, depth = map(hint, self.matmul.inputs[0].shape[-2:])
        return max(min(depth, rows // 8) // 64 * 64, _LEAST_BLOCK)

    def saves_memory(self) -> bool:
        """A loop holds a block of the wide values, and several copies of each sum.

        Without it, two wide values exist at once: the softmax and its gradient.
        """
        sums = sum(node.output.numel_hint for node, rows in self.ends.items() if rows is None)
        whole, count = self.matmul.output.numel_hint, hint(self.matmul.output.shape[-2])
        return count >= _LEAST_STEPS * self.block and whole >= 3 * sums


class _Block(NamedTuple):
    """What a step needs of a value: a block of these rows, or without them all of it."""

    value: Value
    rows: Rows | None


@dataclass(eq=False)
class _Loop:
    region: _Region
    ends: list[Node] = field(default_factory=list)
    operands: dict[_Block, Sequence[_Block] | None] = field(default_factory=dict)
    """In running order, all that a step needs, and what from. None stands for a value outside."""
    waits_for: set["_Loop"] = field(default_factory=set)

    @property
    def inputs(self) -> list[Value]:
        return [block.value for block, operands in self.operands.items() if operands is None]


def softmax_in_blocks(graph: Graph, least_elements: int, joins_passes: bool = True) -> Graph:
    """Afterwards no softmax of so many elements exists in full, unless something needs it whole.

    With `joins_passes`, one loop may do work of both the forward and the backward pass.
    """
    regions = [
        region
        for region in _regions(graph, least_elements)
        if region.is_closed and region.saves_memory()
        if any(x.node and x.node.op in _SOFTMAXES for x in region.wide)
    ]
    if not regions:
        return graph
    loops = _loops(graph, regions, joins_passes)
    g = Builder()
    new = {value: g.input(name, value.dtype, value.shape) for name, value in graph.inputs.items()}
    wide = {value for region in regions for value in region.wide}
    pending = [node for node in reversed(graph.nodes) if node.output not in wide]
    while pending:
        node = pending.pop()
        if node.output in new:
            continue
        # A loop runs where its first result is due, so what its later ones read moves up.
        inputs = loops[node].inputs if node in loops else node.inputs
        if missing := [x.node for x in inputs if x.node and x not in new]:
            pending += [node, *reversed(missing)]
            continue
        g.origin = node.origin
        if node in loops:
            new.update(_emit(g, loops[node], new))
        else:
            new.update(zip(node.outputs, g.copy(node, [new[x] for x in inputs]), strict=True))
    return g.finish({port: new[value] for port, value in graph.outputs.items()})


def _is_wide_matmul(node: Node, least_elements: int) -> bool:
    if node.op != "MatMul" or node.output.numel_hint < least_elements:
        return False
    rows, columns = map(hint, node.output.shape[-2:])
    return rows * columns >= _LEAST_MATRIX and columns >= _WIDE * hint(node.inputs[0].shape[-1])


def _regions(graph: Graph, least_elements: int) -> list[_Region]:
    owners: dict[Value, _Region] = {}
    for node in graph.nodes:
        found = list(dict.fromkeys(owners[x] for x in node.inputs if x in owners))
        if not found:
            if _is_wide_matmul(node, least_elements):
                rows = Rows.along(node.output, node.output.rank - 2)
                owners[node.output] = _Region(node, {node.output: rows})
            continue
        region, *others = found
        for other in others:
            region.wide |= other.wide
            region.ends |= other.ends
            region.is_closed &= other.is_closed
            owners.update(dict.fromkeys(other.wide, region))
        given = {i: region.wide[x] for i, x in enumerate(node.inputs) if x in region.wide}
        widest = max(node.inputs[i].numel_hint for i in given)
        if own := result_rows(node, given):
            if node.output.numel_hint * _WIDE > widest:
                owners[node.output], region.wide[node.output] = region, own
            else:
                region.ends[node] = own
        elif contracted_rows(node, given):
            region.ends[node] = None
        else:
            region.is_closed = False
    for value in owners.keys() & set(graph.outputs.values()):
        owners[value].is_closed = False
    return list(dict.fromkeys(owners.values()))


def _loops(graph: Graph, regions: Sequence[_Region], joins_passes: bool) -> dict[Node, _Loop]:
    """The loop of each end. It joins its region's latest loop unless it must wait for that."""
    region_of = {node: region for region in regions for node in region.ends}
    loops: dict[Node, _Loop] = {}
    latest: dict[_Region, _Loop] = {}
    after: dict[Value, frozenset[_Loop]] = dict.fromkeys(graph.inputs.values(), frozenset())
    for node in graph.nodes:
        upstream = frozenset[_Loop]().union(*(after[x] for x in node.inputs))
        if region := region_of.get(node):
            loop = latest.get(region)
            may_join = loop and (
                joins_passes or loop.ends[0].origin.backward == node.origin.backward
            )
            if not (loop and may_join and _add(loop, node, after)):
                loop = latest[region] = _Loop(region)
                _add(loop, node, after)
            loops[node], upstream = loop, upstream | {loop}
        after.update(dict.fromkeys(node.outputs, upstream))
    return loops


def _add(loop: _Loop, end: Node, after: dict[Value, frozenset[_Loop]]) -> bool:
    """Have the loop compute `end` too, unless that needs a value of its own whole."""
    region, added = loop.region, dict[_Block, Sequence[_Block] | None]()
    long_row = hint(region.matmul.output.shape[-1]) // 2

    def operands_of(value: Value, rows: Rows | None) -> list[_Block] | None:
        node = value.node
        if node is None or rows is None:
            is_view = node is not None and (node.op in VIEWS or value.number is not None)
            return [_Block(x, None) for x in node.inputs] if node and is_view else None
        is_cheap = node.op in POINTWISE or node.op == "Range"
        is_large = value.numel_hint >= hint(rows.size) * long_row  # A mask, say.
        is_own = value in region.wide or node in loop.ends or node is end
        if not (is_own or node.op in VIEWS or (is_cheap and (is_large or loop in after[value]))):
            return None
        found = operand_rows(node, rows)
        return None if found is None else list(map(_Block, node.inputs, found))

    if rows := region.ends[end]:
        pending = [_Block(end.output, rows)]
    else:
        pending = _summed_operands(region, end)
    while pending:
        block = pending.pop()
        if block not in added and block not in loop.operands:
            operands = operands_of(*block)
            if missing := [x for x in operands or () if x not in added and x not in loop.operands]:
                pending += [block, *missing]
            else:
                added[block] = operands
    outside = [block.value for block, operands in added.items() if operands is None]
    waits_for = set[_Loop]().union(*map(after.__getitem__, outside))
    if loop.ends and (loop in _upstream(waits_for) or region.wide.keys() & outside):
        return False
    loop.ends.append(end)
    loop.operands |= added
    loop.waits_for |= waits_for
    return True


def _upstream(loops: set[_Loop]) -> set[_Loop]:
    """These loops, and all that they wait for."""
    found = set[_Loop]()
    while loops:
        found |= loops
        loops = {other for loop in loops for other in loop.waits_for} - found
    return found


def _summed_operands(region: _Region, node: Node) -> list[_Block]:
    given = {i: region.wide[x] for i, x in enumerate(node.inputs) if x in region.wide}
    return list(map(_Block, node.inputs, contracted_rows(node, given) or ()))


def _emit(g: Builder, loop: _Loop, outside: dict[Value, Value]) -> Iterator[tuple[Value, Value]]:
    """Add the loop to `g`. Yields each old result with its new one."""
    region, body = loop.region, Builder()
    count, size = region.matmul.output.shape[-2], region.block
    steps = ceiling_divide(count, size)
    is_even = divides(size, count)
    numbers = body.input(f"{SLICE}0", torch.int64, (size,))
    # The last block is filled up with copies of the last row, which no sum may count.
    index = numbers if is_even else body.apply("Min", numbers, count - 1)
    outer = list(dict.fromkeys(loop.inputs))
    blocks: dict[_Block, Value] = {}

    def computed(node: Node, inputs: list[Value], shape: Sequence[int]) -> Value:
        body.origin = node.origin._replace(backward=g.origin.backward)
        resized = Node(node.op, inputs, node.attrs, body.origin)
        resized.outputs = (Value(body, node.output.dtype, tuple(shape), resized),)
        return body.copy(resized, inputs)[0]

    for block, operands in loop.operands.items():
        (value, rows), node = block, block.value.node
        shape = rows.block_shape(value, size) if rows else value.shape
        if node is None or operands is None:
            x = body.input(f"{OUTER}{outer.index(value)}", value.dtype, value.shape)
            x = body.gather(body.reshape(x, rows.split(value)), index, 1) if rows else x
        elif node.op == "Range" and rows:
            before, _, length = rows.split(value)
            row = body.iota(before, value.dtype, 1) * count + body.cast(index, value.dtype)
            x = body.unsqueeze(row, 2) * length + body.iota(length, value.dtype)
        else:
            x = computed(node, [blocks[each] for each in operands], shape)
        blocks[block] = body.reshape(x, shape)

    def counted(block: _Block) -> Value:
        x, (value, rows) = blocks[block], block
        if is_even or rows is None:
            return x
        before, _, length = rows.split(value)
        kept = body.where(
            body.unsqueeze(numbers < count, 1), body.reshape(x, (before, size, length)), 0
        )
        return body.reshape(kept, x.shape)

    summed = [node for node in loop.ends if region.ends[node] is None]
    stacked = [_Block(node.output, rows) for node in loop.ends if (rows := region.ends[node])]
    totals = []
    for i, node in enumerate(summed):
        out = node.output
        part = computed(node, list(map(counted, _summed_operands(region, node))), out.shape)
        dtype = compute_type(out.dtype)
        totals.append(body.input(f"{CARRIED}{i}", dtype, out.shape) + body.cast(part, dtype))
    results = Scan(
        body.finish(result_ports([*totals, *map(blocks.__getitem__, stacked)])),
        [g.full(x.shape, 0, x.dtype) for x in totals],
        [g.reshape(g.iota(steps * size), (steps, size))],
        [outside[x] for x in outer],
        reverse=False,
    ).emit(g)
    for node, total in zip(summed, results, strict=False):
        yield node.output, g.cast(total, node.output.dtype)
    for (value, rows), parts in zip(stacked, results[len(summed) :], strict=True):
        assert rows is not None
        before, _, length = rows.split(value)
        joined = g.move_axis(g.reshape(parts, (steps, before, size * length)), 0, 1)
        joined = g.reshape(joined, (before, steps * size, length))
        yield value, g.reshape(g.slice(joined, 1, 0, count), value.shape)
