"""The passes that prepare a graph for the kernel generator, in order."""

import torch

from poptorch_like.compiler.kernels.coverage import fusible
from poptorch_like.compiler.tuning import (
    attention,
    convolutions,
    layout,
    legalize,
    panels,
    products,
    reductions,
    sums,
)
from poptorch_like.compiler.tuning.passes import rewritten
from poptorch_like.ops.ir import Graph, Node
from poptorch_like.ops.ir.graph import REDUCTIONS


def fusible_form(graph: Graph, target: panels.Target) -> Graph:
    """The graph in the forms from which the best kernels come."""
    graph = attention.forget_scores(products.transposed_as_plain(graph))
    graph = products.turn_products(sums.join_sums(graph))
    graph = rewritten(graph, ("Softmax", "LogSoftmax"), reductions.open_softmax)
    graph = convolutions.as_products(graph, target.still)
    graph = layout.keep_layouts(legalize.expand_composites(graph, fusible))
    graph = rewritten(graph, REDUCTIONS, reductions.reshape_reduction)
    graph = products.fold_transposes(panels.choose_products(graph, target))
    if not all(map(_is_ready, graph.nodes)):
        graph = legalize.legalize(graph, "cpu", fusible)
    return graph


def _is_ready(node: Node) -> bool:
    is_plain_product = node.op == "Gemm" and node.output.dtype == torch.float32
    return node.op == "Constant" or is_plain_product or fusible(node)
