"""Moves work on weights alone, such as packing them for a matmul, into a program of its own.

The runtime runs that program again only when a weight has changed.
"""

import hashlib
import math
from collections.abc import Collection, Mapping

from torch import Tensor

from poptorch_like.compiler.backends.cpu.fusibility import materialized_values
from poptorch_like.compiler.digest import digest
from poptorch_like.compiler.executable import (
    HOST,
    PREPACK,
    PREPACKED,
    Executable,
    Role,
)
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.graph import NEXT

_WEIGHTS = range(1 << 14, 1 << 29)
"""A smaller model gains less than guarding it costs; a larger one may have no room for a copy."""
_WORTH_GUARDING = 2048
_MOST_GROWTH = 32
"""A single column is padded to a whole panel."""


def read_only_weights(executable: Executable) -> set[str]:
    """The weights that stay on their device, and that no program writes."""
    written = {port for graph in executable.programs.values() for port in graph.outputs}
    found = {
        name: math.prod(slot.type.shape)
        for name, slot in executable.slots.items()
        if slot.role == Role.WEIGHT and slot.device != HOST and NEXT + name not in written
    }
    return set(found) if sum(found.values()) in _WEIGHTS else set()


def read_only_values(graph: Graph, weights: Collection[str]) -> dict[Value, int]:
    """What follows from `weights` and constants, with the size of the largest weight behind it.

    That is 0 if none is worth a guard.
    """
    sources = (value for name, value in graph.inputs.items() if name in weights)
    found = {value: value.numel if value.numel >= _WORTH_GUARDING else 0 for value in sources}
    for node in graph.nodes if any(found.values()) else ():
        if all(x in found for x in node.inputs) and not (node.varies or node.bodies):
            largest = max((found[x] for x in node.inputs), default=0)
            found |= dict.fromkeys(node.outputs, largest)
    return found


def split_off(programs: Mapping[str, Graph], weights: Collection[str]) -> dict[str, Graph]:
    """Afterwards the programs read from `PREPACK` the tensors that follow from `weights`."""
    early, result = Builder(), {}
    outputs: dict[str, Value] = {}
    for name, graph in programs.items():
        ports = _worth_prepacking(graph, weights)
        result[name] = rest = _reading(graph, ports) if ports else graph
        if wanted := {port: value for value, port in ports.items() if port in rest.inputs}:
            outputs |= early.rebuild(Graph(graph.inputs, graph.nodes, wanted)).outputs
    return result | ({PREPACK: early.finish(outputs)} if outputs else {})


def _reading(graph: Graph, ports: Mapping[Value, str]) -> Graph:
    def rewrite(g: Builder, node: Node, _inputs: list[Value]) -> Value | None:
        out = node.output
        return g.input(ports[out], out.dtype, out.shape) if out in ports else None

    return Builder().rebuild(graph, rewrite)


def _worth_prepacking(graph: Graph, weights: Collection[str]) -> dict[Value, str]:
    """A value is named for how it is computed, so executables for other shapes can share it."""
    read_only = read_only_values(graph, weights)
    materialized = materialized_values(graph) if any(read_only.values()) else set()
    recipes = {value: name for name, value in graph.inputs.items()}
    ports = {}
    for node in (node for node in graph.nodes if node.output in read_only):
        attrs = {k: digest(v) if isinstance(v, Tensor) else v for k, v in node.attrs.items()}
        operands = [(recipes[x], x.dtype, x.shape) for x in node.inputs]
        for i, value in enumerate(node.outputs):
            recipe = repr((node.op, attrs, operands, i, value.dtype, value.shape))
            recipes[value] = hashlib.sha256(recipe.encode()).hexdigest()[:32]
        out = node.output
        if (
            out in materialized
            and out.numel <= _MOST_GROWTH * read_only[out]
            and len(node.outputs) == 1
        ):
            ports[out] = PREPACKED + recipes[out]
    return ports
