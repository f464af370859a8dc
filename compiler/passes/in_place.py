"""Makes writing state in place safe. ONNX Runtime cannot see that an output is also an input.

Sessions run their nodes in the order given here, with every optimization off. A slot's writer is
elementwise or a scatter onto the old content, nothing reads its result, and it runs after every
other reader of that content.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.ir.opset import POINTWISE, source_of

T = TypeVar("T")


def overwritten(graph: Graph) -> dict[str, Value]:
    """For each output that shares its memory with an input, that input."""
    shared = (port for port in graph.outputs if port.removeprefix(NEXT) in graph.inputs)
    return {port: graph.inputs[port.removeprefix(NEXT)] for port in shared}


def memory_of(value: Value) -> Value:
    """The value whose memory `value` uses: ONNX Runtime's Reshape is a view of its input."""
    while node := value.made_by("Reshape"):
        value = node.inputs[0]
    return value


def scattered_onto(node: Node) -> Value | None:
    """The memory that a scatter starts from. If its result goes there too, it copies nothing."""
    is_scatter = node.op in ("IndexAdd", "IndexCopy", "ScatterElements")
    operand = 0 if is_scatter else node.attrs.get("scatters_onto")
    return None if operand is None else memory_of(node.inputs[operand])


def scatters_in_place(graph: Graph) -> set[Node]:
    """The scatters that write just their own elements of a slot. It must follow `own_outputs`."""
    writers = ((graph.outputs[port].node, old) for port, old in overwritten(graph).items())
    return {node for node, old in writers if node and scattered_onto(node) is old}


def place_writers(
    steps: Sequence[T],
    reads: Callable[[T], Iterable[Value]],
    makes: Callable[[T], Iterable[Value]],
    writes: dict[T, Value],
) -> list[T]:
    """Reorder the steps, so that one that `writes` an input follows every other reader of it.

    It runs as soon as those readers, and the steps that make its operands, have run.
    """
    others = [(i, step) for i, step in enumerate(steps) if step not in writes]
    last_read = {value: i for i, step in others for value in reads(step)}
    made = {value: i for i, step in others for value in makes(step)}

    def rank(i: int) -> tuple[int, bool]:
        step = steps[i]
        if step not in writes:
            return i, False
        return max(
            last_read.get(writes[step], -1), *(made.get(x, -1) for x in reads(step)), -1
        ), True

    return [steps[i] for i in sorted(range(len(steps)), key=rank)]


def own_outputs(graph: Graph, *, copy_state: bool = False) -> Graph:
    """Afterwards each output has a node of its own, and state is written in place safely.

    An output may lose its shape: ports are bound by address, so a last Reshape is only a copy.
    With `copy_state`, every write in place is a plain copy, which fusion then removes.
    """
    g = Builder()
    graph = graph.pruned({port: memory_of(value) for port, value in graph.outputs.items()})
    shared, users = overwritten(graph), graph.users()
    at_risk = set(shared.values())
    outputs: dict[str, Value] = {}
    listed = Counter(graph.outputs.values())
    taken: set[Value] = set()
    for port, value in graph.outputs.items():
        node = value.node
        reusable = node is not None and node.op != "Constant" and value not in taken
        if node is not None and port in shared:
            others = (at_risk & set(map(memory_of, node.inputs))) - {shared[port]}
            reshaped = any(
                memory_of(x) is shared[port] and x.numel != value.numel for x in node.inputs
            )
            if scattered_onto(node) is shared[port]:
                reusable &= sum(source_of(x) in at_risk for x in node.inputs) == 1
            else:
                reusable &= node.op in POINTWISE and not (copy_state or reshaped)
            reusable &= not (users[value] or others)
            reusable &= listed[value] == 1
        if not reusable:
            g.origin = node.origin if node else g.origin
            if value in at_risk and port in shared:
                value = g.op("Concat", [g.reshape(value, [-1])], [value.numel], axis=0)
            value = g.op("Identity", [value], value.shape, port=port)
        taken.add(value)
        outputs[port] = value
    nodes = [*graph.nodes, *g.finish(outputs).nodes]
    writes = {node: old for port, old in shared.items() if (node := outputs[port].node)}

    def reads(node: Node) -> Iterable[Value]:
        return (*node.inputs, *map(memory_of, node.inputs))

    return Graph(graph.inputs, place_writers(nodes, reads, lambda n: n.outputs, writes), outputs)
