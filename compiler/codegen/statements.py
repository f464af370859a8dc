"""Turns a node into statements, each of which is a loop nest with one store."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from poptorch_like.compiler.codegen.body import INLINABLE, Body
from poptorch_like.compiler.codegen.index import (
    Index,
    View,
    broadcasting,
)
from poptorch_like.ops.ir import Node, Value
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.ir.opset import REDUCTIONS

COMBINERS = {"none": None, "add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


class Scatter(NamedTuple):
    """Adds `indices[index_map(i)] * step` to the position that a statement writes."""

    indices: Value
    index_map: View
    size: int
    step: int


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
    own = (1, 0) if node.op in ("IndexAdd", "IndexCopy") else contiguous_strides(source.shape)
    scatter = Scatter(indices, View.of(source.shape, own), out.shape[axis], step)
    combine = COMBINERS[node.attrs.get("reduction", "add" if node.op == "IndexAdd" else "none")]
    return Statement(
        out, source, source.numel, View.of(source.shape, strides), combine, scatter=scatter
    )
