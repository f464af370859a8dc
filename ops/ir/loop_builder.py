"""Builds loops in line with the code around them, and nests them when the graph is finished.

A value belongs to the innermost loop that it depends on, so what no step changes stays outside.
Until the graph is finished, a loop can be asked for more results. That lets its backward loop
stack just those values that it reads.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from poptorch_like.ops.ir.builder import Builder
from poptorch_like.ops.ir.graph import Graph, Node, Origin, TensorType, Value
from poptorch_like.ops.ir.opset import VIEWS
from poptorch_like.ops.ir.scan import CARRIED, OUTER, SLICE, Scan, result_ports

# These ops stand for the ports of a loop until it is nested.
_ENTERING, _LEAVING = ("LoopCarried", "LoopSlice"), ("LoopFinal", "LoopStack")


@dataclass(eq=False)
class Loop:
    steps: int
    reverse: bool
    origin: Origin
    parent: "Loop | None"
    forward: "Loop | None"
    """The loop whose backward pass this is."""
    following: dict[Value, Value] = field(default_factory=dict)
    """What each carried value is in the next step."""

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 1


class LoopBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.open_loops: list[Loop] = []
        self._loops: dict[Value, Loop] = {}
        """For each value that a step changes, the loop that computes it."""

    def emit(
        self, op: str, inputs: Sequence[Value], results: Iterable[TensorType], **attrs: Any
    ) -> tuple[Value, ...]:
        outputs = super().emit(op, inputs, results, **attrs)
        if op in _ENTERING or op in _LEAVING:
            loop = attrs["loop"] if op in _ENTERING else attrs["loop"].parent
        elif self._loops:
            around = [self._loops[x] for x in inputs if x in self._loops]
            loop = max(around, key=lambda each: each.depth, default=None)
        else:
            return outputs
        if loop:
            self._loops.update(dict.fromkeys(outputs, loop))
        return outputs

    def open_loop(self, steps: int, reverse: bool = False, forward: Loop | None = None) -> Loop:
        parent = self.open_loops[-1] if self.open_loops else None
        self.open_loops.append(Loop(steps, reverse, self.origin, parent, forward))
        return self.open_loops[-1]

    def close_loop(self, loop: Loop) -> None:
        assert self.open_loops.pop() is loop
        super().emit("LoopEnd", (), (), loop=loop)

    @property
    def has_loops(self) -> bool:
        return bool(self._loops)

    def loop_of(self, value: Value) -> Loop | None:
        return self._loops.get(value)

    # Into a loop

    def carried(self, loop: Loop, initial: Value) -> Value:
        """A value that starts as `initial`. Its entry in `loop.following` has to be set."""
        value = self.op(
            "LoopCarried", [initial], initial.shape, loop=loop, number=len(loop.following)
        )
        loop.following[value] = value
        return value

    def entry(self, loop: Loop, sequence: Value) -> Value:
        """The step's entry along the first axis."""
        node, shape = sequence.node, sequence.shape[1:]
        source = node.inputs[0] if node and node.op in VIEWS else sequence
        # A view costs nothing within the step, but of the whole sequence it would be a copy.
        if sequence.made_by("Expand") and source.numel == 1:
            return self.expand(self.reshape(source, ()), shape)
        if node and node.op == "Reshape" and source.shape[:1] == sequence.shape[:1]:
            return self.reshape(self.entry(loop, source), shape)
        if node and node.op == "Transpose" and node.attrs["perm"][0] == 0:
            perm = [axis - 1 for axis in node.attrs["perm"][1:]]
            return self.transpose(self.entry(loop, source), perm)
        return self.op("LoopSlice", [sequence], shape, loop=loop)

    def step_numbers(self) -> list[Value]:
        """The entry that each open loop is at."""
        return [self.entry(loop, self.iota(loop.steps)) for loop in self.open_loops]

    def visible(self, value: Value) -> Value | None:
        """`value` as the open loops can read it. None if it was left behind in a closed one."""
        loop, node = self._loops.get(value), value.node
        if loop is None or node is None or loop in self.open_loops:
            return value
        backward = next((each for each in self.open_loops if each.forward is loop), None)
        if node.op in VIEWS:
            source = self.visible(node.inputs[0])
            return None if source is None else self.copy(node, [source])[0]
        whole = self.visible(self.stacked(loop, value)) if backward else None
        return None if backward is None or whole is None else self.entry(backward, whole)

    # Out of a loop

    def final(self, loop: Loop, carried: Value) -> Value:
        return self.op("LoopFinal", [carried], carried.shape, loop=loop)

    def stacked(self, loop: Loop, value: Value) -> Value:
        """The values of all steps along a new first axis."""
        node, shape = value.node, (loop.steps, *value.shape)
        if node is None or self._loops.get(value) is not loop:
            return self.expand(value, shape)
        if node.op == "LoopSlice":
            return node.inputs[0]
        if node.op == "Reshape":
            return self.reshape(self.stacked(loop, node.inputs[0]), shape)
        if node.op == "Transpose":
            perm = [0, *(axis + 1 for axis in node.attrs["perm"])]
            return self.transpose(self.stacked(loop, node.inputs[0]), perm)
        return self.op("LoopStack", [value], shape, loop=loop)

    def summed(self, loop: Loop, value: Value) -> Value:
        """The sum over all steps. That of a weight's gradients is one matmul after the loop."""
        node, total = value.node, functools.partial(self.summed, loop)
        if node is None or self._loops.get(value) is not loop:
            return value * self.scalar(loop.steps, value.dtype)
        first, last = node.inputs[0], node.inputs[-1]
        if node.op in VIEWS or (node.op == "Cast" and first.dtype.is_floating_point):
            return self.copy(node, [total(first)])[0]
        if node.op in ("Mul", "Div") and self._loops.get(last) is not loop:
            return self.apply(node.op, total(first), last)
        if node.op == "Add" and first.shape == last.shape:
            return total(first) + total(last)
        if node.op == "IndexAdd":
            index, rows = (self.stacked(loop, x) for x in node.inputs[1:])
            index, rows = self.reshape(index, (-1,)), self.reshape(rows, (-1, value.shape[1]))
            return self.op(node.op, [total(first), index, rows], value.shape)
        if node.op == "ReduceSum":
            axes = [0, *(axis + 1 for axis in node.attrs["axes"])]
            return self.reshape(self.sum(self.stacked(loop, first), axes), value.shape)
        if value.rank == 2 and (node.op == "MatMul" or _is_outer_product(node)):
            left, right = (self.stacked(loop, x) for x in (self.transpose(first, (1, 0)), last))
            left, right = (self.reshape(x, (-1, x.shape[2])) for x in (left, right))
            return self.matmul(self.transpose(left, (1, 0)), right)
        wide = self.cast(value, torch.promote_types(value.dtype, torch.float32))
        so_far = self.carried(loop, self.full(wide.shape, 0, wide.dtype))
        loop.following[so_far] = so_far + wide
        return self.cast(self.final(loop, so_far), value.dtype)

    def finish(self, outputs: Mapping[str, Value]) -> Graph:
        """The graph that computes `outputs`, in which each loop is a `Scan`."""
        if not self._loops:
            return super().finish(outputs)
        g = Builder()
        new = {x: g.input(name, *TensorType.of(x)) for name, x in self._inputs.items()}
        _Nester(self._nodes.values(), self._loops, outputs.values()).copy(g, None, new)
        return g.finish({port: new[value] for port, value in outputs.items()})


def _is_outer_product(node: Node) -> bool:
    """A matmul of depth one is built as a Mul."""
    rows, columns = node.output.shape
    return node.op == "Mul" and [x.shape for x in node.inputs] == [(rows, 1), (1, columns)]


class _Nester:
    """Copies what some outputs need, with the nodes of each loop in a graph of their own."""

    def __init__(
        self, nodes: Iterable[Node], loops: Mapping[Value, Loop], outputs: Iterable[Value]
    ) -> None:
        self._loops = loops
        self._members: dict[Loop | None, list[Node | Loop]] = defaultdict(list)
        self._results: dict[Loop, list[Node]] = defaultdict(list)
        live = _live_nodes(outputs)
        for node in nodes:
            if node.op == "LoopEnd":
                self._members[node.attrs["loop"].parent].append(node.attrs["loop"])
            elif node in live and node.op in _LEAVING:
                self._results[node.attrs["loop"]].append(node)
            elif node in live:
                self._members[loops.get(node.output)].append(node)

    def copy(self, g: Builder, loop: Loop | None, new: dict[Value, Value]) -> None:
        """Add the members of `loop` to `g`. `new` has their outer values, and gets their own."""
        waiting: list[Node | Loop] = []

        def attempt(member: Node | Loop) -> bool:
            reads = member.inputs if isinstance(member, Node) else self._reads(member)
            if not all(x in new for x in reads):
                return False
            g.origin = member.origin
            if isinstance(member, Loop):
                self._add_scan(g, member, new)
            else:
                results = g.copy(member, [new[x] for x in reads])
                new.update(zip(member.outputs, results, strict=True))
            return True

        for member in self._members[loop]:
            is_unread = isinstance(member, Loop) and member not in self._results
            if is_unread or (isinstance(member, Node) and member.op in _ENTERING):
                continue
            # What reads a loop's sums may have been built before the loop was closed.
            if not attempt(member):
                waiting.append(member)
            elif isinstance(member, Loop):
                waiting = [each for each in waiting if not attempt(each)]
        while waiting:
            before, waiting = len(waiting), [each for each in waiting if not attempt(each)]
            assert len(waiting) < before, "A loop reads its own results."

    def _reads(self, loop: Loop, with_entering: bool = True) -> list[Value]:
        """The values from outside that a loop reads."""
        found = [node.inputs[0] for node in self._results[loop]]
        for member in self._members[loop]:
            if isinstance(member, Loop):
                found += self._reads(member) if member in self._results else ()
            elif with_entering or member.op not in _ENTERING:
                found += member.inputs
            if isinstance(member, Node) and member.op == "LoopCarried":
                found.append(loop.following[member.output])
        return [x for x in dict.fromkeys(found) if self._loops.get(x) is not loop]

    def _add_scan(self, g: Builder, loop: Loop, outside: dict[Value, Value]) -> None:
        own = [member for member in self._members[loop] if isinstance(member, Node)]
        carried, sliced = ([node for node in own if node.op == op] for op in _ENTERING)
        body, new, outer = Builder(), dict[Value, Value](), list[Value]()
        for kind, nodes in ((CARRIED, carried), (SLICE, sliced)):
            for i, node in enumerate(nodes):
                new[node.output] = body.input(f"{kind}{i}", *TensorType.of(node.output))
        for value in self._reads(loop, with_entering=False):
            source = outside[value]
            source = expand.inputs[0] if (expand := source.made_by("Expand")) else source
            if source.number is None:
                inner = body.input(f"{OUTER}{len(outer)}", *TensorType.of(source))
                outer.append(source)
            else:
                inner = body.scalar(source.number, source.dtype)
            new[value] = body.expand(inner, value.shape)
        self.copy(body, loop, new)
        stacks = [node for node in self._results[loop] if node.op == "LoopStack"]
        given = [loop.following[node.output] for node in carried] + [n.inputs[0] for n in stacks]
        initial, sequences = (
            [outside[node.inputs[0]] for node in nodes] for nodes in (carried, sliced)
        )
        graph = body.finish(result_ports(new[value] for value in given))
        sequences = sequences or [g.iota(loop.steps, torch.int32)]
        results = Scan(graph, initial, sequences, outer, loop.reverse).emit(g)
        finals = dict(zip((node.output for node in carried), results, strict=False))
        for node in self._results[loop]:
            is_final = node.op == "LoopFinal"
            at = finals[node.inputs[0]] if is_final else results[len(carried) + stacks.index(node)]
            outside[node.output] = at


def _live_nodes(outputs: Iterable[Value]) -> set[Node]:
    live: set[Node] = set()
    pending = list(outputs)
    while pending:
        node = pending.pop().node
        if node is not None and node not in live:
            live.add(node)
            pending += node.inputs
            if node.op == "LoopCarried":
                pending.append(node.attrs["loop"].following[node.output])
    return live
