"""Lets a program leave its last op on a slot to the programs that read it, where that op fuses."""

from collections.abc import Callable, Container

from poptorch_like.compiler.passes.in_place import memory_of
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.graph import NEXT


class Deferral:
    """For the programs of one executable, as they are optimized in running order.

    A slot then holds the op's operand, so nothing but these programs may look at the `slots`.
    `can_wait` chooses among the ops; their operand must be no larger than their result.
    """

    def __init__(self, slots: Container[str], can_wait: Callable[[Node], bool]) -> None:
        self._slots, self._can_wait = slots, can_wait
        self._deferred: dict[str, tuple[Node, TensorType, TensorType]] = {}
        """For each slot, the op that is left to its readers, and the types before and after it."""
        self._read: set[str] = set()

    def do_deferred_ops(self, graph: Graph) -> Graph:
        """Afterwards the graph does the ops that were left to it."""
        self._read.update(graph.inputs)
        if self._deferred.keys().isdisjoint(graph.inputs):
            return graph
        g = Builder()

        def read(slot: str, value: Value) -> Value:
            if slot not in self._deferred:
                return g.input(slot, value.dtype, value.shape)
            node, before, after = self._deferred[slot]
            (result,) = g.emit(node.op, [g.input(slot, *before)], [after], **node.attrs)
            return g.reshape(result, value.shape)

        return g.finish(g.inline(graph, {k: read(k, value) for k, value in graph.inputs.items()}))

    def defer_last_ops(self, graph: Graph) -> Graph:
        """Afterwards no value that only later programs read ends in an op that can wait."""
        operands = {}
        for port, value in graph.outputs.items():
            slot, last = port.removeprefix(NEXT), memory_of(value)
            is_for_later = slot in self._slots and slot not in self._read
            if is_for_later and last.node is not None and self._can_wait(last.node):
                (operands[port],) = last.node.inputs
                self._deferred[slot] = last.node, TensorType.of(operands[port]), TensorType.of(last)
        if not operands:
            return graph
        return Builder().rebuild(Graph(graph.inputs, graph.nodes, {**graph.outputs, **operands}))
