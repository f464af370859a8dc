"""Makes an executable's programs ready for one provider on this machine."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from poptorch_like.compiler.executable import Tuned
from poptorch_like.compiler.serialize import to_onnx
from poptorch_like.compiler.tuning import legalize, products, writes
from poptorch_like.ops.ir import Graph, TensorType, Value


def standard_form(graph: Graph, provider: str) -> Graph:
    """The graph in standard ONNX ops that the provider has, safe to run on state in place."""
    graph = legalize.expand_composites(products.transposed_as_plain(graph))
    return writes.own_outputs(legalize.legalize(products.fold_transposes(graph), provider))


def tune(programs: Mapping[str, Graph], provider: str) -> dict[str, Tuned]:
    """`provider` is `"cpu"` or `"cuda"`."""
    return {name: _tuned(name, standard_form(g, provider), None) for name, g in programs.items()}


def _tuned(name: str, graph: Graph, library: Path | None) -> Tuned:
    ops = (node.op.rpartition("::")[2] for node in graph.nodes if node.op != "Constant")
    return Tuned(
        model=to_onnx(graph, name).SerializeToString(),
        inputs={port: TensorType.of(value) for port, value in graph.inputs.items()},
        outputs={port: TensorType.of(value) for port, value in graph.outputs.items()},
        op_counts=dict(Counter(ops).most_common()),
        activation_bytes=_peak_bytes(graph),
        library=library,
    )


def _peak_bytes(graph: Graph) -> int:
    """The most memory that the graph's own tensors hold at once."""
    live: set[Value] = set()
    ports = {*graph.inputs.values(), *graph.outputs.values()}
    held = peak = 0
    for node in reversed(graph.nodes):
        if node.op != "Reshape":
            needed = {*map(writes.memory_of, node.inputs), *node.outputs} - live - ports
            live |= needed
            held += sum(value.nbytes for value in needed)
            peak = max(peak, held)
            held -= sum(value.nbytes for value in node.outputs if value in live)
            live.difference_update(node.outputs)
    return peak
