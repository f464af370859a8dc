"""Writes a graph as an ONNX model of opset 21."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper

from poptorch_like.ops.ir import Graph, Node, Shape, TensorType, Value
from poptorch_like.ops.ir.opset import REDUCTIONS
from poptorch_like.ops.ir.scan import OPERAND, Scan
from poptorch_like.ops.ir.size import varies

OPSET = 21
ELEMENT_TYPES = {
    torch.bool: TensorProto.BOOL,
    torch.uint8: TensorProto.UINT8,
    torch.uint16: TensorProto.UINT16,
    torch.uint32: TensorProto.UINT32,
    torch.uint64: TensorProto.UINT64,
    torch.int8: TensorProto.INT8,
    torch.int16: TensorProto.INT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
}


def to_onnx(graph: Graph, name: str = "step") -> onnx.ModelProto:
    """The graph must have no composites, and a node of its own for each output.

    An op named `domain::Op`, or `::Op` for the standard domain, is written as it stands.
    """
    return Writer(graph, name).model


def constant_of(node: Node) -> torch.Tensor:
    """The value of a Constant node."""
    if "value" in node.attrs:
        return node.attrs["value"]
    out = node.output
    return torch.tensor(node.attrs.get("number", 0), dtype=out.dtype, device="cpu").expand(
        out.shape
    )


def tensor_proto(name: str, tensor: torch.Tensor) -> TensorProto:
    data = tensor.cpu().contiguous().view(-1).view(torch.uint8) if tensor.numel() else None
    return TensorProto(
        name=name,
        data_type=ELEMENT_TYPES[tensor.dtype],
        dims=tensor.shape,
        raw_data=b"" if data is None else data.numpy().tobytes(),
    )


def _info(name: str, tensor_type: TensorType) -> onnx.ValueInfoProto:
    dims = [str(size) if varies(size) else size for size in tensor_type.shape]
    return helper.make_tensor_value_info(name, ELEMENT_TYPES[tensor_type.dtype], dims)


class Writer:
    """Builds `model`, one node after the other."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.model = onnx.ModelProto(ir_version=10, producer_name="poptorch_like")
        self._proto = self.model.graph
        """The graph that is being written: the model's own, or a body."""
        self._proto.name = name
        self.names = {value: f"v{i}" for i, value in enumerate(graph.values())}
        self._literals: dict[object, str] = {}
        self._body_numbers = itertools.count()
        self.size_inputs: dict[str, Any] = {}
        """The int64 inputs that hold symbolic sizes: one, or a tuple of them."""
        self.domains = {"": OPSET}
        for ports, listed in (
            (graph.inputs, self._proto.input),
            (graph.outputs, self._proto.output),
        ):
            for port, value in ports.items():
                self.names[value] = port
                listed.append(self.info(value))
        for node in graph.nodes:
            self.add(node)
        self.model.opset_import.extend(helper.make_opsetid(*item) for item in self.domains.items())

    def info(self, value: Value) -> onnx.ValueInfoProto:
        return _info(self.names[value], TensorType.of(value))

    def add(self, node: Node) -> None:
        if node.op == "Constant":
            self._initialize(self.names[node.output], constant_of(node))
        elif node.op == "Expand" and node.output.dtype == torch.bfloat16:
            self._expand_in_float(node)
        else:
            self.write(node)

    def _expand_in_float(self, node: Node) -> None:
        """It has no kernel, and the builder would move a pass's casts off it."""
        source, result = self.names[node.inputs[0]], self.names[node.output]
        wide, expanded = f"{result}.wide", f"{result}.expanded"
        self._proto.node.extend(
            [
                helper.make_node("Cast", [source], [wide], to=TensorProto.FLOAT),
                helper.make_node("Expand", [wide, self._literal(node.output.shape)], [expanded]),
                helper.make_node("Cast", [expanded], [result], to=TensorProto.BFLOAT16),
            ]
        )

    def _initialize(self, name: str, tensor: torch.Tensor) -> None:
        self._proto.initializer.append(tensor_proto(name, tensor))

    def _literal(self, numbers: int | tuple[int, ...], dtype: torch.dtype = torch.int64) -> str:
        """Each graph has its own constants, but symbolic sizes come from the outermost one."""
        home = self.model.graph if varies(numbers) else self._proto
        if (key := (numbers, dtype, home.name)) not in self._literals:
            name = f"c{len(self._literals)}"
            self._literals[key] = name
            if varies(numbers):
                with self._writing(home):
                    self._literals[key] = self._size_input(name, numbers, dtype)
            else:
                self._initialize(name, torch.tensor(numbers, dtype=dtype, device="cpu"))
        return self._literals[key]

    @contextlib.contextmanager
    def _writing(self, proto: onnx.GraphProto) -> Iterator[None]:
        outer, self._proto = self._proto, proto
        yield
        self._proto = outer

    def _size_input(self, name: str, sizes: Any, dtype: torch.dtype) -> str:
        """The name of a tensor that holds `sizes`. `name` is free for it."""
        port, shape = f"sizes/{len(self.size_inputs)}", [len(sizes)] if type(sizes) is tuple else []
        self.size_inputs[port] = sizes
        self._proto.input.append(helper.make_tensor_value_info(port, TensorProto.INT64, shape))
        if dtype == torch.int64:
            return port
        self._proto.node.append(helper.make_node("Cast", [port], [name], to=ELEMENT_TYPES[dtype]))
        return name

    def _reshaped(self, name: str, source: Shape | None, shape: Shape, result: str) -> str:
        """The name of this tensor in `shape`, which is `result` if it takes a node."""
        if source == shape:
            return name
        self._proto.node.append(helper.make_node("Reshape", [name, self._literal(shape)], [result]))
        return result

    def _body(self, graph: Graph, given: Mapping[str, tuple[str, Shape]]) -> onnx.GraphProto:
        """`given` has the name and the shape of the tensor that each input reads."""
        proto = onnx.GraphProto(name=f"body{next(self._body_numbers)}")
        self.names |= {value: f"{proto.name}.v{i}" for i, value in enumerate(graph.values())}
        with self._writing(proto):
            for port, value in graph.inputs.items():
                self.names[value] = self._reshaped(*given[port], value.shape, self.names[value])
            for node in graph.nodes:
                self.add(node)
        proto.output.extend(map(self.info, graph.outputs.values()))
        return proto

    def _write_scan(self, node: Node) -> None:
        """ONNX wants exactly those shapes outside that the body has inside."""
        scan, prefix = Scan.of(node), self.names[node.output]
        given = {port: (self.names[x], x.shape) for port, x in scan.operands.items()}
        shapes, count = [x.shape for x in scan.body.outputs.values()], len(scan.carried)
        inputs, infos = [], []
        for i, (port, x) in enumerate([*scan.operands.items()][: count + len(scan.sequences)]):
            whole = shapes[i] if i < count else x.shape
            inputs.append(self._reshaped(*given[port], whole, f"{prefix}.in{i}"))
            given[port] = name, shape = f"{prefix}.{port}", whole if i < count else whole[1:]
            infos.append(_info(name, TensorType(x.dtype, shape)))
        body = self._body(scan.body, given)
        body.input.extend(infos)
        shapes[count:] = [(scan.steps, *shape) for shape in shapes[count:]]
        pairs = list(zip(node.outputs, shapes, strict=True))
        outputs = [self.names[x] + ".out" * (x.shape != shape) for x, shape in pairs]
        attrs = {"body": body, "num_scan_inputs": len(scan.sequences)}
        for side, number in (("input", len(scan.sequences)), ("output", len(outputs) - count)):
            attrs |= {f"scan_{side}_directions": [1] * number} if scan.reverse and number else {}
        self._add_proto(node, "Scan", "", inputs, outputs, attrs)
        for name, (x, shape) in zip(outputs, pairs, strict=True):
            self._reshaped(name, shape, x.shape, self.names[x])

    def _write_if(self, node: Node) -> None:
        given = {f"{OPERAND}{i}": (self.names[x], x.shape) for i, x in enumerate(node.inputs)}
        bodies = {name: self._body(body, given) for name, body in node.bodies.items()}
        outputs = [f"{self.names[x]}.out" for x in node.outputs]
        self._add_proto(node, "If", "", [self.names[node.inputs[0]]], outputs, bodies)
        for name, x in zip(outputs, node.outputs, strict=True):
            # The two bodies may give the elements in different shapes.
            self._reshaped(name, None, x.shape, self.names[x])

    def write(self, node: Node) -> None:
        if node.op == "If":
            return self._write_if(node)
        if node.op == "Scan":
            return self._write_scan(node)
        domain, _, op = node.op.rpartition("::")
        inputs = [self.names[value] for value in node.inputs]
        attrs, out = dict(node.attrs), node.output
        if node.op in ("Reshape", "Expand"):
            inputs.append(self._literal(out.shape))
        elif node.op in REDUCTIONS:
            inputs.append(self._literal(attrs.pop("axes")))
        elif node.op == "Slice":
            axis, start, count, step = (attrs.pop(k) for k in ("axis", "start", "count", "step"))
            end = start + count * step
            bounds = (start, end if end >= 0 else -(2**63), axis, step)
            inputs += [self._literal((number,)) for number in bounds]
        elif node.op == "Pad":
            before, after = zip(*attrs.pop("pads"), strict=True)
            inputs.insert(1, self._literal(before + after))
        elif node.op == "Range":
            inputs = [self._literal(number, out.dtype) for number in (0, out.numel, 1)]
        elif node.op == "Size":
            op, inputs = "Identity", [self._literal(attrs.pop("size"))]
        elif "sizes" in attrs:  # A generated kernel reads them from its last input.
            inputs.append(self._literal(attrs.pop("sizes")))
        elif node.op == "Cast":
            attrs["to"] = ELEMENT_TYPES[attrs["to"]]
        elif node.op == "Identity":
            attrs = {}
        # An attribute is part of the model, so a symbolic size in one is fixed.
        attrs |= {
            k: tuple(map(int, v)) if type(v) is tuple else int(v)
            for k, v in attrs.items()
            if varies(v)
        }
        self._add_proto(node, op, domain, inputs, [self.names[x] for x in node.outputs], attrs)

    def _add_proto(
        self,
        node: Node,
        op: str,
        domain: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attrs: Mapping[str, Any],
    ) -> None:
        proto = self._proto.node.add(
            op_type=op,
            domain=domain,
            name=f"{node.origin.prefix}{op}_{len(self._proto.node)}",
            input=inputs,
            output=outputs,
            doc_string=str(node.origin.source or ""),
        )
        proto.attribute.extend(helper.make_attribute(*item) for item in attrs.items())
        if domain:
            self.domains.setdefault(domain, 1)
        # ONNX cannot infer a shape that an input holds.
        if domain or (node.op == "Reshape" and varies(node.output.shape)):
            self._proto.value_info.extend(map(self.info, node.outputs))
