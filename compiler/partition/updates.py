"""Cuts the update so that each stage steps its own weights, and only scalars go between them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from poptorch_like.compiler.partition.splitter import split
from poptorch_like.compiler.partition.stages import Part, Segment
from poptorch_like.ops.ir import Graph, Node, Value


class _Turn(NamedTuple):
    """Stages work in even rounds. What spans them, such as the clip norm, has the odd ones."""

    round: int
    segment: int

    @property
    def is_shared(self) -> bool:
        return self.round % 2 == 1


def split_update(
    graph: Graph, name: str, owners: Mapping[str, int], segments: Sequence[Segment]
) -> list[Part]:
    """Parts that only measure come first. `owners` has the segment that fills each slot."""
    if len(segments) == 1:
        return [Part(name, graph, 0)]
    turns = {value: _Turn(0, owners[k]) for k, value in graph.inputs.items() if k in owners}
    pinned: dict[Node, _Turn] = {}
    for node in graph.nodes:
        if known := {turns[value] for value in node.inputs if value in turns}:
            turn = _next_turn(known, all(value.numel == 1 for value in node.inputs))
            turns.update(dict.fromkeys(node.outputs, turn))
            if turn.is_shared:
                # All else is repeated where it is needed, so no large tensor waits in a slot.
                made = (value for value in (*node.inputs, node.output) if value in turns)
                pinned |= {value.node: turns[value] for value in made if value.node}
    final = max((turn.round + 1 for turn in pinned.values()), default=0)

    def written_in(value: Value) -> _Turn:
        turn = turns.get(value)
        return _Turn(final + 1, 0) if not turn or turn.is_shared else _Turn(final, turn.segment)

    outputs = {port: written_in(value) for port, value in graph.outputs.items()}
    order = sorted({*pinned.values(), *outputs.values()})
    index = {turn: i for i, turn in enumerate(order)}
    programs = split(
        graph,
        {node: index[turn] for node, turn in pinned.items()},
        {port: index[turn] for port, turn in outputs.items()},
        f"{name}/",
    )
    parts = []
    for i, program in programs.items():
        turn = order[i]
        owner = "shared" if turn.is_shared else segments[turn.segment].name
        suffix = f"-check{turn.round // 2 or ''}" if turn.round < final else ""
        parts.append(Part(f"{owner}/{name}{suffix}", program, turn.segment))
    return parts


def _next_turn(operands: set[_Turn], is_scalar: bool) -> _Turn:
    """A node stays in the one stage that its operands come from, if there is one. Scalars that
    have met another stage's stay shared."""
    owners = {turn.segment for turn in operands if not turn.is_shared}
    latest = max(turn.round for turn in operands)
    if len(owners) == 1 and not (is_scalar and any(turn.is_shared for turn in operands)):
        return _Turn(latest + latest % 2, owners.pop())
    return _Turn(latest | 1, 0)
