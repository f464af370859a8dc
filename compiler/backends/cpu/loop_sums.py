"""Lets a loop add to a large sum in place, such as an output layer's gradient.

ONNX Runtime keeps four copies of a carried value: the initial one, the final one, and two that the
steps write in turn. So the sum becomes an outer value, which a kernel of the body overwrites. What
is still carried in its place is one unused element, since that kernel needs an output.
"""

from collections.abc import Container, Sequence

from poptorch_like.compiler.passes import in_place
from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.ir.opset import source_of
from poptorch_like.ops.ir.scan import CARRIED, OUTER, RESULT, Scan, result_ports

_LEAST_ELEMENTS = 1 << 18


def own_initial_sums(graph: Graph) -> Graph:
    """Afterwards each large carried value that starts as a constant starts in its own memory."""
    # Only the order of the nodes makes the writes safe. ONNX Runtime may expand a custom op into
    # other nodes, and it runs those last.
    if any("::" in node.op for node in graph.all_nodes()):
        return graph
    numbers = {node: i for i, node in enumerate(graph.nodes) if node.op == "Scan"}

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value]:
        for i, x in enumerate(Scan.of(node, inputs).carried):
            if x.numel_hint >= _LEAST_ELEMENTS and source_of(x).number is not None:
                inputs[i] = g.op("Identity", [x], x.shape, port=f"{CARRIED}{numbers[node]}/{i}")
        return g.copy(node, inputs)

    return rewritten(graph, {"Scan"}, rewrite)


def sums_of(loop: Node, read: Container[Value]) -> list[int]:
    """The positions of the carried values that the loop can overwrite.

    No result stands for such a write, so the loop must have another one that is `read`.
    """
    scan = Scan.of(loop)
    copies = (in_place.memory_of(x).made_by("Identity") for x in scan.carried)
    found = [
        i
        for i, copy in enumerate(copies)
        if copy and copy.attrs.get("port", "").startswith(CARRIED)
        if f"{CARRIED}{i}" in scan.body.inputs
    ]
    return found if any(x in read for i, x in enumerate(loop.outputs) if i not in found) else []


def overwriting_body(scan: Scan, sums: Sequence[int]) -> Graph:
    """The body in which these carried values are further outer values, and are written in place."""
    ports = {i: f"{OUTER}{number}" for number, i in enumerate(sums, start=len(scan.outer))}
    renamed = {f"{CARRIED}{i}": port for i, port in ports.items()}
    renamed |= {f"{RESULT}{i}": NEXT + port for i, port in ports.items()}
    inputs, outputs = (
        {renamed.get(port, port): value for port, value in side.items()}
        for side in (scan.body.inputs, scan.body.outputs)
    )
    return in_place.own_outputs(Graph(inputs, scan.body.nodes, outputs), copy_state=True)


def emit_overwriting(
    g: Builder, scan: Scan, sums: Sequence[int], fused: Graph
) -> tuple[Value, ...]:
    """Add the loop, given its `overwriting_body` with kernels. Each sum is its initial value."""
    carried = [g.scalar(0, x.dtype) if i in sums else x for i, x in enumerate(scan.carried)]
    outer = [*scan.outer, *(scan.carried[i] for i in sums)]
    body = Graph(fused.inputs, fused.nodes, result_ports(fused.outputs.values()))
    results = scan._replace(body=body, carried=carried, outer=outer).emit(g)
    return tuple(scan.carried[i] if i in sums else x for i, x in enumerate(results))
