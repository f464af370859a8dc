"""Acts on `recomputationCheckpoint`, which lowering leaves in the graph as an Identity node."""

from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.scan import without_unread_results


def is_checkpoint(node: Node) -> bool:
    return node.op == "Identity" and node.origin.kept


def recompute(graph: Graph) -> Graph:
    """Afterwards the backward pass of a stage with checkpoints reads only them and the stage's
    inputs. It computes all else again, just before it is needed."""
    stages = {_stage(node) for node in graph.nodes if is_checkpoint(node)}
    if not stages:
        return graph
    g = Builder()
    new = {value: g.input(name, value.dtype, value.shape) for name, value in graph.inputs.items()}
    again: dict[Value, Value] = {}
    order = {node: i for i, node in enumerate(graph.nodes)}

    def is_dropped(value: Value, stage: int | None) -> bool:
        node = value.node
        if node is None or node.origin.backward or is_checkpoint(node):
            return False
        return stage in stages and _stage(node) == stage

    def operands(node: Node) -> list[Value]:
        return [again[x] if is_dropped(x, _stage(node)) else new[x] for x in node.inputs]

    def dropped_ancestors(node: Node) -> list[Node]:
        found, pending = set[Node](), [node]
        while pending:
            missing = (x for x in pending.pop().inputs if x not in again)
            sources = {x.node for x in missing if x.node and is_dropped(x, _stage(node))} - found
            found |= sources
            pending += sources
        return sorted(found, key=order.__getitem__)

    for node in graph.nodes:
        for source in dropped_ancestors(node) if node.origin.backward else ():
            g.origin = source.origin._replace(backward=True, recomputed=True)
            again.update(zip(source.outputs, g.copy(source, operands(source)), strict=True))
        g.origin = node.origin
        inputs = operands(node) if node.origin.backward else [new[x] for x in node.inputs]
        results = inputs if is_checkpoint(node) else g.copy(node, inputs)
        new.update(zip(node.outputs, results, strict=True))
    return without_unread_results(g.finish({port: new[x] for port, x in graph.outputs.items()}))


def _stage(node: Node) -> int | None:
    return node.origin.assignment.stage if node.origin.assignment else None
