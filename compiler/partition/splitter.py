"""Splits one graph into parts that run in order and hand values on through slots."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.graph import NEXT


def split(
    graph: Graph, nodes: Mapping[Node, int], outputs: Mapping[str, int], prefix: str
) -> dict[int, Graph]:
    """The parts by number. Run in that order, they write what `graph` does.

    `nodes` and `outputs` give each its part, which may not come before that of an operand. A node
    that has none is repeated in every part that needs it. A value that goes from one part to
    another is a port named `prefix` and a number.
    """
    needs = _settled(graph, nodes, dict(outputs))
    crossing = (
        value for node in nodes for value in node.outputs if needs.values[value] - {nodes[node]}
    )
    slots = {value: f"{prefix}{i}" for i, value in enumerate(crossing)}
    parts = sorted({*needs.outputs.values(), *(nodes[v.node] for v in slots if v.node)})
    return {part: _part(graph, part, needs, slots) for part in parts}


class _Needs(NamedTuple):
    values: dict[Value, set[int]]
    """The parts that read or return each value."""
    nodes: dict[Node, set[int]]
    """The parts that run each node."""
    outputs: dict[str, int]


def _settled(graph: Graph, nodes: Mapping[Node, int], outputs: dict[str, int]) -> _Needs:
    """Afterwards no part overwrites an input that a later one reads."""
    while True:
        needs = _needs(graph, nodes, outputs)
        late = {
            NEXT + slot: last
            for slot, value in graph.inputs.items()
            if NEXT + slot in outputs
            and (last := max(needs.values[value], default=0)) > outputs[NEXT + slot]
        }
        if not late:
            return needs
        outputs |= late


def _needs(graph: Graph, nodes: Mapping[Node, int], outputs: dict[str, int]) -> _Needs:
    needs = _Needs(defaultdict(set), {}, outputs)
    for port, value in graph.outputs.items():
        needs.values[value].add(outputs[port])
    for node in reversed(graph.nodes):
        parts = {part for value in node.outputs for part in needs.values[value]}
        needs.nodes[node] = {nodes[node]} if node in nodes else parts
        for value in node.inputs:
            needs.values[value] |= needs.nodes[node]
    return needs


def _part(graph: Graph, part: int, needs: _Needs, slots: Mapping[Value, str]) -> Graph:
    g = Builder()
    names = {value: name for name, value in graph.inputs.items()} | dict(slots)
    made: dict[Value, Value] = {}

    def find(value: Value) -> Value:
        return made[value] if value in made else g.input(names[value], value.dtype, value.shape)

    for node in graph.nodes:
        if part in needs.nodes[node]:
            g.origin = node.origin
            made.update(zip(node.outputs, g.copy(node, list(map(find, node.inputs))), strict=True))
    outputs = {port: find(v) for port, v in graph.outputs.items() if needs.outputs[port] == part}
    outputs |= {NEXT + slot: made[value] for value, slot in slots.items() if value in made}
    return g.finish(outputs)
