"""Lets a stage hand a value to the next in the order that it already has in memory."""

from collections.abc import Container

from poptorch_like.compiler.passes.in_place import memory_of
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.graph import NEXT


class CrossStageLayout:
    """For the programs of one executable, as they are optimized in running order."""

    def __init__(self, activations: Container[str]) -> None:
        self._activations = activations
        self._left_out: dict[str, Node] = {}
        """For each slot, the transpose that its writer leaves to its readers."""
        self._read: set[str] = set()

    def read_transposed(self, graph: Graph) -> Graph:
        """Afterwards the graph does the transposes that were left to it."""
        self._read.update(graph.inputs)
        if self._left_out.keys().isdisjoint(graph.inputs):
            return graph
        g = Builder()

        def read(slot: str, value: Value) -> Value:
            if (transpose := self._left_out.get(slot)) is None:
                return g.input(slot, value.dtype, value.shape)
            stored = g.input(slot, value.dtype, transpose.inputs[0].shape)
            return g.reshape(g.transpose(stored, transpose.attrs["perm"]), value.shape)

        return g.finish(g.inline(graph, {k: read(k, value) for k, value in graph.inputs.items()}))

    def defer_transposes(self, graph: Graph) -> Graph:
        """Afterwards no value that only later stages read ends in a transpose."""
        transposes = {
            port: transpose
            for port, value in graph.outputs.items()
            if (slot := port.removeprefix(NEXT)) in self._activations and slot not in self._read
            if (transpose := memory_of(value).made_by("Transpose"))
        }
        if not transposes:
            return graph
        self._left_out |= {port.removeprefix(NEXT): node for port, node in transposes.items()}
        outputs = {
            **graph.outputs,
            **{port: node.inputs[0] for port, node in transposes.items()},
        }
        return Builder().rebuild(Graph(graph.inputs, graph.nodes, outputs))
