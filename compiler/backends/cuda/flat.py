"""Runs the same arithmetic on many small tensors at once: concatenated, computed, sliced back.

A large tensor is left alone: its time goes into memory traffic, not into launches.
"""

import itertools
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping

import torch

from poptorch_like.compiler import names
from poptorch_like.compiler.executable import Role, Slot
from poptorch_like.compiler.passes.in_place import memory_of
from poptorch_like.ops.ir import Builder, Graph, Origin, Value
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.ir.opset import POINTWISE

_LARGEST, _BUFFER = 1 << 18, 1 << 21
"""The most elements in a parameter that joins a flat buffer, and in the buffer."""

Group = tuple[Value, ...]
"""The corresponding value in each of several tensors' computations."""


def flatten_update(graph: Graph, slots: Mapping[str, Slot]) -> Graph:
    """Afterwards similar parameters share their pointwise nodes, if that makes fewer nodes."""
    if not _ports_by_parameter(graph, slots):
        return graph
    g = Builder()
    graph = g.rebuild(graph)
    g.origin = Origin()
    packer, outputs = _Packer(g), dict(graph.outputs)
    for bucket in _buckets(graph, slots):
        for ports in zip(*bucket, strict=True):
            group = tuple(graph.outputs[port] for port in ports)
            packed, starts = packer.pack(group), itertools.accumulate(_sizes(group), initial=0)
            for port, member, start in zip(ports, group, starts, strict=False):
                outputs[port] = g.reshape(g.slice(packed, 0, start, member.numel), member.shape)
    return min(graph, g.finish(outputs), key=_launches)


def flatten_keys(graph: Graph) -> Graph:
    """Afterwards the keys of all RNG streams are hashed together, as the elements of one vector."""
    read = (x for node in graph.nodes if node.output.numel > 1 for x in node.inputs)
    hashed = (x for x in read if x.dtype == torch.uint32 and x.numel == 1 and x.number is None)
    keys = {str(i): key for i, key in enumerate(dict.fromkeys(hashed))}
    if not keys:
        return graph
    g = Builder()
    first = g.rebuild(Graph(graph.inputs, graph.pruned(keys).nodes, keys))
    structure, packer = _structures(graph), _Packer(g)
    alike: dict[Hashable, list[str]] = defaultdict(list)
    for name, key in keys.items():
        alike[structure[key]].append(name)
    new = {}
    for similar in alike.values():
        packed = packer.pack(tuple(first.outputs[name] for name in similar))
        for index, key in enumerate(keys[name] for name in similar):
            new[key] = g.reshape(g.slice(packed, 0, index, 1), key.shape)
    return min(graph, g.rebuild(graph, lambda _g, node, _: new.get(node.output)), key=_launches)


def _launches(graph: Graph) -> int:
    return sum(node.op not in ("Constant", "Reshape") for node in graph.nodes)


def _sizes(group: Group) -> tuple[int, ...]:
    return tuple(member.numel for member in group)


def _ports_by_parameter(graph: Graph, slots: Mapping[str, Slot]) -> dict[str, list[str]]:
    """For each parameter that the graph updates, the outputs of its weight and its moments."""
    found: dict[str, list[str]] = defaultdict(list)
    for port in graph.outputs:
        slot = slots.get(port.removeprefix(NEXT))
        if (
            slot
            and slot.role != Role.SCRATCH
            and slot.weight
            and names.gradient(slot.weight) in graph.inputs
        ):
            found[slot.weight].append(port)
    return found


def _structures(graph: Graph, hyperparameters: Container[str] = ()) -> dict[Value, Hashable]:
    """Equal for values that come from the same pointwise ops and hyperparameters."""
    ids: dict[Hashable, int] = {}
    structure: dict[Value, Hashable] = {
        value: port if port in hyperparameters else value.dtype
        for port, value in graph.inputs.items()
    }
    for node in graph.nodes:
        parts = (structure[memory_of(x)] for x in node.inputs)
        for out in node.outputs:
            key = (node.op, out.dtype, *(parts if node.op in POINTWISE else ()))
            structure[out] = ids.setdefault(key, len(ids))
    return structure


def _buckets(graph: Graph, slots: Mapping[str, Slot]) -> Iterator[list[list[str]]]:
    """The ports of parameters whose updates have the same structure."""
    structure = _structures(graph, {k for k, slot in slots.items() if slot.role == Role.HYPER})
    alike: dict[Hashable, list[tuple[int, list[str]]]] = defaultdict(list)
    for ports in _ports_by_parameter(graph, slots).values():
        values = [memory_of(graph.outputs[port]) for port in ports]
        if (size := max(x.numel for x in values)) <= _LARGEST:
            alike[tuple(structure[x] for x in values)].append((size, ports))
    for members in alike.values():
        ends = itertools.accumulate(size for size, _ in members)
        numbered = zip(ends, members, strict=True)
        for _, run in itertools.groupby(numbered, key=lambda item: item[0] // _BUFFER):
            if len(bucket := [ports for _, (_, ports) in run]) > 1:
                yield bucket


class _Packer:
    """Builds the concatenation of a group of values, by computing on concatenated operands."""

    def __init__(self, g: Builder) -> None:
        self._g = g
        self._packed: dict[Group, Value] = {}
        self._owners: dict[tuple[int, ...], Value] = {}

    def pack(self, group: Group) -> Value:
        group = tuple(map(memory_of, group))
        if group not in self._packed:
            self._packed[group] = self._together(group)
        return self._packed[group]

    def _together(self, group: Group) -> Value:
        g, sizes = self._g, _sizes(group)
        nodes = [x.node for x in group if x.node and x.node.op in POINTWISE]
        signatures = {(n.op, *n.attrs.items(), *(x.dtype for x in n.inputs)) for n in nodes}
        if len(nodes) == len(group) and len(signatures) == 1:
            columns = list(zip(*(node.inputs for node in nodes), strict=True))
            if all(_sizes(column) == sizes or set(_sizes(column)) == {1} for column in columns):
                operands = [self._operand(column, sizes) for column in columns]
                return g.expand(g.apply(nodes[0].op, *operands, **nodes[0].attrs), [sum(sizes)])
        return g.concat([g.reshape(x, [-1]) for x in group], 0)

    def _operand(self, column: Group, sizes: tuple[int, ...]) -> Value:
        g = self._g
        if len(set(column)) == 1 and column[0].numel == 1:
            return g.reshape(column[0], ())
        if _sizes(column) == sizes:
            return self.pack(column)
        # A number for each parameter, such as Adam's bias correction.
        if sizes not in self._owners:
            repeats = torch.tensor(sizes, dtype=torch.int32, device="cpu")
            self._owners[sizes] = g.constant(torch.repeat_interleave(repeats))
        return g.gather(self.pack(column), self._owners[sizes], 0)
