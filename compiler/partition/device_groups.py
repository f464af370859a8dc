"""A lane is the replicas that share devices, and so take turns. Lanes run at once, each adding
into accumulators of its own."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from poptorch_like.compiler import names
from poptorch_like.ops.ir import Builder, Graph, Value
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.registry import compute_type

LOCAL_STEP = "turn"
"""The input that numbers a micro-batch among those that its lane runs in a step."""


class DeviceGroups(NamedTuple):
    replicas: int
    ipus: int
    """For each replica."""
    devices: int

    @property
    def size(self) -> int:
        return min(self.replicas, self.devices // math.gcd(self.ipus, self.devices))

    def of(self, replica: int) -> int:
        return replica % self.size

    def device(self, device_group: int, ipu: int) -> int:
        return (device_group * self.ipus + ipu) % self.devices

    def members(self, device_group: int) -> int:
        return len(range(device_group, self.replicas, self.size))


def of_device_group(slot: str, device_group: int) -> str:
    return f"lane{device_group}/{slot}" if device_group else slot


def is_accumulator(slot: str) -> bool:
    return slot.startswith(names.gradient(""))


def counting_local_steps(graph: Graph) -> tuple[Graph, set[str]]:
    """Afterwards accumulators go by `LOCAL_STEP`, while draws and buffers still go by the position.

    Also names the accumulators that hold a mean, not a sum.
    """
    g = Builder()
    new = {value: g.input(name, value.dtype, value.shape) for name, value in graph.inputs.items()}
    totals = {value: slot for slot, value in graph.inputs.items() if is_accumulator(slot)}
    by_turn = {
        v: g.input(LOCAL_STEP, torch.int64) for k, v in graph.inputs.items() if k == names.POSITION
    }
    means = set()
    for node in graph.nodes:
        g.origin = node.origin
        operands = [new[value] for value in node.inputs]
        turned = [by_turn.get(value, new[value]) for value in node.inputs]
        if slot := next((totals[value] for value in node.inputs if value in totals), None):
            operands, totals[node.output] = turned, slot
            means |= {slot} if node.op == "Div" else set()
        elif any(value in by_turn for value in node.inputs) and all(
            value in by_turn or value.number is not None for value in node.inputs
        ):
            by_turn[node.output] = g.copy(node, turned)[0]
        new.update(zip(node.outputs, g.copy(node, operands), strict=True))
    return g.finish({port: new[value] for port, value in graph.outputs.items()}), means


def reading_all_device_groups(graph: Graph, device_groups: DeviceGroups, means: set[str]) -> Graph:
    """Afterwards `graph` sees the gradients of all lanes together, and a fault in any."""
    g = Builder()
    inputs = {}
    for slot, value in graph.inputs.items():
        count = device_groups.size if is_accumulator(slot) or slot == names.FAULT else 1
        copies = [
            g.input(of_device_group(slot, device_group), value.dtype, value.shape)
            for device_group in range(count)
        ]
        inputs[slot] = _joined(g, slot, copies, device_groups, slot in means)
    return g.finish(g.inline(graph, inputs))


def _joined(
    g: Builder, slot: str, copies: Sequence[Value], device_groups: DeviceGroups, is_mean: bool
) -> Value:
    if slot == names.FAULT:
        code = copies[-1]
        for earlier in reversed(copies[:-1]):
            code = g.where(earlier.eq(0), code, earlier)
        return code
    if len(copies) == 1:
        return copies[0]
    terms = [g.cast(copy, compute_type(copy.dtype)) for copy in copies]
    if is_mean:
        terms = [
            term * (device_groups.members(device_group) / device_groups.replicas)
            for device_group, term in enumerate(terms)
        ]
    return g.cast(sum(terms[1:], terms[0]), copies[0].dtype)


def unchanged(ports: Mapping[str, Value]) -> Graph:
    """The graph that writes these slots back as they are."""
    g = Builder()
    return g.finish({NEXT + k: g.input(k, v.dtype, v.shape) for k, v in ports.items()})
