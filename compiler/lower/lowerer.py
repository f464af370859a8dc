"""Lowers a trace to ONNX nodes: by a rule where there is one, else by tracing a decomposition."""

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import fx

import poptorch_like.ops.aten  # noqa: F401
from poptorch_like import _torch
from poptorch_like.compiler.capture.tracer import schemas
from poptorch_like.compiler.capture.tracer.graph import call_of, outputs_of
from poptorch_like.compiler.capture.tracer.recorder import map_tensors, trace_function
from poptorch_like.ops.aten.unsupported import why_missing
from poptorch_like.ops.complex import COMPLEX_RULES, Complex, involves_complex
from poptorch_like.ops.ir import Graph, Origin, TensorType, Value
from poptorch_like.ops.ir.size import Formula, Size, SizeNeeded
from poptorch_like.ops.ir.symints import to_torch
from poptorch_like.ops.ir.variables import Variables
from poptorch_like.ops.poptorch.blocks import KEEP
from poptorch_like.ops.registry import DECOMPOSITIONS, RULES, Lowering, Unsupported, as_reals, aten
from poptorch_like.options.errors import Error, MissingOp, UnsupportedOpError

Inputs = Callable[[str, TensorType], Value]


class Lowerer:
    """Lowers traces into one builder. It goes on past what it cannot do, to report all of it."""

    def __init__(self, variables: Variables | None = None) -> None:
        self.g, self._variables = Lowering(), variables
        self._missing: dict[str, MissingOp] = {}
        self._traces: dict[Hashable, fx.GraphModule] = {}
        self._functions: dict[Hashable, tuple[Graph, Any]] = {}
        self._open: list[tuple[Any, Hashable]] = []

    def lower(self, trace: fx.GraphModule, inputs: Inputs, wanted: Any = None) -> Any:
        """The values of the trace's outputs, or of the nodes in `wanted`, given its inputs."""
        outputs = self._inline(trace, inputs, None, 0, wanted)
        if self._missing:
            raise UnsupportedOpError(list(self._missing.values()))
        if self.g.has_loops:
            map_tensors(self._require_outside_loops, outputs, Value)
        return outputs

    def call(
        self, key: Hashable, function: Callable[[dict[str, Any]], Any], inputs: Mapping[str, Value]
    ) -> Any:
        """Lower a torch function of a dict of tensors. Those of equal `key` are lowered once."""
        input_types = {name: TensorType.of(value) for name, value in inputs.items()}
        if (known := self._functions.get((key, *input_types.items()))) is None:
            known = _lowered_function(self._traced(key, function, input_types), self._variables)
            self._functions[(key, *input_types.items())] = known
        graph, results = known
        copies = self.g.inline(graph, inputs)
        return map_tensors(copies.__getitem__, results, str)

    def _traced(
        self,
        key: Hashable,
        function: Callable[[dict[str, Any]], Any],
        input_types: Mapping[str, TensorType],
    ) -> fx.GraphModule:
        key = (key, *input_types.items())
        if key not in self._traces:
            self._traces[key] = trace_function(function, input_types, self._variables)
            if self._variables:
                self._variables.torch_symbols.take_guards()
        return self._traces[key]

    def _inline(
        self,
        trace: fx.GraphModule,
        inputs: Inputs,
        origin: Origin | None,
        rng_stream: int,
        wanted: Any = None,
    ) -> Any:
        values: dict[fx.Node, Any] = {}

        def operand(node: fx.Node) -> Any:
            if not (isinstance(of := node.meta["type"], TensorType) and of.dtype.is_complex):
                return values[node]
            return Complex.split(self._visible(values[node]))

        kept = {_source(node.args[0]) for node in trace.graph.nodes if node.target is KEEP}
        for node in trace.graph.nodes:
            if (
                node.op == "output"
                or node.target is KEEP
                or (node.op == "placeholder" and not node.users)
            ):
                continue
            result_type = node.meta["type"]
            if isinstance(result_type, TensorType) and 0 in result_type.shape:
                values[node] = self._zeros(result_type)
            elif node.op == "placeholder":
                values[node] = inputs(node.meta["slot"], result_type.as_reals)
            elif node.op == "get_attr":
                values[node] = self.g.constant(as_reals(node.meta["value"]))
            else:
                self.g.origin = origin or node.meta["origin"]
                args = map_tensors(operand, call_of(node)[1], fx.Node)
                if node.target is operator.getitem:
                    value = args[0][args[1]]
                else:
                    own_stream = (rng_stream * 0x01000193 + node.meta.get("rng_stream", 0)) % 2**32
                    value = self._call(node, args, origin or node.meta["origin"], own_stream)
                if node in kept:
                    self.g.origin = (origin or node.meta["origin"])._replace(kept=True)
                    value = self.g.op("Identity", [value], value.shape)
                values[node] = value
        return map_tensors(values.__getitem__, wanted or outputs_of(trace), fx.Node)

    def _call(self, node: fx.Node, args: list[Any], origin: Origin, rng_stream: int) -> Any:
        g, op, result_type = self.g, call_of(node)[0], node.meta["type"]
        result_types = [result_type] if isinstance(result_type, TensorType) else result_type
        g.origin, g.results, g.rng_stream = origin, tuple(result_types), rng_stream
        try:
            args = map_tensors(self._visible, args, Value) if g.has_loops else args
            if any(isinstance(arg, torch.Generator) for arg in args):
                raise Unsupported("it is given a generator, but Options.randomSeed seeds each draw")
            rules = COMPLEX_RULES if involves_complex(args, result_types) else RULES
            if op in rules:
                results = rules[op](g, *args)
            else:
                results = self._decompose(op, args, origin, rng_stream, rules is COMPLEX_RULES)
        except SizeNeeded as needed:
            needed.source = origin.source
            raise
        except Unsupported as refusal:
            # The user knows the outermost operator, not those that it decomposes to.
            outer: Any = self._open[0][0] if self._open else op
            name = str(outer.overloadpacket)
            reason = str(refusal) if outer is op else f"it needs {op}, and {refusal}"
            self._missing.setdefault(name, MissingOp(name, reason, origin.source))
            results = [t and self._zeros(t) for t in result_types]
        results = results if isinstance(results, list | tuple) else [results]
        conformed = [
            self._conform(value, t)
            for value, t in zip(results, result_types, strict=bool(result_types))
        ]
        return conformed[0] if isinstance(result_type, TensorType) else conformed

    def _require_outside_loops(self, output: Value) -> None:
        if loop := self.g.loop_of(output):
            raise Error(
                "A hook keeps a tensor that differs in each step of this loop.",
                loop.origin.source,
                "Keep one of the loop's results instead, or write the loop in Python.",
            )

    def _visible(self, value: Value) -> Value:
        if (found := self.g.visible(value)) is None:
            raise Unsupported("it reads a value from within a loop that has ended")
        return found

    def _zeros(self, tensor_type: TensorType) -> Value:
        dtype, shape = tensor_type.as_reals
        return self.g.full(shape, 0, dtype)

    def _conform(
        self, value: Value | Complex | None, result_type: TensorType | None
    ) -> Value | None:
        if value is None or result_type is None:
            return None
        if 0 in result_type.shape:
            return self._zeros(result_type)
        g, (dtype, shape) = self.g, result_type.as_reals
        if isinstance(value, Complex):
            whole = Complex.of(g, value, dtype).whole_parts()
            value = Complex(*(g.reshape(x, result_type.shape) for x in whole)).joined()
        return g.reshape(g.cast(value, dtype), shape)

    def _decompose(
        self, op: Any, args: list[Any], origin: Origin, rng_stream: int, is_complex: bool
    ) -> Any:
        # Our own decompositions of torch's operators take their tensors for real.
        own = None if is_complex and op.namespace == "aten" else DECOMPOSITIONS.get(op)
        decomposition = own or _torch.torch_decomposition(op)
        inputs: dict[str, Value] = {}
        input_types: dict[str, TensorType] = {}

        def name(value: Value | Complex) -> _Argument:
            key = str(len(inputs))
            if isinstance(value, Complex):
                inputs[key], input_types[key] = value.joined(), value.type
            else:
                inputs[key], input_types[key] = value, TensorType.of(value)
            return _Argument(len(inputs) - 1)

        template = map_tensors(name, args, Value | Complex)
        key = (op, repr(template))
        call = (op, (key, *input_types.values()))
        if decomposition is None or call in self._open:
            lacking = " on complex tensors" if is_complex else ""
            reason = f"there is no lowering or decomposition for it{lacking}"
            raise Unsupported(why_missing(op) or reason)

        def run(tensors: dict[str, torch.Tensor]) -> Any:
            filled = map_tensors(lambda at: tensors[str(at.index)], template, _Argument)
            filled = map_tensors(to_torch, filled, (Size, Formula))
            positional, keywords = schemas.as_call(op, filled)
            result = decomposition(*positional, **schemas.without_defaults(op, keywords))
            if result is NotImplemented:
                raise Unsupported("its decomposition does not cover these arguments")
            return result

        try:
            trace = self._traced(key, run, input_types)
        except UnsupportedOpError as error:
            raise Unsupported(f"it needs {error.ops[0].name}, and {error.ops[0].reason}") from error
        except Error as error:
            raise Unsupported("its decomposition needs the values of its inputs") from error
        self._open.append(call)
        try:
            return self._inline(trace, lambda name, _: inputs[name], origin, rng_stream)
        finally:
            self._open.pop()


def _lowered_function(trace: fx.GraphModule, variables: Variables | None) -> tuple[Graph, Any]:
    """The graph of a trace, and the trace's results with the name of an output for each tensor."""
    lowerer, outputs = Lowerer(variables), dict[str, Value]()

    def output(value: Value) -> str:
        outputs[name := str(len(outputs))] = value
        return name

    values = lowerer.lower(trace, lambda name, type_: lowerer.g.input(name, *type_))
    results = map_tensors(output, values, Value)
    return lowerer.g.finish(outputs), results


def _source(node: Any) -> Any:
    """The node of which this one is only another name."""
    while node.target in (aten.detach.default, aten.alias.default):
        node = node.args[0]
    return node


class _Argument:
    """Stands for a tensor in an operator's arguments."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return f"%{self.index}"
