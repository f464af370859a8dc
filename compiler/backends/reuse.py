"""Reuses the optimized update of an earlier executable: a batch's sizes do not change it."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch

from poptorch_like.compiler.backends.base import Programs
from poptorch_like.compiler.executable import NEXT, Executable, SlotKind, TaskKind
from poptorch_like.ops.ir import Graph, TensorType


def with_earlier_update(
    placed: Executable,
    earlier: Iterable[tuple[Executable, Programs]],
    optimize: Callable[[Executable], Programs],
) -> Programs:
    """The optimized programs. The update is that of an earlier executable, if one has an equal."""
    names = {task.program for task in placed.schedule if task.kind is TaskKind.UPDATE}
    names &= placed.programs.keys()
    for other, known in earlier if names else ():
        if all(name in known and _serves(placed, other, known, name) for name in names):
            rest = {name: graph for name, graph in placed.programs.items() if name not in names}
            programs = optimize(dataclasses.replace(placed, programs=rest))
            # A back end may leave the cast of a gradient to the update, which then relies on that.
            if _gradient_types(placed, programs, names) == _gradient_types(other, known, names):
                return programs | {name: known[name] for name in placed.programs if name in names}
            break
    return optimize(placed)


def _serves(placed: Executable, other: Executable, known: Programs, name: str) -> bool:
    graph, program = placed.programs[name], known[name]
    is_apart = placed.slots_of(SlotKind.ACTIVATION).isdisjoint(graph.inputs)
    is_plain = not (program.varies or program.is_fallback)
    return is_apart and is_plain and _outline(graph) == _outline(other.programs[name])


def _gradient_types(
    executable: Executable, programs: Programs, updates: set[str]
) -> dict[tuple[str, str], torch.dtype]:
    """As the programs before the update write them."""
    gradients = executable.slots_of(SlotKind.GRADIENT)
    return {
        (name, port): written.dtype
        for name in programs.keys() - updates
        for port, written in programs[name].outputs.items()
        if port.removeprefix(NEXT) in gradients
    }


def _outline(graph: Graph) -> Any:
    """Equal for graphs that compute the same."""
    numbers = {value: i for i, value in enumerate(graph.values())}
    nodes = [
        (node.op, [numbers[x] for x in node.inputs], *map(_comparable, node.attrs.items()))
        for node in graph.nodes
    ]
    outputs = {port: numbers[value] for port, value in graph.outputs.items()}
    return [*graph.inputs], [*map(TensorType.of, numbers)], nodes, outputs


def _comparable(attribute: tuple[str, Any]) -> tuple[str, Any]:
    name, value = attribute
    if isinstance(value, Graph):
        return name, _outline(value)
    return name, repr(value.tolist() if isinstance(value, torch.Tensor) else value)
