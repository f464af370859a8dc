"""Counts the memory that a finished program needs, and refuses one that cannot fit."""

from poptorch_like.compiler.passes.in_place import memory_of
from poptorch_like.ops.ir import Graph, Node, Value
from poptorch_like.ops.ir.scan import Scan
from poptorch_like.ops.ir.size import hint
from poptorch_like.options.errors import RecoverableError


def peak_bytes(graph: Graph) -> int:
    """The most memory that the graph's own tensors hold at once."""
    live: set[Value] = set()
    ports = {*graph.inputs.values(), *graph.outputs.values()}
    held = peak = 0
    for node in reversed(graph.nodes):
        if node.op != "Reshape":
            needed = {*map(memory_of, node.inputs), *node.outputs} - live - ports
            live |= needed
            held += sum(value.nbytes for value in needed)
            peak = max(peak, held + _bytes_inside(node), key=hint)
            held -= sum(value.nbytes for value in node.outputs if value in live)
            live.difference_update(node.outputs)
    return peak


def _bytes_inside(node: Node) -> int:
    """What a loop or a branch holds while it runs, beside its operands and its results."""
    in_body = max(map(peak_bytes, node.bodies.values()), key=hint, default=0)
    carried = Scan.of(node).carried if node.op == "Scan" else ()
    # ONNX Runtime passes each carried value from step to step through two buffers.
    return in_body + 2 * sum(value.nbytes for value in carried)


def require_room(graph: Graph, capacity: int) -> None:
    """Refuse a program whose results and own tensors exceed `capacity` bytes."""
    needed = hint(peak_bytes(graph) + sum(value.nbytes for value in graph.outputs.values()))
    if needed <= capacity:
        return
    node = max((node for node in graph.all_nodes() if node.op != "Reshape"), key=_written_bytes)
    operator = node.attrs.get("work", node.op.rpartition("::")[2]).replace("Gemm", "MatMul")
    where = " in the backward pass" if node.origin.backward else ""
    raise RecoverableError(
        f"The model needs {needed / 2**30:,.1f} GiB of memory, but the device has "
        f"{capacity / 2**30:,.1f} GiB. The largest part, {_written_bytes(node) / 2**30:,.1f} GiB, "
        f"is for the result of {operator}{where}.",
        node.origin.source,
        "Check the shapes on this line, or try a smaller micro-batch with gradientAccumulation.",
    )


def _written_bytes(node: Node) -> int:
    return sum(hint(value.nbytes) for value in node.outputs)
