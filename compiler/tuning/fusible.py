"""The passes that prepare a graph for the kernel generator, in order."""

from collections.abc import Mapping

import torch

from poptorch_like.compiler.kernels.coverage import fusible
from poptorch_like.compiler.tuning import (
    attention,
    convolutions,
    layout,
    legalize,
    panels,
    preparation,
    products,
    reductions,
    sums,
    writes,
)
from poptorch_like.compiler.tuning.handover import Handover
from poptorch_like.compiler.tuning.passes import in_turn
from poptorch_like.ops.ir import Graph, Node


def fusible_forms(programs: Mapping[str, Graph], target: panels.Target) -> dict[str, Graph]:
    """The programs in the forms from which the best kernels come."""
    handover = Handover()
    passes = (
        handover.reading,
        products.transposed_as_plain,
        attention.forget_scores,
        sums.join_sums,
        products.turn_products,
        reductions.open_softmax,
        lambda graph: convolutions.as_products(graph, target.still),
        lambda graph: legalize.expand_composites(graph, fusible),
        layout.keep_layouts,
        handover.writing,
        reductions.reshape_reductions,
        lambda graph: panels.choose_products(graph, target),
        panels.fold_biases,
        products.fold_transposes,
        _legalize_the_rest,
    )
    ready = {name: in_turn(graph, *passes) for name, graph in programs.items()}
    ready = preparation.split_off(ready, target.still)
    return {name: writes.own_outputs(graph, copy_state=True) for name, graph in ready.items()}


def _legalize_the_rest(graph: Graph) -> Graph:
    return graph if all(map(_is_ready, graph.nodes)) else legalize.legalize(graph, "cpu", fusible)


def _is_ready(node: Node) -> bool:
    is_plain_product = node.op == "Gemm" and node.output.dtype == torch.float32
    return node.op == "Constant" or is_plain_product or fusible(node)
