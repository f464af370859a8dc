"""Decides which values a CUDA program keeps in memory. The rest are computed where they are used.

A GPU does dozens of operations in the time that it moves one byte. So a value that a later kernel
needs is computed again there, unless reading what it follows from costs more than keeping it.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch

from poptorch_like.compiler.passes.in_place import memory_of, overwritten
from poptorch_like.ops.ir import Graph, Node, Value
from poptorch_like.ops.ir.opset import GATHERS, POINTWISE, VIEWS, source_of
from poptorch_like.ops.ir.size import hint

MOST_INSTRUCTIONS = 300
"""The most instructions in the expression of one value."""
_DEEPEST = 80
_FEW_PARTS = 4
"""A Concat of up to so many parts is an expression that selects one of them."""
_INSTRUCTION_BYTES = 0.04
"""The traffic that an instruction is worth. Most of it runs while the thread waits for memory."""
_SCALAR_BYTES = 4096
"""What keeping a scalar is worth: its readers may have to wait for a further launch."""
_TRIVIAL, _TRIVIAL_IN_A_ROW = 2, 16
"""The most instructions to repeat for each element that a value is broadcast to, and for each
thread if its lanes share the value."""
_INSTRUCTIONS = {
    **dict.fromkeys((*VIEWS, "Range", "Size"), 0),
    **dict.fromkeys(("Pad", "Concat", *GATHERS), 4),
    **dict.fromkeys(("Div", "Sqrt", "Exp"), 8),
    **dict.fromkeys(("Log", "Tanh", "Erf", "Mod", "Sinh", "Cosh", "Atan", "Asin", "Acos"), 20),
    **dict.fromkeys(("Pow", "Sin", "Cos", "Tan", "Asinh", "Acosh", "Atanh"), 50),
}
"""About how many an op takes, where that is not one."""


def is_inlinable(node: Node) -> bool:
    """Whether the node's result at any one position is an expression of its operands."""
    if node.op == "Concat":
        return len(node.inputs) <= _FEW_PARTS
    return node.op in POINTWISE or node.op in _INSTRUCTIONS


def has_few_equal_parts(node: Node) -> bool:
    """Whether it is a Concat of which one loop nest can write all parts side by side."""
    return node.op == "Concat" and is_inlinable(node) and len({x.numel for x in node.inputs}) == 1


def is_generated(node: Node) -> bool:
    is_known = is_inlinable(node) or node.op in ("RowReduce", "ColumnReduce", "Concat", "Identity")
    return is_known and all(value.numel for value in (*node.inputs, *node.outputs))


def reduces_whole_rows(node: Node) -> bool:
    return node.op == "RowReduce" and node.output.shape[1] == 1


def materialized_values(graph: Graph) -> set[Value]:
    """The values that have a statement or a node of their own."""
    found = {*graph.inputs.values(), *graph.outputs.values()}
    for node in graph.nodes:
        if not (is_generated(node) and is_inlinable(node)):
            found.update(node.outputs)
        # A write in place is a plain copy, so that it reads no state that others overwrite.
        if not is_generated(node) or "port" in node.attrs:
            found.update(map(memory_of, node.inputs))
    found = {value for value in found if value.number is None}
    _limit_repeats(graph, found)
    required = set(found)
    _keep_for_later_kernels(graph, found)
    # A value that was kept first may follow cheaply from one that was kept afterwards.
    for value in (node.output for node in reversed(graph.nodes)):
        if value in found and value not in required:
            found.remove(value)
            choice = _cheapest(value, found, set(), {})
            if choice.kept or sum(choice.costs.values()) > 1.5 * hint(value.nbytes):
                found.add(value)
    return found


def _instructions(node: Node) -> int:
    count = _INSTRUCTIONS.get(node.op, 1)
    return count * 4 if count > 4 and node.output.dtype == torch.float64 else count


def _limit_repeats(graph: Graph, found: set[Value]) -> None:
    """Materialize what a broadcast would compute many times, and split long expressions."""
    work: dict[Value, dict[Hashable, int]] = defaultdict(dict)
    depth: dict[Value, int] = defaultdict(int)
    old_state = set(overwritten(graph).values())
    # Better materialized, however cheap: what the kernel of a reduction can compute from its
    # results, and what would make a large kernel read a counter that a small one overwrites.
    early = {value for value in old_state if value.numel == 1}
    for node in filter(is_generated, graph.nodes):
        out = node.output
        if reduces_whole_rows(node) or any(
            x in early and x.numel == out.numel for x in node.inputs
        ):
            early.add(out)
        if not is_inlinable(node):
            continue
        own: dict[Hashable, int] = {out: _instructions(node)}
        for x in node.inputs:
            source = source_of(x)
            if _is_broadcast(x, node) and source.number is None:
                is_along_rows = x.shape[-1:] in ((), (1,))
                most = _TRIVIAL_IN_A_ROW if is_along_rows else _TRIVIAL
                if source in early or sum(work[x].values()) > most:
                    found.add(source)
            if source not in found:
                in_step = node.op in POINTWISE or node.op == "Reshape"
                own |= work[x] if in_step else {(out, key): n for key, n in work[x].items()}
            depth[out] = max(depth[out], 1 + depth[x] * (x not in found))
        work[out] = own
        if node.op != "Reshape" and (len(own) > MOST_INSTRUCTIONS or depth[out] > _DEEPEST):
            found.add(out)


def _is_broadcast(x: Value, node: Node) -> bool:
    return node.op not in ("Pad", "Concat") and node.output.numel_hint >= 4 * x.numel_hint


def _kernels(graph: Graph, found: set[Value]) -> list[list[Node]]:
    """The generated nodes with materialized results, as they will most likely share kernels.

    Those are the ones over equally many elements that wait for equally many launches.
    """
    launches: dict[Value, int] = defaultdict(int)
    alike: dict[tuple[int, int], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        before = max((launches[x] for x in node.inputs), default=0)
        passes_on = is_inlinable(node) or reduces_whole_rows(node) or node.op == "Constant"
        launches |= dict.fromkeys(node.outputs, before + (not passes_on))
        if is_generated(node) and node.output in found:
            follows_operand = node.op.endswith("Reduce") or has_few_equal_parts(node)
            size = node.inputs[0].numel if follows_operand else node.output.numel
            alike[before, size].append(node)
    return list(alike.values())


def _keep_for_later_kernels(graph: Graph, found: set[Value]) -> None:
    """Where a kernel needs what an earlier one computed, keep the values that cost the least."""
    first_kernel: dict[Value, int] = {}
    for kernel, nodes in enumerate(_kernels(graph, found)):
        at_hand = {node.output for node in nodes}
        wanted, earlier = [x for node in nodes for x in node.inputs], []
        while wanted:
            value = wanted.pop()
            if value in at_hand or value.number is not None:
                continue
            if value not in found and first_kernel.setdefault(value, kernel) != kernel:
                earlier.append(value)
                continue
            at_hand.add(value)
            if value not in found and value.node is not None:
                wanted += value.node.inputs
        for value in dict.fromkeys(earlier):
            choice = _cheapest(value, found, at_hand, {})
            found |= choice.kept
            at_hand |= choice.kept | {key for key in choice.costs if isinstance(key, Value)}


class _Choice(NamedTuple):
    """A way to get a value in a kernel."""

    costs: dict[Hashable, float]
    """In bytes, for each value that is read or computed. Operands may have some in common."""
    kept: frozenset[Value] = frozenset()
    """The values that have to be materialized for it."""


def _cheapest(
    value: Value, found: set[Value], at_hand: set[Value], known: dict[Value, _Choice]
) -> _Choice:
    node = value.node
    if value in at_hand or value.number is not None:
        return _Choice({})
    if value in found or node is None:
        return _Choice({value: hint(value.nbytes)})
    if value not in known:
        costs: dict[Hashable, float] = {
            value: _instructions(node) * _INSTRUCTION_BYTES * value.numel_hint
        }
        kept: frozenset[Value] = frozenset()
        for x in node.inputs:
            choice, share = _cheapest(x, found, at_hand, known), value.numel_hint / x.numel_hint
            parts = choice.costs.items()
            costs |= choice.costs if share >= 1 else {(value, k): n * share for k, n in parts}
            kept |= choice.kept
        keeping = 2 * hint(value.nbytes) if value.numel != 1 else _SCALAR_BYTES
        recomputes = node.op in VIEWS or sum(costs.values()) <= keeping
        known[value] = (
            _Choice(costs, kept) if recomputes else _Choice({value: keeping}, frozenset({value}))
        )
    return known[value]
