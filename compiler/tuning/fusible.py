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
from poptorch_like.compiler.tuning.passes import in_turn
from poptorch_like.ops.ir import Graph, Node


def fusible_form(graph: Graph, target: panels.Target) -> Graph:
    """The graph in the forms from which the best kernels come."""
    return in_turn(
        graph,
        products.transposed_as_plain,
        attention.forget_scores,
        sums.join_sums,
        products.turn_products,
        reductions.open_softmax,
        lambda graph: convolutions.as_products(graph, target.still),
        lambda graph: legalize.expand_composites(graph, fusible),
        layout.keep_layouts,
        reductions.reshape_reductions,
        lambda graph: panels.choose_products(graph, target),
        products.fold_transposes,
        _legalize_the_rest,
    )


def _legalize_the_rest(graph: Graph) -> Graph:
    return graph if all(map(_is_ready, graph.nodes)) else legalize.legalize(graph, "cpu", fusible)


def _is_ready(node: Node) -> bool:
    is_plain_product = node.op == "Gemm" and node.output.dtype == torch.float32
    return node.op == "Constant" or is_plain_product or fusible(node)
