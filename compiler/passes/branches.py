"""Puts into an `If` the work whose results only one side of a scalar choice needs.

Lowering computes both branches of `cond` and selects, which any device can do. An `If` here has a
condition and further operands, and each of its bodies reads those by number.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.opset import VIEWS, source_of
from poptorch_like.ops.ir.scan import OPERAND, result_ports

_WORTH_SKIPPING = 500_000
"""Arithmetic operations. Fewer take less time than leaving a kernel for an `If`."""


class _Literal(NamedTuple):
    """That a scalar has this truth value."""

    scalar: Value
    truth: bool


def skip_branches(graph: Graph, work: Callable[[Node], int]) -> Graph:
    """Afterwards much `work` is done only in the runs that use its results."""
    if not any(_guarded_operands(node) for node in graph.nodes):
        return graph
    needed, saved = _conditions(graph), Counter[_Literal]()
    for node, literals in needed.items():
        saved.update(dict.fromkeys(literals, work(node) if literals else 0))
    # An outer branch holds more work than one within it, so it comes first.
    order = [literal for literal, total in saved.most_common() if total >= _WORTH_SKIPPING]
    if not order:
        return graph
    paths = {node: [x for x in order if x in literals] for node, literals in needed.items()}
    readers: dict[Value, set[Node]] = defaultdict(set)
    nodes = [node for node in graph.nodes if node.inputs and node.op not in VIEWS]
    for node in nodes:
        for value in (*node.inputs, *(literal.scalar for literal in paths[node])):
            readers[source_of(value)].add(node)
    scope = _Scope(None, paths, readers)
    scope.new = {x: scope.g.input(name, *TensorType.of(x)) for name, x in graph.inputs.items()}
    scope.add(nodes, 0)
    return scope.g.finish({port: scope.find(value) for port, value in graph.outputs.items()})


def _literals(scalar: Value, truth: bool = True) -> set[_Literal]:
    """What follows from the scalar having this truth value."""
    node = scalar.node
    if node and node.op == "Reshape":
        return _literals(node.inputs[0], truth)
    if node and node.op == "Not":
        return _literals(node.inputs[0], not truth)
    if node and node.op == "And" and truth:
        return _literals(node.inputs[0]) | _literals(node.inputs[1])
    return {_Literal(scalar, truth)}


def _guarded_operands(node: Node) -> dict[int, set[_Literal]]:
    """For the operands that matter only in some runs, what holds in those."""
    if node.op == "Where" and node.inputs[0].numel == 1:
        return {1: _literals(node.inputs[0]), 2: _literals(node.inputs[0], truth=False)}
    return {0: _literals(node.inputs[1])} if node.op == "And" and node.output.numel == 1 else {}


def _conditions(graph: Graph) -> dict[Node, set[_Literal]]:
    """For each node, what holds in every run that needs it."""
    needed = {value.node: set[_Literal]() for value in graph.outputs.values() if value.node}
    position = {node: i for i, node in enumerate(graph.nodes)}
    for node in reversed(graph.nodes):
        # A condition that is computed later than the node cannot decide whether it runs.
        own = needed.setdefault(node, set())
        own -= {x for x in own if x.scalar.node and position[x.scalar.node] >= position[node]}
        guarded = _guarded_operands(node)
        for i, source in enumerate(x.node for x in node.inputs):
            if source is not None:
                holds = own | guarded.get(i, set())
                needed[source] = needed.get(source, holds) & holds
    return needed


class _Scope:
    """Builds the whole graph, or one branch within `outer`."""

    def __init__(
        self,
        outer: "_Scope | None",
        paths: Mapping[Node, Sequence[_Literal]],
        readers: Mapping[Value, set[Node]],
    ) -> None:
        self.g, self._outer, self._paths, self._readers = Builder(), outer, paths, readers
        self.new: dict[Value, Value] = {}
        self._operands: list[Value] = []

    def find(self, value: Value) -> Value:
        """Views and constants are made again in each scope that reads them."""
        if value not in self.new:
            node = value.node
            if node and (node.op in VIEWS or not node.inputs):
                inputs = [*map(self.find, node.inputs)]
                self.g.origin = node.origin
                self.new[value] = self.g.copy(node, inputs)[0]
            else:
                assert self._outer is not None
                self._operands.append(self._outer.find(value))
                port = f"{OPERAND}{len(self._operands)}"
                self.new[value] = self.g.input(port, *TensorType.of(value))
        return self.new[value]

    def add(self, nodes: Sequence[Node], depth: int) -> None:
        """Add nodes that share their first `depth` conditions. A branch waits until it is read."""
        waiting: dict[_Literal, list[Node]] = defaultdict(list)
        branch_of: dict[Node | None, _Literal] = {}
        for node in nodes:
            path = self._paths[node][depth:]
            own = path[0] if path else None
            for value in (*node.inputs, *(literal.scalar for literal in path)):
                if (other := branch_of.get(source_of(value).node, own)) != own and other:
                    for member in waiting[other]:
                        del branch_of[member]
                    self._add_branch(other, waiting.pop(other), depth)
            if own:
                waiting[own].append(node)
                branch_of[node] = own
            else:
                inputs = [*map(self.find, node.inputs)]
                self.g.origin = node.origin
                self.new.update(zip(node.outputs, self.g.copy(node, inputs), strict=True))
        for literal, members in waiting.items():
            self._add_branch(literal, members, depth)

    def _add_branch(self, literal: _Literal, nodes: Sequence[Node], depth: int) -> None:
        """The other branch gives zeros, which nothing but a choice reads."""
        inner, other = _Scope(self, self._paths, self._readers), Builder()
        known = inner.g.full(literal.scalar.shape, literal.truth, torch.bool)
        inner.new[literal.scalar] = known
        inner.add(nodes, depth + 1)
        own = set(nodes)
        results = [x for node in nodes for x in node.outputs if not self._readers[x] <= own]
        taken = inner.g.finish(result_ports(map(inner.find, results)))
        skipped = other.finish(result_ports(other.full(x.shape, 0, x.dtype) for x in results))
        then, otherwise = (taken, skipped) if literal.truth else (skipped, taken)
        operands = [self.find(literal.scalar), *inner._operands]
        self.g.origin, types = nodes[0].origin, map(TensorType.of, results)
        made = self.g.emit("If", operands, types, then_branch=then, else_branch=otherwise)
        self.new.update(zip(results, made, strict=True))
