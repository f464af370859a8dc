"""Prepares loops for a GPU, where ONNX Runtime hands each step the addresses of its entries."""

import math
from collections.abc import Sequence

from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.scan import SLICE, Scan, result_ports
from poptorch_like.ops.ir.size import ceiling_divide, divides

_ALIGNMENT = 16
"""Kernels rely on every tensor starting at a multiple of this many bytes."""


def align_entries(graph: Graph) -> Graph:
    """Afterwards each entry of a loop's sequences and stacked results has an aligned address."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value]:
        scan, inner = Scan.of(node, inputs), Builder()
        count, given = len(scan.carried), {}
        for port, x in scan.body.inputs.items():
            whole = _aligned_type(x) if port.startswith(SLICE) else TensorType.of(x)
            given[port] = _cropped(inner.input(port, *whole), x.shape, 0)
        results = list(inner.inline(scan.body, given).values())
        results[count:] = [_padded(x, 0) for x in results[count:]]
        body = inner.finish(result_ports(results))
        sequences = [_padded(x, 1) for x in scan.sequences]
        outputs = scan._replace(body=body, sequences=sequences).emit(g)
        return [_cropped(x, old.shape, 1) for x, old in zip(outputs, node.outputs, strict=True)]

    return rewritten(graph, {"Scan"}, rewrite)


def _aligned_type(x: Value, axis: int = 0) -> TensorType:
    """The type of `x` once its axes from `axis` on are padded, as one, to fill whole units."""
    unit, size = _ALIGNMENT // x.dtype.itemsize, math.prod(x.shape[axis:])
    padded = (*x.shape[:axis], ceiling_divide(size, unit) * unit)
    return TensorType(x.dtype, x.shape if divides(unit, size) else padded)


def _padded(x: Value, axis: int) -> Value:
    if (shape := _aligned_type(x, axis).shape) == x.shape:
        return x
    flat = x.g.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return x.g.pad(flat, [(0, 0)] * axis + [(0, shape[-1] - flat.shape[-1])])


def _cropped(x: Value, shape: Sequence[int], axis: int) -> Value:
    if x.shape == shape:
        return x
    return x.g.reshape(x.g.slice(x, axis, 0, math.prod(shape[axis:])), shape)
