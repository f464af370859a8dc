"""Rewrites matmuls and convolutions into the forms that ONNX Runtime's kernels run fastest."""

import math

import torch

from poptorch_like.compiler.passes.in_place import memory_of
from poptorch_like.compiler.passes.manager import rewritten, sole_users
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.opset import OpClass, ops_of


def widened(g: Builder, x: Value) -> Value:
    """`x` in float32. The cast comes before any transpose, so that a matmul reads that in place."""
    node = x.node
    if x.dtype == torch.float32 or node is None or not memory_of(x).made_by("Transpose"):
        return g.cast(x, torch.float32)
    source = widened(g, node.inputs[0])
    return g.reshape(source, x.shape) if node.op == "Reshape" else g.transpose(source, **node.attrs)


def keep_sums(graph: Graph) -> Graph:
    """Afterwards a half matmul or convolution whose sums are wanted unrounded is in float32."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        source = inputs[0].node
        if source is None or source.op not in ops_of(OpClass.MATMUL, OpClass.CONVOLUTION):
            return g.cast(inputs[0], torch.float32)
        operands = [widened(g, x) for x in source.inputs]
        return g.op(source.op, operands, node.output.shape, **source.attrs)

    return rewritten(graph, {"Unrounded"}, rewrite)


def round_sums(graph: Graph) -> Graph:
    """Afterwards each half matmul or convolution is rounded, as a library's kernel returns it."""
    return rewritten(graph, {"Unrounded"}, lambda g, node, x: g.cast(x[0], torch.float32))


def transposed_as_plain(graph: Graph) -> Graph:
    """Afterwards a ConvTranspose of stride 1 is a Conv with flipped weights, which is faster."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        if set(node.attrs["strides"]) != {1}:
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

    return rewritten(graph, {"ConvTranspose"}, rewrite)


def _matrix(g: Builder, x: Value) -> tuple[Value, int]:
    """A matrix as it lies in memory, and whether `x` is its transpose."""
    rows, columns = x.shape[-2:]
    source = node.inputs[0] if (node := x.made_by("Reshape")) else x
    if node := source.made_by("Transpose"):
        shape, perm = node.inputs[0].shape, node.attrs["perm"]
        moved = [axis for axis in perm if shape[axis] != 1]
        split = moved.index(min(moved))
        first = math.prod(shape[axis] for axis in moved[:split])
        if moved[split:] + moved[:split] == sorted(moved) and first == rows:
            return g.reshape(node.inputs[0], (columns, rows)), 1
    return g.reshape(x, (rows, columns)), 0


def fold_transposes(graph: Graph) -> Graph:
    """Afterwards a matmul of two float matrices is a Gemm that transposes its own operands."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        out = node.output
        is_plain = out.numel == out.shape[-1] * out.shape[-2]
        if not is_plain or not out.dtype.is_floating_point:
            return None
        (a, trans_a), (b, trans_b) = _matrix(g, inputs[0]), _matrix(g, inputs[1])
        result = g.op("Gemm", [a, b], out.shape[-2:], transA=trans_a, transB=trans_b)
        return g.reshape(result, out.shape)

    return rewritten(graph, {"MatMul"}, rewrite)


def swap_last(g: Builder, x: Value) -> Value:
    return g.move_axis(x, x.rank - 1, x.rank - 2)


def _swaps_last(node: Node) -> bool:
    rank = node.output.rank
    return node.op == "Transpose" and node.attrs["perm"][-1] == rank - 2


def transpose_matmuls(graph: Graph) -> Graph:
    """Afterwards a matmul whose result is only read transposed computes that transpose."""
    sole = sole_users(graph)

    def is_read_transposed(result: Value) -> bool:
        user = sole.get(result)
        while (
            user and user.op in ("Reshape", "Mul") and user.output.shape[-2:] == result.shape[-2:]
        ):
            if any(x.numel != 1 for x in user.inputs[1:]):
                break
            user = sole.get(user.output)
        return user is not None and _swaps_last(user)

    chosen = {n for n in graph.nodes if n.op == "MatMul" and is_read_transposed(n.output)}

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        if node not in chosen:
            return None
        return swap_last(g, g.matmul(swap_last(g, inputs[1]), swap_last(g, inputs[0])))

    return rewritten(graph, {node.op for node in chosen}, rewrite)
