"""The graph that lowering makes and passes rewrite: ONNX nodes whose shapes are all known.

It differs from an ONNX file in two ways. Shapes, axes and pads are attributes, not constant
inputs; and a node may be a composite, which has a standard body (see `composites`).
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from poptorch_like.ops.ir.size import hint, value_of, varies
from poptorch_like.ops.ir.symints import shape_from_torch
from poptorch_like.options.errors import SourceLine

if TYPE_CHECKING:
    from poptorch_like.ops.ir.builder import Builder, Operand

Shape = tuple[int, ...]
"""A dimension that varies has a `Size` in place of its int."""

Signature = tuple[Any, ...]
"""The types of a node's results, and then its attributes as pairs."""

NEXT = "next/"
"""An output named `next/x` is the new content of `x`, and may share the memory of input `x`."""
_BODIES = {"Scan": ("body",), "If": ("then_branch", "else_branch")}


class TensorType(NamedTuple):
    dtype: torch.dtype
    shape: Shape

    @classmethod
    def of(cls, tensor: torch.Tensor | Value) -> TensorType:
        if isinstance(tensor, Value):
            return cls(tensor.dtype, tensor.shape)
        return cls(tensor.dtype, shape_from_torch(tensor.shape))

    def at(self, values: Sequence[int]) -> TensorType:
        """The type in a call whose variables have these values."""
        return TensorType(self.dtype, tuple([value_of(size, values) for size in self.shape]))

    @property
    def as_reals(self) -> TensorType:
        """The type in a graph, where a complex number is a last axis of two reals."""
        return TensorType(self.dtype.to_real(), (*self.shape, 2)) if self.dtype.is_complex else self

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


class StageAssignment(NamedTuple):
    """The block in which the forward pass is, and where the strategy puts that block."""

    block_index: int = 0
    """Counts the blocks opened so far. 0 is before the first."""
    block: str = ""
    stage: int = 0
    ipu: int = 0
    phase: int = 0


class Origin(NamedTuple):
    """Where in the user's model a node comes from."""

    source: SourceLine | None = None
    module: str = ""
    backward: bool = False
    assignment: StageAssignment | None = None
    """None for the compiler's own nodes, which may run in any stage."""
    recomputed: bool = False
    """The node repeats a forward one to save memory, so the two must never merge."""
    scope: str | None = None
    """The path in its name, where that is not the module's."""
    kept: bool = False
    """The node is the Identity that stands for a `recomputationCheckpoint`."""

    @property
    def prefix(self) -> str:
        """What the names of its nodes and tensors start with."""
        path = self.module.replace(".", "/") if self.scope is None else self.scope
        return path and f"{path}/"


class Value:
    """A tensor in a graph. Operators add nodes to its builder; `==` is identity."""

    __slots__ = ("dtype", "g", "node", "numel", "shape")

    def __init__(self, g: Builder, dtype: torch.dtype, shape: Shape, node: Node | None) -> None:
        self.g = g
        self.dtype = dtype
        self.shape = shape
        self.numel = math.prod(shape)
        self.node = node

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def numel_hint(self) -> int:
        """Its elements in the call that is being compiled, for heuristics."""
        return hint(self.numel)

    @property
    def origin(self) -> Origin:
        """That of its producer. An input has an empty one."""
        return self.node.origin if self.node else Origin()

    def made_by(self, op: str) -> Node | None:
        """The producer, if it is an `op`."""
        return self.node if self.node is not None and self.node.op == op else None

    @property
    def number(self) -> bool | int | float | None:
        """The value of a scalar constant; None for anything else."""
        node = self.node
        return node.attrs.get("number") if node and node.op == "Constant" else None

    def __repr__(self) -> str:
        return f"<{self.node.op if self.node else 'input'} {TensorType.of(self)}>"

    def __add__(self, other: Operand) -> Value:
        return self.g.apply("Add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.g.apply("Sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.g.apply("Sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.g.apply("Mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        """ONNX's `Div`, which truncates integers."""
        return self.g.apply("Div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.g.apply("Div", other, self)

    def __neg__(self) -> Value:
        return self.g.apply("Neg", self)

    def __lt__(self, other: Operand) -> Value:
        return self.g.apply("Less", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.g.apply("LessOrEqual", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.g.apply("Greater", self, other)

    def __ge__(self, other: Operand) -> Value:
        return self.g.apply("GreaterOrEqual", self, other)

    def eq(self, other: Operand) -> Value:
        return self.g.apply("Equal", self, other)

    def _logic(self, op: str, *others: Operand) -> Value:
        return self.g.apply(op if self.dtype == torch.bool else f"Bitwise{op}", self, *others)

    def __and__(self, other: Operand) -> Value:
        return self._logic("And", other)

    def __or__(self, other: Operand) -> Value:
        return self._logic("Or", other)

    def __xor__(self, other: Operand) -> Value:
        return self._logic("Xor", other)

    def __invert__(self) -> Value:
        return self._logic("Not")

    def __rshift__(self, bits: Operand) -> Value:
        return self.g.apply("BitShift", self, bits, direction="RIGHT")

    def __bool__(self) -> bool:
        raise TypeError("A graph value has no truth value; use g.where, or test `is None`.")

    __radd__ = __add__
    __rmul__ = __mul__


class Node:
    """One operation. Nodes are never changed once built."""

    __slots__ = ("attrs", "inputs", "op", "origin", "outputs", "signature")

    def __init__(
        self,
        op: str,
        inputs: Sequence[Value],
        attrs: Mapping[str, Any],
        origin: Origin,
        signature: Signature = (),
    ) -> None:
        self.signature = signature
        self.op = op
        self.inputs = tuple(inputs)
        self.attrs = attrs
        self.origin = origin
        self.outputs: tuple[Value, ...] = ()

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def varies(self) -> bool:
        """Whether its shape or an attribute is symbolic, so that its operands do not decide it."""
        is_own = varies((*(value.shape for value in self.outputs), *self.attrs.values()))
        return is_own or any(node.varies for body in self.bodies.values() for node in body.nodes)

    @property
    def bodies(self) -> dict[str, Graph]:
        """The attributes that are graphs, such as a loop's step."""
        return {name: self.attrs[name] for name in _BODIES.get(self.op, ())}


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in running order, between named inputs and outputs."""

    inputs: Mapping[str, Value]
    nodes: Sequence[Node]
    outputs: Mapping[str, Value]

    def pruned(self, outputs: Mapping[str, Value]) -> Graph:
        """The part of it that these `outputs` need. It shares its nodes with the whole."""
        live = set(outputs.values())
        nodes = []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                nodes.append(node)
                live.update(node.inputs)
        inputs = {name: value for name, value in self.inputs.items() if value in live}
        return Graph(inputs, nodes[::-1], dict(outputs))

    def users(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, once for each time that they do."""
        users: dict[Value, list[Node]] = {value: [] for value in self.values()}
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        return users

    def all_nodes(self) -> Iterator[Node]:
        """Its own nodes, and those in their bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.all_nodes()

    def values(self) -> Iterator[Value]:
        yield from self.inputs.values()
        for node in self.nodes:
            yield from node.outputs

    def __str__(self) -> str:
        names = {value: name for name, value in self.inputs.items()}
        lines = [f"input {name}: {TensorType.of(value)}" for name, value in self.inputs.items()]
        for node in self.nodes:
            for value in node.outputs:
                names[value] = f"%{len(names)}"
            results = ", ".join(f"{names[v]}: {TensorType.of(v)}" for v in node.outputs)
            plain = (x for x in node.attrs.items() if not isinstance(x[1], torch.Tensor | Graph))
            attrs = [f"{name}={value}" for name, value in plain]
            arguments = ", ".join([*map(names.__getitem__, node.inputs), *attrs])
            lines.append(f"{results} = {node.op}({arguments})")
            lines += (textwrap.indent(str(body), "    ") for body in node.bodies.values())
        lines += [f"output {name} = {names[value]}" for name, value in self.outputs.items()]
        return "\n".join(lines)


def contiguous_strides(shape: Sequence[int]) -> Shape:
    """Row-major strides, in elements."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def inverse(permutation: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def broadcast(*shapes: Shape) -> Shape:
    """The shape that `shapes` broadcast to."""
    result = max(shapes, key=len)
    for shape in shapes:
        if shape and shape != result:
            padded = (1,) * (len(result) - len(shape)) + shape
            assert all(a == b or 1 in (a, b) for a, b in zip(result, padded, strict=True)), shapes
            result = tuple(b if a == 1 else a for a, b in zip(result, padded, strict=True))
    return result
