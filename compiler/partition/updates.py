"""Splits the update so that each stage steps its own weights, and only scalars go between them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from poptorch_like.compiler.partition.splitter import split
from poptorch_like.compiler.partition.stages import Part, Segment
from poptorch_like.ops.ir import Graph, Node, Value


class _Round(NamedTuple):
    """Stages work in even rounds. What spans them, such as the clip norm, has the odd ones."""

    number: int
    segment: int

    @property
    def is_shared(self) -> bool:
        return self.number % 2 == 1


def split_update(
    graph: Graph, name: str, owners: Mapping[str, int], segments: Sequence[Segment]
) -> list[Part]:
    """Parts that only measure come first. `owners` has the segment that fills each slot."""
    if len(segments) == 1:
        return [Part(name, graph, 0)]
    rounds = {value: _Round(0, owners[k]) for k, value in graph.inputs.items() if k in owners}
    pinned: dict[Node, _Round] = {}
    for node in graph.nodes:
        if known := {rounds[value] for value in node.inputs if value in rounds}:
            at = _next_round(known, all(value.numel == 1 for value in node.inputs))
            rounds.update(dict.fromkeys(node.outputs, at))
            if at.is_shared:
                # All else is repeated where it is needed, so no large tensor waits in a slot.
                made = (value for value in (*node.inputs, node.output) if value in rounds)
                pinned |= {value.node: rounds[value] for value in made if value.node}
    final = max((at.number + 1 for at in pinned.values()), default=0)

    def written_in(value: Value) -> _Round:
        at = rounds.get(value)
        return _Round(final + 1, 0) if not at or at.is_shared else _Round(final, at.segment)

    outputs = {port: written_in(value) for port, value in graph.outputs.items()}
    order = sorted({*pinned.values(), *outputs.values()})
    index = {at: i for i, at in enumerate(order)}
    programs = split(
        graph,
        {node: index[at] for node, at in pinned.items()},
        {port: index[at] for port, at in outputs.items()},
        f"{name}/",
    )
    parts = []
    for i, program in programs.items():
        at = order[i]
        owner = "shared" if at.is_shared else segments[at.segment].name
        suffix = f"-check{at.number // 2 or ''}" if at.number < final else ""
        parts.append(Part(f"{owner}/{name}{suffix}", program, at.segment))
    return parts


def _next_round(operands: set[_Round], is_scalar: bool) -> _Round:
    """A node stays in the one stage that its operands come from, if there is one. Scalars that
    have met another stage's stay shared."""
    owners = {at.segment for at in operands if not at.is_shared}
    latest = max(at.number for at in operands)
    if len(owners) == 1 and not (is_scalar and any(at.is_shared for at in operands)):
        return _Round(latest + latest % 2, owners.pop())
    return _Round(latest | 1, 0)
