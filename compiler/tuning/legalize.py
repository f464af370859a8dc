"""Rewrites a graph into the standard ops and dtypes for which a provider has right kernels."""

import functools
import json
from collections.abc import Callable, Sequence
from importlib import resources

import torch

from poptorch_like.compiler.tuning.doubles import DOUBLE_FORMS
from poptorch_like.compiler.tuning.mending import mended
from poptorch_like.ops.composites import COMPOSITES
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.graph import PREDICATES
from poptorch_like.ops.registry import HALF_TYPES
from poptorch_like.options.log import warn

# What to compute in where a dtype has no kernel, best first.
_STAND_INS = {
    **dict.fromkeys(HALF_TYPES, (torch.float32,)),
    **dict.fromkeys(
        (torch.bool, torch.uint8, torch.int8, torch.int16),
        (torch.int32, torch.int64, torch.float32),
    ),
    torch.int32: (torch.int64, torch.float64, torch.float32),
    **dict.fromkeys((torch.uint16, torch.uint32), (torch.int64,)),
    torch.int64: (torch.float64, torch.float32),
    torch.float64: (torch.float32,),
}
# The inputs that are indices or conditions, whose dtype is not the op's.
_UNTYPED = {
    "Where": (0,),
    **dict.fromkeys(("Gather", "GatherElements", "ScatterElements", "CumSum", "TopK"), (1,)),
}
_INDICES = {("TopK", 1), ("MaxPool", 1), ("ArgMax", 0), ("ArgMin", 0)}
_MOVES_DATA = {
    "Reshape",
    "Transpose",
    "Expand",
    "Slice",
    "Concat",
    "Gather",
    "GatherElements",
    "Identity",
}


@functools.cache
def kernel_types(provider: str) -> dict[str, frozenset[torch.dtype]]:
    """The dtypes of each op's kernels at opset 21, from ONNX Runtime 1.32's registry."""
    table = json.loads(resources.files(__package__).joinpath("provider_types.json").read_text())
    return {
        op: frozenset(getattr(torch, name) for name in names.split())
        for op, names in table[provider].items()
    }


def expand_composites(graph: Graph, keep: Callable[[Node], bool] = lambda node: False) -> Graph:
    """Afterwards only the composites to `keep` remain."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | Sequence[Value] | None:
        return (
            COMPOSITES[node.op](g, node, inputs)
            if node.op in COMPOSITES and not keep(node)
            else None
        )

    while any(node.op in COMPOSITES and not keep(node) for node in graph.nodes):
        graph = Builder().rebuild(graph, rewrite)
    return graph


def legalize(
    graph: Graph, provider: str, skip: Callable[[Node], bool] = lambda node: False
) -> Graph:
    """Afterwards the provider can run every node but those to `skip`, and gets torch's results."""

    def mend(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        if skip(node):
            return None
        if node.op in DOUBLE_FORMS and node.output.dtype == torch.float64:
            has_kernel = torch.float64 in kernel_types(provider).get(node.op, ())
            return None if has_kernel else DOUBLE_FORMS[node.op](g, node, inputs)
        return mended(g, node, inputs, provider)

    def retype(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        return None if skip(node) else _retyped(g, node, inputs, provider)

    graph = Builder().rebuild(expand_composites(graph, skip), mend)
    return Builder().rebuild(expand_composites(graph, skip), retype)


def _retyped(g: Builder, node: Node, inputs: list[Value], provider: str) -> Sequence[Value] | None:
    typed = [i for i in range(len(inputs)) if i not in _UNTYPED.get(node.op, ())]
    supported = kernel_types(provider).get(node.op)
    if not typed or supported is None or node.op == "Cast":
        return None
    dtype = inputs[typed[0]].dtype
    # The CPU's half kernels are few, and it would drop our roundings along with its own.
    avoided = provider == "cpu" and dtype in HALF_TYPES and node.op not in _MOVES_DATA
    wider = next((other for other in _STAND_INS.get(dtype, ()) if other in supported), None)
    if wider is None or (dtype in supported and not avoided):
        return None
    if wider.itemsize < dtype.itemsize:
        warn(f"The {provider} provider has no {dtype} {node.op}, so it is computed in {wider}.")
    operands = [
        g.cast(x, wider) if i in typed and x.dtype == dtype else x for i, x in enumerate(inputs)
    ]
    kinds = [
        TensorType(
            out.dtype if node.op in PREDICATES or (node.op, i) in _INDICES else wider, out.shape
        )
        for i, out in enumerate(node.outputs)
    ]
    results = g.emit(node.op, operands, kinds, **node.attrs)
    return [g.cast(new, old.dtype) for new, old in zip(results, node.outputs, strict=True)]
