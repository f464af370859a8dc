"""Groups the replicas by the devices that they share.

The replicas of one device group run one after another. Groups run at the same time, and each adds
its gradients into accumulators of its own.
"""

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import torch

from poptorch_like.compiler import names
from poptorch_like.ops.ir import Builder, Graph, Value
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.registry import compute_type

LOCAL_STEP = "local_step"
"""The input that numbers a micro-batch among those that its device group runs in a step."""


class DeviceGroups(NamedTuple):
    """How `replicas` that need `ipus` each are laid over `devices`."""

    replicas: int
    ipus: int
    devices: int

    @property
    def size(self) -> int:
        return min(self.replicas, self.devices // math.gcd(self.ipus, self.devices))

    def of(self, replica: int) -> int:
        return replica % self.size

    def device(self, group: int, ipu: int) -> int:
        return (group * self.ipus + ipu) % self.devices

    def members(self, group: int) -> int:
        return len(range(group, self.replicas, self.size))


def of_device_group(slot: str, group: int) -> str:
    return f"group{group}/{slot}" if group else slot


def counting_local_steps(graph: Graph, gradients: Container[str]) -> tuple[Graph, set[str]]:
    """Afterwards accumulators go by `LOCAL_STEP`, and random numbers and buffers by the position.

    Also names the accumulators that hold a mean, not a sum.
    """
    g = Builder()
    new = {value: g.input(name, value.dtype, value.shape) for name, value in graph.inputs.items()}
    totals = {value: slot for slot, value in graph.inputs.items() if slot in gradients}
    by_step = {
        v: g.input(LOCAL_STEP, torch.int64) for k, v in graph.inputs.items() if k == names.POSITION
    }
    means = set()
    for node in graph.nodes:
        g.origin = node.origin
        operands = [new[value] for value in node.inputs]
        stepped = [by_step.get(value, new[value]) for value in node.inputs]
        if slot := next((totals[value] for value in node.inputs if value in totals), None):
            operands, totals[node.output] = stepped, slot
            means |= {slot} if node.op == "Div" else set()
        elif any(value in by_step for value in node.inputs) and all(
            value in by_step or value.number is not None for value in node.inputs
        ):
            by_step[node.output] = g.copy(node, stepped)[0]
        new.update(zip(node.outputs, g.copy(node, operands), strict=True))
    return g.finish({port: new[value] for port, value in graph.outputs.items()}), means


def reading_all_device_groups(
    graph: Graph, groups: DeviceGroups, gradients: Container[str], means: set[str]
) -> Graph:
    """Afterwards `graph` sees the gradients of all groups together, and a fault in any."""
    g = Builder()
    inputs = {}
    for slot, value in graph.inputs.items():
        count = groups.size if slot in gradients or slot == names.FAULT else 1
        copies = [
            g.input(of_device_group(slot, group), value.dtype, value.shape)
            for group in range(count)
        ]
        inputs[slot] = _joined(g, slot, copies, groups, slot in means)
    return g.finish(g.inline(graph, inputs))


def _joined(
    g: Builder, slot: str, copies: Sequence[Value], groups: DeviceGroups, is_mean: bool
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
            term * (groups.members(group) / groups.replicas) for group, term in enumerate(terms)
        ]
    return g.cast(sum(terms[1:], terms[0]), copies[0].dtype)


def unchanged(ports: Mapping[str, Value]) -> Graph:
    """The graph that writes these slots back as they are."""
    g = Builder()
    return g.finish({NEXT + k: g.input(k, v.dtype, v.shape) for k, v in ports.items()})
