"""Lowers a region to one graph of both passes, which a back end splits once it has optimized it."""

import math

import torch

from poptorch_like.compiler import names
from poptorch_like.compiler.capture.region.trace import RegionCapture
from poptorch_like.compiler.executable import JOINT, Executable, Role, Slot, Task
from poptorch_like.compiler.lower.lowerer import Lowerer
from poptorch_like.compiler.lower.step import first_failure
from poptorch_like.ops.autocast.casting import casting_disabled
from poptorch_like.ops.ir import Builder, Graph, TensorType, Value
from poptorch_like.ops.ir.graph import NEXT


@casting_disabled()
def build_region(captured: RegionCapture) -> Executable:
    """Each port is flat: a tensor's memory, of which the graph takes the view that it needs."""
    lowerer, specs = Lowerer(captured.variables), captured.interface.specs
    g = lowerer.g

    def read(slot: str, _: TensorType) -> Value:
        spec = specs[slot]
        return g.strided(g.input(slot, spec.dtype, [spec.extent]), spec.shape, spec.strides, 0)

    outputs = {
        slot: g.fold(g.cast(value, spec.dtype), [math.prod(spec.shape)], spec.strides, 0)
        for slot, value in lowerer.lower(captured.module, read).items()
        for spec in [specs[slot]]
        if value.numel
    }
    checks = dict(enumerate(g.checks, start=1))
    late = _after_forward(g.finish({str(number): x for number, x in checks.items()}))
    for slot, is_late in ((names.FAULT, False), (names.gradient(names.FAULT), True)):
        if own := {number: x for number, x in checks.items() if (x in late) == is_late}:
            outputs[slot] = first_failure(g, own)
    graph = _without_position(g.finish({NEXT + slot: value for slot, value in outputs.items()}))
    ports = (*graph.inputs.items(), *graph.outputs.items())
    slots = {k.removeprefix(NEXT): Slot(Role.SCRATCH, TensorType.of(x)) for k, x in ports}
    return Executable(
        {JOINT: graph},
        slots,
        [Task(JOINT, 0, {})],
        inputs=[],
        results=[],
        written_inputs={},
        checks=list(g.checks.values()),
        variables=captured.variables,
    )


def _after_forward(graph: Graph) -> set[Value]:
    """The values that follow from what only the backward pass is given."""
    found = {value for slot, value in graph.inputs.items() if names.is_of_backward(slot)}
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _without_position(graph: Graph) -> Graph:
    """Each call draws a seed of its own, so it is the only micro-batch of its step."""
    if names.POSITION not in graph.inputs:
        return graph
    g = Builder()
    inputs = {slot: g.input(slot, x.dtype, x.shape) for slot, x in graph.inputs.items()}
    return g.finish(g.inline(graph, inputs | {names.POSITION: g.scalar(0, torch.int64)}))
