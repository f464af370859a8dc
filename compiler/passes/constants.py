"""Constant folding: computes what depends on no input, such as a convolution's patch indices."""

from collections.abc import Callable, Container

import onnxruntime as ort
import torch

from poptorch_like.compiler.passes import in_place, legalize
from poptorch_like.ops.aten.foreign import results_of
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.onnx import to_onnx
from poptorch_like.ops.ir.opset import MOVES_DATA, OPS, POINTWISE
from poptorch_like.ops.registry import compute_type

_FOLDED = POINTWISE | MOVES_DATA - {"Strided", "GatherElements", "Identity"} | {"Range"}
_LARGEST, _LARGEST_EXPANDED = 1 << 21, 1 << 14
"""The largest results to fold, in bytes. A constant is held for as long as its session."""


def fold_constants(graph: Graph) -> Graph:
    """Afterwards small values that never change are constants.

    That also keeps on the host the operands that CUDA kernels read there, such as TopK's count.
    """
    known = constant_values(graph, _is_foldable)
    read = [x for node in graph.nodes if node.output not in known for x in node.inputs]
    return _folded(graph, [x for x in read if x in known and not x.made_by("Constant")])


def fold_costly_constants(graph: Graph, costly: Container[str]) -> Graph:
    """Afterwards no `costly` op computes a table that never changes, such as of positions.

    The other constants stay as they are, since a kernel computes those faster than it loads them.
    """
    known = constant_values(graph, _is_foldable)
    results = (node.output for node in graph.nodes if node.op in costly)
    return _folded(graph, [x for x in results if x in known and x.numel > 1])


def _is_static(node: Node) -> bool:
    return node.op in OPS and not node.varies


def _is_foldable(node: Node) -> bool:
    limit = _LARGEST_EXPANDED if node.op == "Expand" else _LARGEST
    folds = node.op in _FOLDED and not node.varies and node.output.nbytes <= limit
    return node.op == "Constant" or folds


def constant_values(graph: Graph, admits: Callable[[Node], bool] = _is_static) -> set[Value]:
    """The values that follow from no input, by way of admitted nodes alone."""
    known: set[Value] = set()
    for node in graph.nodes:
        if known.issuperset(node.inputs) and admits(node):
            known.update(node.outputs)
    return known


def _folded(graph: Graph, values: list[Value]) -> Graph:
    if not (wanted := list(dict.fromkeys(values))):
        return graph
    tensors = dict(zip(wanted, evaluate(graph, wanted), strict=True))

    def rewrite(g: Builder, node: Node, _inputs: list[Value]) -> Value | None:
        if node.output not in tensors:
            return None
        return g.emit("Constant", (), [TensorType.of(node.output)], value=tensors[node.output])[0]

    return Builder().rebuild(graph, rewrite)


def evaluate(graph: Graph, values: list[Value]) -> list[torch.Tensor]:
    """Compute these values of the graph, which depend on no input."""
    g = Builder()
    part = g.rebuild(Graph(graph.inputs, graph.nodes, {f"k{i}": x for i, x in enumerate(values)}))
    # NumPy has no bfloat16.
    part = g.finish({port: g.cast(x, compute_type(x.dtype)) for port, x in part.outputs.items()})
    model = to_onnx(in_place.own_outputs(legalize.legalize(part, legalize.CPU))).SerializeToString()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    tensors = results_of(ort.InferenceSession(model, options, ["CPUExecutionProvider"]), {})
    return [
        tensor.to(value.dtype).reshape(value.shape)
        for tensor, value in zip(tensors, values, strict=True)
    ]
