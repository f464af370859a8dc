"""Writes a graph with symbolic sizes as a model that computes them from its inputs' shapes."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from onnx import TensorProto, helper

from poptorch_like.ops.ir import Graph
from poptorch_like.ops.ir.onnx import ELEMENT_TYPES, Writer
from poptorch_like.ops.ir.size import SMALLEST, Size
from poptorch_like.ops.ir.variables import Variables

CHECK = "sizes_fit"
"""The last output. Computing it fails for sizes that break a guard, since a graph cannot raise."""


class SizingWriter(Writer):
    def __init__(self, graph: Graph, guarded: Sequence[Variables]) -> None:
        """Each symbol must be a dimension of an input, times a constant."""
        self._dimensions: list[tuple[str, int, Any]] = [
            (port, axis, size)
            for port, value in graph.inputs.items()
            for axis, size in enumerate(value.shape)
            if isinstance(size, Size)
        ]
        self._computed: dict[Size, str] = {}
        super().__init__(graph, "step")
        holds = functools.reduce(functools.partial(self._node, "And"), self._conditions(guarded))
        index = self._node("Where", holds, self._number(0), self._number(1))
        self._proto.node.append(
            helper.make_node(
                "Gather", [self._number(1), index], [CHECK], "sizes_must_fit_the_export"
            )
        )
        self._proto.output.append(helper.make_tensor_value_info(CHECK, TensorProto.INT64, [1]))

    def _conditions(self, guarded: Sequence[Variables]) -> Iterator[str]:
        for port, axis, size in self._dimensions:
            yield self._node("Equal", self._dimension(port, axis), self._number(size))
        for symbol in map(guarded[0].variable, range(guarded[0].symbol_count)):
            yield self._node("GreaterOrEqual", self._number(symbol), self._number(SMALLEST))
        for size, relation in (guard for variables in guarded for guard in [*variables.guards]):
            op = "GreaterOrEqual" if relation == ">=" else "Equal"
            compared = self._node(op, self._number(size), self._number(0))
            yield self._node("Not", compared) if relation == "!=" else compared

    def _size_input(self, name: str, sizes: Any, dtype: torch.dtype) -> str:
        if type(sizes) is tuple:
            computed = self._node("Concat", *map(self._number, sizes), axis=0)
        else:
            computed = self._node("Squeeze", self._number(sizes))
        self._proto.node.append(
            helper.make_node("Cast", [computed], [name], to=ELEMENT_TYPES[dtype])
        )
        return name

    def _number(self, size: Any) -> str:
        """The name of an int64 vector that holds this one size."""
        if not isinstance(size, Size):
            return self._literal((size,))
        if size not in self._computed:
            self._computed[size] = self._polynomial(size)
        return self._computed[size]

    def _polynomial(self, size: Size) -> str:
        match size.terms:
            case (((number,), 1),):
                return self._variable(size.variables, number)
        terms = (
            functools.reduce(
                functools.partial(self._node, "Mul"),
                map(self._number, (factor, *map(size.variables.variable, monomial))),
            )
            for monomial, factor in size.terms
        )
        return functools.reduce(functools.partial(self._node, "Add"), terms)

    def _variable(self, variables: Variables, number: int) -> str:
        if number >= variables.symbol_count:
            dividend, divisor = map(self._number, variables.operands_of(number))
            # Div rounds toward zero, but Mod has the sign of the divisor, as in Python.
            exact = self._node("Sub", dividend, self._node("Mod", dividend, divisor))
            return self._node("Div", exact, divisor)
        port, axis, factor = next(
            (port, axis, size.terms[0][1])
            for port, axis, size in self._dimensions
            if [monomial for monomial, _ in size.terms] == [(number,)]
        )
        return self._node("Div", self._dimension(port, axis), self._number(factor))

    def _dimension(self, port: str, axis: int) -> str:
        return self._node("Shape", port, start=axis, end=axis + 1)

    def _node(self, op: str, *inputs: str, **attrs: Any) -> str:
        name = f"size{len(self._proto.node)}"
        self._proto.node.append(helper.make_node(op, inputs, [name], **attrs))
        return name
