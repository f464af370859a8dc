"""What the tuning passes share."""

from collections.abc import Callable, Container

from poptorch_like.ops.ir import Builder, Graph, Node, Value

Rule = Callable[[Builder, Node, list[Value]], Value | None]


def run_passes(graph: Graph, *passes: Callable[[Graph], Graph]) -> Graph:
    """Apply each pass to the result of the one before. The graphs between are freed at once."""
    first = graph
    for apply in passes:
        before, graph = graph, apply(graph)
        if before is not first and before is not graph and before.nodes:
            before.nodes[0].output.g.discard()
    return graph


def rewritten(graph: Graph, ops: Container[str], rule: Rule) -> Graph:
    """The graph with `rule` applied to its nodes of these ops. Without any, it is not copied."""
    if not any(node.op in ops for node in graph.nodes):
        return graph
    return Builder().rebuild(graph, lambda g, n, x: rule(g, n, x) if n.op in ops else None)


def sole_users(graph: Graph) -> dict[Value, Node]:
    """The one reader of each value that has just one, and is no output."""
    outputs = set(graph.outputs.values())
    users = graph.users().items()
    return {value: nodes[0] for value, nodes in users if len(nodes) == 1 and value not in outputs}
