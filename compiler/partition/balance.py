"""Chooses where to split a model so that its stages take equal time, by a rough cost model."""

import bisect
import itertools
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence

from poptorch_like.ops.ir import Graph, Node
from poptorch_like.ops.ir.attention import ATTENTION, ATTENTION_GRAD, Attention
from poptorch_like.ops.ir.scan import Scan
from poptorch_like.ops.ir.size import hint

_MULTIPLICATIONS_PER_ELEMENT = 24
"""About as many multiply-adds take the time of one element's trip through memory."""
_CONVOLUTIONS = {"Conv": (1, -1), "ConvTranspose": (1, 0), "ConvWeightGrad": (-1, 1)}
"""Where the filters and the narrow map are among a node's inputs and its result."""


def suggest_split(graphs: Iterable[Graph], modules: Container[str], count: int) -> list[str]:
    """The `modules` at which the stages after the first begin; fewer if there are too few."""
    nodes = [node for graph in graphs for node in graph.nodes if node.origin.assignment]
    forward = [node for node in nodes if not node.origin.backward]
    total, uses = Counter[object](), Counter(node.origin[:2] for node in forward)
    for node in nodes:
        total[node.origin[:2]] += _cost(node)
    costs = (total[node.origin[:2]] / uses[node.origin[:2]] for node in forward)
    before = [0.0, *itertools.accumulate(costs)]
    starts = _starts(forward, modules)
    positions = sorted(starts)
    chosen = _balanced([0.0, *(before[i] for i in positions), before[-1]], count)
    return [starts[positions[i - 1]] for i in chosen]


def _cost(node: Node) -> int:
    if node.op in ("Reshape", "Transpose", "Expand", "Constant"):
        return 0
    if node.op == "Scan":
        scan = Scan.of(node)
        return hint(scan.steps) * sum(_cost(each) for each in scan.body.nodes if each.inputs)
    values = (*node.inputs, node.output)
    if node.op == "MatMul":
        multiplications = hint(node.output.numel * node.inputs[0].shape[-1])
    elif node.op in (ATTENTION, ATTENTION_GRAD):
        query, key, *_ = Attention.of(node)
        multiplications = (2 if node.op == ATTENTION else 4) * hint(query.numel * key.shape[2])
    elif node.op in _CONVOLUTIONS:
        filters, narrow = (values[i] for i in _CONVOLUTIONS[node.op])
        multiplications = filters.numel_hint * narrow.numel_hint // hint(narrow.shape[1])
    else:
        return max(value.numel_hint for value in (values[-1:] if node.op == "Gather" else values))
    return node.output.numel_hint + multiplications // _MULTIPLICATIONS_PER_ELEMENT


def _starts(forward: Sequence[Node], modules: Container[str]) -> dict[int, str]:
    """The outermost module that begins at each position, of those that run only once."""
    runs: dict[str, list[int]] = {}
    inside: list[str] = []
    for i, node in enumerate(forward):
        before, inside = inside, list(_ancestors(node.origin.module))
        for path in inside:
            if path in modules and path not in before:
                runs.setdefault(path, []).append(i)
    return {at[0]: path for path, at in reversed(runs.items()) if len(at) == 1 and at[0]}


def _ancestors(path: str) -> Iterator[str]:
    return itertools.accumulate(path.split("."), "{}.{}".format)


def _balanced(marks: Sequence[float], count: int) -> list[int]:
    """The inner marks that split the range into `count` stretches whose longest is the least."""
    count, last = min(count, len(marks) - 1), len(marks) - 1

    def splits(limit: float) -> list[int]:
        found = [0]
        for left in reversed(range(1, count)):
            furthest = bisect.bisect_right(marks, marks[found[-1]] + limit) - 1
            found.append(min(max(furthest, found[-1] + 1), last - left))
        return [*found, last]

    low, high = 0.0, marks[-1]
    for _ in range(50):
        limit = (low + high) / 2
        fits = all(marks[b] - marks[a] <= limit for a, b in itertools.pairwise(splits(limit)))
        low, high = (low, limit) if fits else (limit, high)
    return splits(high)[1:-1]
