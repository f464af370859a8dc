"""Shards the optimizer's state: each process keeps a part, and updates that part of a weight."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import torch

from poptorch_like.compiler import names
from poptorch_like.compiler.executable import (
    ALL_GATHER,
    PROCESS,
    SUM_SHARDS,
    Executable,
    HostStep,
    Role,
    Slot,
    shard_shape,
)
from poptorch_like.compiler.lower.schedule import UPDATE
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.ir.opset import POINTWISE
from poptorch_like.options.log import warn

PARTIAL_SUMS = f"{UPDATE}-sums"
"""The program that sums over this process's shards, for a norm that the update needs."""
_SHARED_KEYS = (names.MASTER, names.AVERAGE)


def shard_state(executable: Executable, processes: int, fewest_elements: int) -> Executable:
    """Afterwards a host step follows the update, and gathers the weights' parts in each process."""
    update = executable.programs[UPDATE]
    moments = _large_moments(executable, max(fewest_elements, processes))
    if whole := _Dependents(update, moments).unshardable:
        warn(
            f"The optimizer's state for {len(whole)} weights, such as {min(whole)}, is not "
            "sharded: their update needs more of it at once than single elements and sums."
        )
    if not (moments := {slot: name for slot, name in moments.items() if name not in whole}):
        return executable
    sharder = _Sharder(update, moments, processes)
    programs = {**executable.programs, UPDATE: sharder.update()}
    slots = {k: slot for k, slot in executable.slots.items() if k not in moments}
    slots |= {k: Slot(Role.MOMENT, TensorType.of(x)) for k, x in sharder.shards.items()}
    gathered = tuple(sharder.gathered)
    steps = {ALL_GATHER: HostStep((*sharder.shards, *gathered), gathered)}
    if sums := sharder.sums:
        programs[PARTIAL_SUMS] = sharder.g.finish({NEXT + slot: x for slot, x in sums.items()})
        slots |= {slot: Slot(Role.SCRATCH, TensorType.of(x)) for slot, x in sums.items()}
        steps[SUM_SHARDS] = HostStep(tuple(sums), tuple(sums))
    host_steps = {**executable.host_steps, **steps}
    return dataclasses.replace(executable, programs=programs, slots=slots, host_steps=host_steps)


def _large_moments(executable: Executable, fewest_elements: int) -> dict[str, str]:
    """Each moment that is as large as its weight and has `fewest_elements`, with that weight."""
    slots, found = executable.slots, {}
    for slot, value in executable.programs[UPDATE].inputs.items():
        name = slots[slot].weight if slots[slot].role is Role.MOMENT else None
        if name is None or slot in (names.moment(name, key) for key in _SHARED_KEYS):
            continue
        if value.numel == math.prod(slots[names.weight(name)].type.shape) >= fewest_elements:
            found[slot] = name
    return found


class _Dependents:
    """The values of an update that follow, element by element, from some moments."""

    def __init__(self, update: Graph, moments: Mapping[str, str]) -> None:
        self.weights = {update.inputs[slot]: name for slot, name in moments.items()}
        """The name of the weight that each belongs to."""
        self.unshardable: set[str] = set()
        after_sums: set[Value] = set()
        for node in update.nodes:
            sharded = [x for x in node.inputs if x in self.weights]
            owners = {self.weights[x] for x in sharded}
            is_late = not after_sums.isdisjoint(node.inputs)
            is_sum = _is_total(node) and bool(sharded)
            if is_late or is_sum:
                after_sums.update(node.outputs)
            is_elementwise = node.op in POINTWISE or node.op == "Reshape"
            if len(owners) == 1 and is_elementwise and node.output.numel == sharded[0].numel:
                self.weights[node.output] = owners.pop()
            elif is_late or not is_sum:  # All the sums are taken in one round.
                self.unshardable |= owners


def _is_total(node: Node) -> bool:
    return node.op == "ReduceSum" and node.output.numel == 1


class _Sharder:
    """Builds the update again, with each value that follows from sharded state as a shard."""

    def __init__(self, update: Graph, moments: Mapping[str, str], processes: int) -> None:
        self.g, self._old, self._processes = Builder(), update, processes
        self._moments, self._sharded = moments, _Dependents(update, moments).weights
        self.shards: dict[str, Value] = {}
        self.sums: dict[str, Value] = {}
        """By slot, what this process adds to a sum."""
        self.gathered: list[str] = []
        """The slots that every process holds whole, and of which each writes its own rows."""

    def update(self) -> Graph:
        g, inputs = self.g, {}
        for slot, value in self._old.inputs.items():
            if slot in self._moments:
                shard = g.input(names.shard(slot), value.dtype, self._shape(value))
                inputs[slot] = self.shards[names.shard(slot)] = shard
            else:
                inputs[slot] = g.input(slot, value.dtype, value.shape)
        outputs = {}
        for port, new in g.inline(self._old, inputs, self._rewrite).items():
            slot, old = port.removeprefix(NEXT), self._old.outputs[port]
            g.origin = old.origin
            if slot in self._moments:
                outputs[NEXT + names.shard(slot)] = self._own_part(old, new, old)
            elif old in self._sharded:
                self.gathered.append(slot)
                rows = g.reshape(g.input(slot, old.dtype, old.shape), (-1, new.shape[1]))
                written = g.op("IndexCopy", [rows, self._indices(old), new], rows.shape)
                outputs[port] = g.reshape(written, old.shape)
            else:
                outputs[port] = new
        return g.finish(outputs)

    def _rewrite(self, g: Builder, node: Node, inputs: Sequence[Value]) -> Value | None:
        if self._sharded.keys().isdisjoint(node.inputs):
            return None
        if _is_total(node):
            is_own = self._positions(node.inputs[0]).eq(self._indices(node.inputs[0]))
            slot = f"shard_sum/{len(self.sums)}"
            self.sums[slot] = g.sum(g.where(g.unsqueeze(is_own, 1), inputs[0], 0), (0, 1))
            return g.reshape(g.input(slot, *TensorType.of(self.sums[slot])), node.output.shape)
        if node.op == "Reshape":
            return inputs[0]
        parts = (
            self._own_part(*pair, node.output) for pair in zip(node.inputs, inputs, strict=True)
        )
        return g.apply(node.op, *parts, **node.attrs)

    def _own_part(self, old: Value, new: Value, whole: Value) -> Value:
        """This process's rows of a value that is broadcast to the shape of `whole`."""
        g = self.g
        if old in self._sharded:
            return new
        if old.numel == 1:
            return g.expand(g.reshape(new, ()), self._shape(whole))
        rows = g.reshape(g.expand(new, whole.shape), (-1, self._shape(whole)[1]))
        return g.gather(rows, self._indices(whole), 0)

    def _shape(self, whole: Value) -> tuple[int, int]:
        return shard_shape(whole.numel, self._processes)

    def _positions(self, whole: Value) -> Value:
        g, count = self.g, self._shape(whole)[0]
        return g.input(PROCESS, torch.int64) * count + g.iota(count)

    def _indices(self, whole: Value) -> Value:
        """The indices of this process's rows. The last row stands in for those past the end."""
        return self.g.apply("Min", self._positions(whole), whole.numel // self._shape(whole)[1] - 1)
