"""What the tuning passes share."""

import contextlib
import gc
from collections.abc import Callable, Container, Iterable, Iterator

from poptorch_like.ops.ir import Builder, Graph, Node, Value

_MANY_NODES = 2000

Rule = Callable[[Builder, Node, list[Value]], Value | None]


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


@contextlib.contextmanager
def quick_collections(graphs: Iterable[Graph]) -> Iterator[None]:
    """Passes make many objects, and each full garbage collection would walk all of torch's too."""
    is_large = sum(len(graph.nodes) for graph in graphs) > _MANY_NODES
    is_ours = is_large and gc.isenabled() and gc.get_freeze_count() == 0
    if is_ours:
        gc.collect()  # Freezing restarts the collector's counts, so garbage would pile up.
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()
