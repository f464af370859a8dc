"""Moves work between the body of a loop and the graph around it."""

from collections.abc import Sequence

from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.opset import VIEWS
from poptorch_like.ops.ir.scan import OUTER, Scan, invariant_values


def hoist_invariants(graph: Graph) -> Graph:
    """Afterwards what passes have left in a body and no step changes, such as the packing of a
    weight, is done once before the loop."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        scan = Scan.of(node, inputs)
        invariant, body = invariant_values(scan.body), scan.body
        work = (n for n in body.nodes if n.inputs and n.op not in VIEWS)
        wanted = (x for n in work for x in n.outputs if x in invariant)
        ports = {x: f"{OUTER}{i}" for i, x in enumerate(wanted, start=len(scan.outer))}
        if not ports:
            return None
        early = Builder().rebuild(Graph(body.inputs, body.nodes, {k: x for x, k in ports.items()}))
        operands = scan.operands | g.inline(early, scan.operands)
        g.origin = node.origin

        def read(inner: Builder, each: Node, _inputs: list[Value]) -> Sequence[Value] | None:
            if each.output not in ports:
                return None
            return [inner.input(ports[x], *TensorType.of(x)) for x in each.outputs]

        return _with_body(scan, Builder().rebuild(body, read), operands).replacing(g, node)

    return rewritten(graph, {"Scan"}, rewrite)


def _with_body(scan: Scan, body: Graph, operands: dict[str, Value]) -> Scan:
    """The loop with this body, and with only those outer values that it reads."""
    read = [port for port in body.inputs if port.startswith(OUTER)]
    names = {port: f"{OUTER}{i}" for i, port in enumerate(read)}
    inputs = {names.get(port, port): value for port, value in body.inputs.items()}
    outer = [operands[port] for port in read]
    return scan._replace(body=Graph(inputs, body.nodes, body.outputs), outer=outer)
