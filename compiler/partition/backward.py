"""Splits the joint graph of a region into the programs of its forward and its backward pass."""

from collections.abc import Callable, Container, Mapping

from poptorch_like.compiler import names
from poptorch_like.compiler.executable import BACKWARD, FORWARD, JOINT
from poptorch_like.compiler.partition.splitter import split
from poptorch_like.ops.ir import Graph, Value
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.ir.opset import VIEWS


def split_joint(
    programs: Mapping[str, Graph], materialized: Callable[[Graph], Container[Value]]
) -> dict[str, Graph]:
    """Afterwards no program is joint.

    Forward saves those values for backward that one program of both would have `materialized`, so
    the layouts, and what is computed twice, are those of a whole step.
    """
    if JOINT not in programs:
        return dict(programs)
    graph = programs[JOINT]
    outputs = {port: int(names.is_of_backward(port.removeprefix(NEXT))) for port in graph.outputs}
    early = {value for port, value in graph.outputs.items() if not outputs[port]}
    for node in reversed(graph.nodes):
        if not early.isdisjoint(node.outputs):
            early.update(node.inputs)
    kept = materialized(graph)
    nodes = {
        node: int(early.isdisjoint(node.outputs))
        for node in graph.nodes
        if node.inputs and any(value in kept for value in node.outputs)
    }
    parts = split(graph, nodes, outputs, names.ACTIVATION)
    return {(FORWARD, BACKWARD)[i]: _writing_in_place(part) for i, part in parts.items()}


def all_but_views(graph: Graph) -> set[Value]:
    """What is materialized without generated kernels, or at least is worth saving."""
    return {value for node in graph.nodes if node.op not in VIEWS for value in node.outputs}


def _writing_in_place(graph: Graph) -> Graph:
    """Only now, since `split` would put off a write until backward has read the old content."""
    written, input_ = NEXT + names.WRITTEN, NEXT + names.INPUT
    outputs = {port.replace(written, input_): value for port, value in graph.outputs.items()}
    return Graph(graph.inputs, graph.nodes, outputs)
