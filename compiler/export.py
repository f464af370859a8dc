"""Unrolls one optimizer step of an executable into a single graph of standard ONNX operators."""

import functools
import operator
from typing import Any

import onnx

from poptorch_like.compiler import names
from poptorch_like.compiler.executable import Executable, Place, Result, Role
from poptorch_like.compiler.records import FormatError
from poptorch_like.compiler.serialize import to_onnx
from poptorch_like.compiler.stored_graph import require_standard, with_own_outputs
from poptorch_like.compiler.tune import standard_form
from poptorch_like.ops.ir import Builder, Graph, Node, Value
from poptorch_like.ops.ir.graph import NEXT

FORMAT = 1
_PASSING = (Role.INPUT, Role.OUTPUT, Role.SCRATCH)
_COMPARISONS = {"Equal": operator.eq, "Less": operator.lt}


def export_step(
    executable: Executable, iterations: int, provider: str
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The model and the manifest of the first of the `iterations` in a call."""
    if executable.host_steps:
        raise FormatError("the model runs Python on the host, which ONNX cannot hold")
    step = _Step(executable, iterations)
    graph = _lowered(step.g.finish(step.outputs), provider)
    data = {name: graph.inputs.get(name, value) for name, value in step.data.items()}
    model = to_onnx(with_own_outputs(Graph({**data, **graph.inputs}, graph.nodes, graph.outputs)))
    for node in model.graph.node:
        node.ClearField("doc_string")  # It holds a path of this machine.
    state = (name for name in graph.inputs if name not in data)
    manifest = {
        "format": FORMAT,
        "inputs": list(data),
        "outputs": [result.slot for result in executable.results],
        "state": {name: NEXT + name if NEXT + name in graph.outputs else None for name in state},
        "written_inputs": {executable.inputs[i]: s for i, s in executable.written_inputs.items()},
        "faults": [check.message for check in executable.checks],
    }
    return model, manifest


def _lowered(graph: Graph, provider: str) -> Graph:
    """`standard_form` binds by address, and may leave an output in another shape."""
    lowered, g = standard_form(graph, provider), Builder()
    inputs = {name: g.input(name, x.dtype, x.shape) for name, x in lowered.inputs.items()}
    results = g.inline(lowered, inputs, lambda _, node, x: x if node.op == "Identity" else None)
    graph = g.finish({port: g.reshape(results[port], x.shape) for port, x in graph.outputs.items()})
    for node in graph.nodes:
        require_standard(node)
    return graph


class _Step:
    """Runs the schedule on graph values instead of memory."""

    def __init__(self, executable: Executable, iterations: int) -> None:
        self.g, self._slots = Builder(), executable.slots
        self._memory: dict[Place, Value] = {}
        self.data = {name: self._feed(name, iterations) for name in executable.inputs}
        for task in executable.schedule[: len(executable.schedule) // iterations]:
            program = executable.programs[task.program]
            ports = (port.removeprefix(NEXT) for port in (*program.inputs, *program.outputs))
            places = {port: task.places.get(port) or Place(port) for port in ports}
            inputs = {port: self._read(places[port]) for port in program.inputs}
            for port, value in self.g.inline(program, inputs, _fold_comparison).items():
                self._memory[places[port.removeprefix(NEXT)]] = value
        written = [
            Result(slot, self._slots[slot].rows) for slot in executable.written_inputs.values()
        ]
        self.outputs = {
            r.slot: self._collect(r, iterations) for r in (*executable.results, *written)
        }
        for place, value in self._memory.items():
            if self._is_state(place.slot):
                self.outputs[NEXT + place.slot] = value

    def _is_state(self, name: str) -> bool:
        # No host clears the fault here, so it lasts, and holds back every later update.
        return name == names.FAULT or self._slots[name].role not in _PASSING

    def _feed(self, name: str, iterations: int) -> Value:
        (dtype, shape), count = self._slots[name].type, self._slots[name].rows // iterations
        whole = self.g.input(name, dtype, shape if count == 1 else (count * shape[0], *shape[1:]))
        for row in range(count):
            part = whole if count == 1 else self.g.slice(whole, 0, row * shape[0], shape[0])
            self._memory[Place(name, row)] = part
        return whole

    def _read(self, place: Place) -> Value:
        dtype, shape = self._slots[place.slot].type
        if place in self._memory:
            return self._memory[place]
        if self._is_state(place.slot):
            return self.g.input(place.slot, dtype, shape)
        return self.g.full(shape, place.row if place.slot == names.POSITION else 0, dtype)

    def _collect(self, result: Result, iterations: int) -> Value:
        slot = self._slots[result.slot]
        places = sorted(place for place in self._memory if place.slot == result.slot)
        # No program writes a tensor without elements.
        places = places or [Place(result.slot)] * max(slot.rows // iterations, 1)
        rows = [self._read(place) for place in places]
        if result.summed:
            groups = (rows[i :: result.pieces] for i in range(result.pieces))
            rows = [functools.reduce(operator.add, group) for group in groups]
        rows = rows[: result.pieces]
        if len(rows) == 1:
            return rows[0]
        return self.g.concat([self.g.reshape(row, row.shape or (1,)) for row in rows], 0)


def _fold_comparison(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
    """A micro-batch's position is known here, and with it which branch accumulates."""
    numbers: list[Any] = [x.number for x in inputs]
    if node.op not in _COMPARISONS or None in numbers:
        return None
    return g.scalar(_COMPARISONS[node.op](*numbers), node.output.dtype)
