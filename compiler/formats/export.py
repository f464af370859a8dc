"""Unrolls one optimizer step of an executable into a single graph of standard ONNX operators."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import onnx

from poptorch_like.compiler import names
from poptorch_like.compiler.backends.base import Backend
from poptorch_like.compiler.executable import Executable, Result, Role, SlotRef
from poptorch_like.compiler.formats.exported_sizes import SizingWriter
from poptorch_like.compiler.formats.stored_graph import require_standard, with_own_outputs
from poptorch_like.compiler.passes.manager import PassManager
from poptorch_like.compiler.records import FormatError
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.ir.onnx import to_onnx
from poptorch_like.ops.ir.variables import Variables

FORMAT = 1
_TRANSIENT_ROLES = (Role.INPUT, Role.OUTPUT, Role.SCRATCH)
_COMPARISONS = {"Equal": operator.eq, "Less": operator.lt}


def export_step(
    executable: Executable,
    iterations: int,
    backend: Backend,
    weights: Mapping[str, TensorType],
    traced: Variables | None = None,
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The model and the manifest of the first of the `iterations` in a call.

    All `weights` are inputs, read or not, so that a state file for the model lacks none. `traced`
    has the guards that tracing has put on symbolic sizes.
    """
    if executable.host_steps:
        raise FormatError("the model runs Python on the host, which ONNX cannot hold")
    if any(names.true_shape(result.slot) in executable.slots for result in executable.results):
        raise FormatError("the shape of a result depends on the data; return it with a mask")
    step = _Step(executable, iterations)
    graph = _lowered(step.g.finish(step.outputs), backend)
    data = {name: graph.inputs.get(name, value) for name, value in step.data.items()}
    unread = {name: step.g.input(name, *weight) for name, weight in weights.items()}
    inputs = {**data, **unread, **graph.inputs}
    whole = with_own_outputs(Graph(inputs, graph.nodes, graph.outputs))
    guarded = [*dict.fromkeys(filter(None, (executable.variables, traced)))]
    model = SizingWriter(whole, guarded).model if guarded else to_onnx(whole)
    _clear_sources(model.graph)
    state = (name for name in inputs if name not in data)
    manifest = {
        "format": FORMAT,
        "inputs": list(data),
        "outputs": [result.slot for result in executable.results],
        "state": {name: NEXT + name if NEXT + name in graph.outputs else None for name in state},
        "weights": list(weights),
        "written_inputs": {executable.inputs[i]: s for i, s in executable.written_inputs.items()},
        "faults": [check.message for check in executable.checks],
    }
    return model, manifest


def _clear_sources(graph: onnx.GraphProto) -> None:
    """Remove the nodes' source lines, which hold paths of the machine that exports."""
    for node in graph.node:
        node.ClearField("doc_string")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _clear_sources(attribute.g)


def _lowered(graph: Graph, backend: Backend) -> Graph:
    """The last pass binds by address, and may leave an output in another shape."""
    lowered, g = PassManager().run("step", graph, backend.standard_passes()), Builder()
    inputs = {name: g.input(name, x.dtype, x.shape) for name, x in lowered.inputs.items()}
    results = g.inline(lowered, inputs, lambda _, node, x: x if node.op == "Identity" else None)
    graph = g.finish({port: g.reshape(results[port], x.shape) for port, x in graph.outputs.items()})
    for node in graph.all_nodes():
        require_standard(node)
    return graph


class _Step:
    """Runs the schedule on graph values instead of memory."""

    def __init__(self, executable: Executable, iterations: int) -> None:
        self.g, self._slots = Builder(), executable.slots
        self._memory: dict[SlotRef, Value] = {}
        self.data = {name: self._feed(name, iterations) for name in executable.inputs}
        for task in executable.schedule[: len(executable.schedule) // iterations]:
            program = executable.programs[task.program]
            ports = (port.removeprefix(NEXT) for port in (*program.inputs, *program.outputs))
            slot_refs = {port: task.slot_refs.get(port) or SlotRef(port) for port in ports}
            inputs = {port: self._read(slot_refs[port]) for port in program.inputs}
            for port, value in self.g.inline(program, inputs, _fold_comparison).items():
                self._memory[slot_refs[port.removeprefix(NEXT)]] = value
        written = [
            Result(slot, self._slots[slot].rows) for slot in executable.written_inputs.values()
        ]
        self.outputs = {
            r.slot: self._collect(r, iterations) for r in (*executable.results, *written)
        }
        for slot_ref, value in self._memory.items():
            if self._is_state(slot_ref.slot):
                self.outputs[NEXT + slot_ref.slot] = value

    def _is_state(self, name: str) -> bool:
        # No host clears the fault here, so it lasts, and holds back every later update.
        return name == names.FAULT or self._slots[name].role not in _TRANSIENT_ROLES

    def _feed(self, name: str, iterations: int) -> Value:
        slot = self._slots[name]
        (dtype, shape), count = slot.type.as_reals, slot.rows // iterations
        is_split = count > 1 and slot.type.shape
        whole = self.g.input(name, dtype, (count * shape[0], *shape[1:]) if is_split else shape)
        for row in range(count):
            part = self.g.slice(whole, 0, row * shape[0], shape[0]) if is_split else whole
            self._memory[SlotRef(name, row)] = part
        return whole

    def _read(self, slot_ref: SlotRef) -> Value:
        dtype, shape = self._slots[slot_ref.slot].type.as_reals
        if slot_ref in self._memory:
            return self._memory[slot_ref]
        if self._is_state(slot_ref.slot):
            return self.g.input(slot_ref.slot, dtype, shape)
        return self.g.full(shape, slot_ref.row if slot_ref.slot == names.POSITION else 0, dtype)

    def _collect(self, result: Result, iterations: int) -> Value:
        slot = self._slots[result.slot]
        slot_refs = sorted(slot_ref for slot_ref in self._memory if slot_ref.slot == result.slot)
        # No program writes a tensor without elements.
        slot_refs = slot_refs or [SlotRef(result.slot)] * max(slot.rows // iterations, 1)
        rows = [self._read(slot_ref) for slot_ref in slot_refs]
        if result.summed:
            groups = (rows[i :: result.micro_batches] for i in range(result.micro_batches))
            rows = [functools.reduce(operator.add, group) for group in groups]
        rows = rows[: result.micro_batches]
        if len(rows) == 1:
            return rows[0]
        shape = slot.type._replace(shape=slot.type.shape or (1,)).as_reals.shape
        return self.g.concat([self.g.reshape(row, shape) for row in rows], 0)


def _fold_comparison(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
    """A micro-batch's position is known here, and with it which branch accumulates."""
    numbers: list[Any] = [x.number for x in inputs]
    if node.op not in _COMPARISONS or None in numbers:
        return None
    return g.scalar(_COMPARISONS[node.op](*numbers), node.output.dtype)
