"""The IR's loop: ONNX's `Scan`, whose attribute `body` is the graph of one step.

Its operands are the carried values, the sequences, and the outer values that every step reads
whole. Its results are the last carried values, and then what the steps give, stacked. Step `t`
reads and writes entry `t` of the first axis, whichever way the loop runs.

A port of the body has the elements of its operand or result, but it may have another shape.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from poptorch_like.ops.ir.builder import Builder
from poptorch_like.ops.ir.graph import Graph, Node, TensorType, Value

CARRIED, SLICE, OUTER, RESULT = "carried/", "slice/", "outer/", "result/"
"""Each port of a body has one of these names and a number. It may leave an input out."""
OPERAND = "operand/"
"""The inputs of an `If`'s bodies have this name, and the position of their operand."""


class Scan(NamedTuple):
    body: Graph
    carried: Sequence[Value]
    sequences: Sequence[Value]
    """There is at least one, since they give the number of steps."""
    outer: Sequence[Value]
    reverse: bool

    @classmethod
    def of(cls, node: Node, inputs: Sequence[Value] | None = None) -> "Scan":
        """The parts of a node, on these operands in place of its own."""
        x, attrs = inputs or node.inputs, node.attrs
        first, last = attrs["carried"], attrs["carried"] + attrs["sequences"]
        return cls(attrs["body"], x[:first], x[first:last], x[last:], attrs["reverse"])

    @property
    def steps(self) -> int:
        return self.sequences[0].shape[0]

    @property
    def operands(self) -> dict[str, Value]:
        """By the port that reads each."""
        kinds = {CARRIED: self.carried, SLICE: self.sequences, OUTER: self.outer}
        return {f"{kind}{i}": x for kind, values in kinds.items() for i, x in enumerate(values)}

    def emit(self, g: Builder) -> list[Value]:
        """Add the node. The results have the shapes that the body gives them."""
        results = [TensorType.of(x) for x in self.body.outputs.values()]
        for i in range(len(self.carried), len(results)):
            results[i] = results[i]._replace(shape=(self.steps, *results[i].shape))
        counts = {"carried": len(self.carried), "sequences": len(self.sequences)}
        operands = list(self.operands.values())
        return [*g.emit("Scan", operands, results, body=self.body, reverse=self.reverse, **counts)]

    def replacing(self, g: Builder, node: Node) -> list[Value]:
        """Add the node, and give its results the shapes of those of `node`."""
        return [g.reshape(x, y.shape) for x, y in zip(self.emit(g), node.outputs, strict=True)]


def result_ports(values: Iterable[Value]) -> dict[str, Value]:
    return {f"{RESULT}{i}": value for i, value in enumerate(values)}


def with_bodies(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """The graph with `change(body)` for each body of its own nodes."""
    bodies = {body: change(body) for node in graph.nodes for body in node.bodies.values()}
    if all(new is old for old, new in bodies.items()):
        return graph

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value]:
        # The builder's simplifications would drop the copies that give outputs their own nodes.
        if node.op == "Constant":
            return g.copy(node, inputs)
        attrs = {**node.attrs, **{name: bodies[body] for name, body in node.bodies.items()}}
        return g.emit(node.op, inputs, map(TensorType.of, node.outputs), **attrs)

    return Builder().rebuild(graph, rewrite)


def invariant_values(body: Graph) -> set[Value]:
    """The values that are the same in every step. A graph that is no body has only constants."""
    found = {value for port, value in body.inputs.items() if port.startswith(OUTER)}
    for node in body.nodes:
        if found.issuperset(node.inputs):
            found.update(node.outputs)
    return found


def without_unread_results(graph: Graph) -> Graph:
    """Afterwards no loop stacks a result that nothing reads."""
    read = {*graph.outputs.values(), *(value for node in graph.nodes for value in node.inputs)}

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node.op != "Scan":
            return None
        scan = Scan.of(node, inputs)
        pairs = enumerate(zip(node.outputs, scan.body.outputs.values(), strict=True))
        kept = {
            outer: inner for i, (outer, inner) in pairs if i < len(scan.carried) or outer in read
        }
        body = Builder().rebuild(replace(scan.body, outputs=result_ports(kept.values())))
        new = dict(zip(kept, scan._replace(body=body).emit(g), strict=True))
        return [new.get(value, value) for value in node.outputs]

    has_loops = any(node.op == "Scan" for node in graph.nodes)
    return Builder().rebuild(graph, rewrite) if has_loops else graph
