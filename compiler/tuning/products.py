"""Better forms for matrix products and convolutions, in ONNX Runtime's own kernels."""

import torch

from poptorch_like.compiler.tuning.layout import LayoutBuilder
from poptorch_like.ops.ir import Builder, Graph, Node, Value


def transposed_as_plain(graph: Graph) -> Graph:
    """Afterwards a ConvTranspose of stride 1 is a Conv with flipped weights, which is faster."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        if node.op != "ConvTranspose" or set(node.attrs["strides"]) != {1}:
            return None
        (x, weight), attrs = inputs, dict(node.attrs)
        (channels, filters, *kernel), groups = weight.shape, attrs["group"]
        axes = zip(kernel, attrs["dilations"], attrs["pads"], strict=False)
        pads = tuple((size - 1) * dilation - padding for size, dilation, padding in axes)
        if min(pads) < 0 or any(attrs.pop("output_padding")):
            return None
        swapped = g.move_axis(g.reshape(weight, (groups, -1, filters, *kernel)), 2, 1)
        swapped = g.reshape(swapped, (groups * filters, channels // groups, *kernel))
        flipped = g.flip(swapped, range(2, weight.rank))
        return g.op("Conv", [x, flipped], node.output.shape, **attrs | {"pads": pads * 2})

    return Builder().rebuild(graph, rewrite)


def _matrix(g: Builder, x: Value) -> tuple[Value, int]:
    """A matrix as it lies in memory, and whether `x` is its transpose."""
    rows, columns = x.shape[-2:]
    source = node.inputs[0] if (node := x.made_by("Reshape")) else x
    if node := source.made_by("Transpose"):
        shape, perm = node.inputs[0].shape, node.attrs["perm"]
        moved = [axis for axis in perm if shape[axis] != 1]
        cut = moved.index(min(moved))
        first = torch.Size(shape[axis] for axis in moved[:cut]).numel()
        if moved[cut:] + moved[:cut] == sorted(moved) and first == rows:
            return g.reshape(node.inputs[0], (columns, rows)), 1
    return g.reshape(x, (rows, columns)), 0


def fold_transposes(graph: Graph) -> Graph:
    """Afterwards a product of two float matrices is a Gemm that transposes its own operands."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        out = node.output
        is_plain = node.op == "MatMul" and out.numel == out.shape[-1] * out.shape[-2]
        if not is_plain or not out.dtype.is_floating_point:
            return None
        (a, turn_a), (b, turn_b) = _matrix(g, inputs[0]), _matrix(g, inputs[1])
        product = g.op("Gemm", [a, b], out.shape[-2:], transA=turn_a, transB=turn_b)
        return g.reshape(product, out.shape)

    return Builder().rebuild(graph, rewrite)


def join_summed_products(graph: Graph) -> Graph:
    """Afterwards a sum of thin products, such as an RNN's weight gradient, is one product."""
    users = graph.users()
    outputs = set(graph.outputs.values())
    terms: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        if node.op == "MatMul" and node.inputs[0].shape[-1] < min(node.output.shape[-2:]):
            terms[node.output] = [node]
        elif node.op == "Add" and all(
            x in terms and x.shape == node.output.shape and len(users[x]) == 1 and x not in outputs
            for x in node.inputs
        ):
            terms[node.output] = terms.pop(node.inputs[0]) + terms.pop(node.inputs[1])
    operands: dict[Node, list[Value]] = {}

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        operands[node] = inputs
        if len(terms.get(node.output, ())) < 3:
            return None
        lefts, rights = zip(*(operands[term] for term in terms[node.output]), strict=True)
        rank = node.output.rank
        return g.matmul(g.concat(lefts, rank - 1), g.concat(rights, rank - 2))

    return LayoutBuilder().rebuild(graph, rewrite)
