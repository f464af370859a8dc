"""The passes that prepare a graph for the kernel generator, in order."""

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
    writes,
)
from poptorch_like.ops.ir import Builder, Graph, Node, Value


def fusible_form(graph: Graph, lanes: int) -> Graph:
    """The graph in the forms from which the best kernels come."""
    graph = attention.forget_scores(products.transposed_as_plain(graph))
    graph = Builder().rebuild(products.turn_products(sums.join_sums(graph)), _opened)
    graph = layout.keep_layouts(legalize.expand_composites(graph, fusible))
    graph = Builder().rebuild(graph, reductions.reshape_reduction)
    graph = products.fold_transposes(panels.choose_products(graph, lanes))
    return writes.own_outputs(legalize.legalize(graph, "cpu", fusible), copy_state=True)


def _opened(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
    form = reductions.open_softmax if "Softmax" in node.op else convolutions.as_products
    return form(g, node, inputs)
