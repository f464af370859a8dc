"""A graph as a standard ONNX model from which the very same graph can be read back."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from onnx import AttributeProto, helper

from poptorch_like.compiler.formats.stored_sizes import parse_sizes
from poptorch_like.compiler.passes.legalize import expand_composites
from poptorch_like.compiler.records import FormatError
from poptorch_like.ops.ir import Builder, Graph, Node, Origin, TensorType, Value, opset
from poptorch_like.ops.ir.onnx import ELEMENT_TYPES, OPSET, Writer, constant_of, tensor_proto
from poptorch_like.ops.ir.opset import REDUCTIONS
from poptorch_like.ops.ir.scan import CARRIED, OUTER, SLICE, Scan, result_ports, with_bodies
from poptorch_like.ops.ir.size import varies
from poptorch_like.ops.ir.variables import Variables
from poptorch_like.ops.ir.verify import verify

DOMAIN = "poptorch_like"
_DTYPES: dict[int, torch.dtype] = {number: dtype for dtype, number in ELEMENT_TYPES.items()}


def write_graph(graph: Graph, name: str, number_of: Callable[[Origin], int]) -> bytes:
    """Each node's metadata has the number of its origin."""
    return bytes(_StoringWriter(graph, name, number_of).model.SerializeToString())


def with_own_outputs(graph: Graph) -> Graph:
    """Afterwards the last nodes are an Identity for each output, since ONNX names a value once."""
    graph = with_bodies(graph, with_own_outputs)
    copies = {port: Node("Identity", [x], {}, Origin()) for port, x in graph.outputs.items()}
    for node in copies.values():
        node.outputs = (Value(node.inputs[0].g, *TensorType.of(node.inputs[0]), node),)
    outputs = {port: node.output for port, node in copies.items()}
    return Graph(graph.inputs, [*graph.nodes, *copies.values()], outputs)


def require_standard(node: Node) -> None:
    if not onnx.defs.has(node.op.removeprefix("::")):
        raise FormatError(f"{node.op} is not a standard ONNX operator")


class _StoringWriter(Writer):
    def __init__(self, graph: Graph, name: str, number_of: Callable[[Origin], int]) -> None:
        self._number_of = number_of
        self._overloads: dict[object, str] = {}
        graph = with_own_outputs(graph)
        graphs = [graph, *(body for node in graph.all_nodes() for body in node.bodies.values())]
        self._outputs = {value for each in graphs for value in each.outputs.values()}
        super().__init__(graph, name)

    def add(self, node: Node) -> None:
        nodes, outputs = self._proto.node, [self.names[value] for value in node.outputs]
        if node.op == "Constant":
            value = tensor_proto("", constant_of(node))
            nodes.append(helper.make_node("Constant", [], outputs, value=value))
        elif opset.is_composite(node.op):
            inputs = [self.names[value] for value in node.inputs]
            proto = nodes.add(op_type=node.op, domain=DOMAIN, input=inputs, output=outputs)
            values = (*node.inputs, *node.outputs)
            if not (node.varies or any(varies(value.shape) for value in values)):
                proto.overload = self._function(node)
            proto.attribute.extend(_numbers(node, name) for name in node.attrs)
            self.domains[DOMAIN] = 1
        else:
            self.write(node)
            if "::" in node.op:
                nodes[-1].metadata_props.add(key="verbatim", value="1")
            else:
                require_standard(node)
            nodes[-1].ClearField("doc_string")
        nodes[-1].metadata_props.add(key="origin", value=str(self._number_of(node.origin)))
        if node.op != "Constant":
            inner = (value for value in node.outputs if value not in self._outputs)
            self._proto.value_info.extend(map(self.info, inner))

    def _size_input(self, name: str, sizes: Any, dtype: torch.dtype) -> str:
        shape = [len(sizes)] if type(sizes) is tuple else []
        info = helper.make_tensor_value_info(name, ELEMENT_TYPES[dtype], shape, str(sizes))
        self.model.graph.input.append(info)
        return name

    def _function(self, node: Node) -> str:
        """A body has static shapes, so each use of a composite on other types is an overload."""
        key = (node.op, *node.attrs.items(), *map(TensorType.of, (*node.inputs, *node.outputs)))
        if key not in self._overloads:
            overload = self._overloads[key] = str(len(self._overloads))
            g = Builder()
            inputs = {
                f"x{i}": g.input(f"x{i}", x.dtype, x.shape) for i, x in enumerate(node.inputs)
            }
            tensor_types = map(TensorType.of, node.outputs)
            results = g.emit(node.op, list(inputs.values()), tensor_types, **node.attrs)
            outputs = {f"y{i}": value for i, value in enumerate(results)}
            body = Writer(with_own_outputs(expand_composites(g.finish(outputs))), "").model.graph
            nodes = [helper.make_node("Constant", [], [x.name], value=x) for x in body.initializer]
            function = self.model.functions.add(name=node.op, domain=DOMAIN, overload=overload)
            function.input.extend(inputs)
            function.output.extend(outputs)
            function.attribute.extend(node.attrs)
            function.node.extend([*nodes, *body.node])
            function.opset_import.append(helper.make_opsetid("", OPSET))
        return self._overloads[key]


def _numbers(node: Node, name: str) -> AttributeProto:
    value = node.attrs[name]
    if varies(value):
        return helper.make_attribute(name, str(value))
    if isinstance(value, int):
        return helper.make_attribute(name, int(value))
    if isinstance(value, float):
        return helper.make_attribute(name, value)
    if isinstance(value, tuple) and all(isinstance(item, int) for item in value):
        return helper.make_attribute(name, value, attr_type=AttributeProto.INTS)
    raise FormatError(f"the attribute {name} of {node.op} is not made of numbers")


def read_graph(data: bytes, origins: Sequence[Origin], variables: Variables | None = None) -> Graph:
    """Only known operators pass, with attributes of the types that their schemas give."""
    try:
        model = onnx.load_model_from_string(data)
        graph = _Reader(model.graph, origins, variables).read()
        # Generated kernels rely on the shapes.
        onnx.shape_inference.infer_shapes(model, strict_mode=True)
        # ONNX cannot follow symbolic sizes, and is lenient with bodies.
        if variables or any(node.bodies for node in graph.nodes):
            verify(graph)
    except (FormatError, MemoryError):
        raise
    except Exception as error:
        raise FormatError(f"a program is malformed ({error!r:.300})") from error
    return graph


class _Reader:
    """Reads the model's own graph, or a body within `outer`."""

    def __init__(
        self,
        proto: onnx.GraphProto,
        origins: Sequence[Origin],
        variables: Variables | None,
        outer: "_Reader | None" = None,
    ) -> None:
        self._g, self._proto, self._origins = Builder(), proto, origins
        self._variables, self._outer = variables, outer
        self._literals = {tensor.name: _tensor(tensor).tolist() for tensor in proto.initializer}
        sizes = {x.name: parse_sizes(x.doc_string, variables) for x in proto.input if x.doc_string}
        self._literals |= sizes | (outer._literals if outer else {})
        described = itertools.chain(proto.input, proto.value_info)
        self._types = {x.name: _type(x, variables) for x in described}
        self._names = [x.name for x in proto.input if x.name not in sizes]
        self._values: dict[str, Value] = {}
        self._inputs: dict[str, Value] = {}
        self._captured: list[Value] = []
        """The values of the graph around a body that it reads."""

    def read(self, ports: Sequence[str] | None = None) -> Graph:
        """The graph, whose inputs have these names in place of their own."""
        for name, port in zip(self._names, ports or self._names, strict=True):
            self._values[name] = self._inputs[port] = self._g.input(port, *self._types[name])
        results = {x.name for x in self._proto.output}
        outputs: dict[str, Value] = {}
        nodes: dict[Node, None] = {}
        for node in self._proto.node:
            if node.op_type == "Identity" and node.output[0] in results:
                outputs[node.output[0]] = self._find(node.input[0])
                continue
            metadata = {item.key: item.value for item in node.metadata_props}
            self._g.origin = self._origins[int(metadata["origin"])]
            made = self._verbatim(node) if "verbatim" in metadata else self._read(node)
            self._values.update(zip(node.output, made, strict=True))
            nodes.update(dict.fromkeys(x.node for x in made if x.node))
        if self._outer:
            outputs = result_ports(outputs[x.name] for x in self._proto.output)
        return Graph(self._inputs, list(nodes), outputs)

    def _find(self, name: str) -> Value:
        if name not in self._values and self._outer:
            port, value = f"{OUTER}{len(self._captured)}", self._outer._find(name)
            self._captured.append(value)
            self._values[name] = self._inputs[port] = self._g.input(port, *TensorType.of(value))
        return self._values[name]

    def _scan(self, node: onnx.NodeProto) -> Sequence[Value]:
        attrs = {attribute.name: attribute for attribute in node.attribute}
        operands, sliced = [*map(self._find, node.input)], attrs["num_scan_inputs"].i
        carried, reverse = len(operands) - sliced, "scan_input_directions" in attrs
        ports = [f"{CARRIED}{i}" for i in range(carried)] + [f"{SLICE}{i}" for i in range(sliced)]
        inner = _Reader(attrs["body"].g, self._origins, self._variables, self)
        body = inner.read(ports)
        scan = Scan(body, operands[:carried], operands[carried:], inner._captured, reverse)
        results = scan.emit(self._g)
        if [*map(TensorType.of, results)] != [self._types[name] for name in node.output]:
            raise FormatError("the results of a Scan do not fit its body")
        return results

    def _verbatim(self, node: onnx.NodeProto) -> Sequence[Value]:
        """An operator that the user named. No pass looks into it, and no kernel takes it."""
        if node.domain.startswith(DOMAIN):
            raise FormatError(f"it calls into the domain {node.domain:.100}")
        inputs = [self._find(name) for name in node.input]
        tensor_types = [self._types[name] for name in node.output]
        attrs = {attribute.name: _value(attribute) for attribute in node.attribute}
        return self._g.emit(f"{node.domain}::{node.op_type}", inputs, tensor_types, **attrs)

    def _read(self, node: onnx.NodeProto) -> Sequence[Value]:
        op, g = node.op_type, self._g
        if (op, node.domain) == ("Constant", ""):
            tensor = _tensor(node.attribute[0].t)
            if not tensor.ndim:
                return [g.scalar(tensor.item(), tensor.dtype)]
            content = {"value": tensor} if tensor.numel() else {}
            return g.emit(op, (), [TensorType.of(tensor)], **content)
        if (op, node.domain) == ("Scan", ""):
            return self._scan(node)
        attrs = _attributes(node, self._variables)
        tensor_types = [self._types[name] for name in node.output]
        inputs = [self._find(name) for name in node.input if name not in self._literals]
        literals = [self._literals[name] for name in node.input if name in self._literals]
        if op in REDUCTIONS:
            attrs["axes"] = tuple(literals[0])
        elif op == "Slice":
            (start,), _, (axis,), (step,) = literals
            attrs = {
                "axis": axis,
                "start": start,
                "count": tensor_types[0].shape[axis],
                "step": step,
            }
        elif op == "Pad":
            rank = inputs[0].rank
            attrs["pads"] = tuple(zip(literals[0][:rank], literals[0][rank:], strict=True))
        elif op == "Identity" and literals:
            op, attrs = "Size", {"size": literals[0]}
        elif op == "Cast":
            attrs["to"] = _DTYPES[attrs["to"]]
        results = g.emit(op, inputs, tensor_types, **attrs)
        # Generated kernels check no address, and ONNX's own rules let a view reach too far.
        rule, made = opset.OPS.get(op), results[0].node
        if rule and made and op in (*opset.VIEWS, "Fold") and rule.shape(made) != results[0].shape:
            raise FormatError(f"a {op} reaches outside its tensor")
        return results


def _attributes(node: onnx.NodeProto, variables: Variables | None) -> dict[str, Any]:
    """Text passes only where ONNX's schema has it, and is then only ever compared."""
    op, is_composite = node.op_type, node.domain == DOMAIN and opset.is_composite(node.op_type)
    if not is_composite and (node.domain or not onnx.defs.has(op)):
        name = f"{node.domain}::{op}" if node.domain else op
        raise FormatError(f"it uses the operator {name:.100}, which this release does not know")
    schema: dict[str, Any] = {} if is_composite else onnx.defs.get_schema(op, OPSET).attributes
    attrs = {}
    for attribute in node.attribute:
        if is_composite and variables and attribute.type == AttributeProto.STRING:
            attrs[attribute.name] = parse_sizes(_value(attribute), variables)
            continue
        if is_composite:
            fits = attribute.type in (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT)
        else:
            fits = attribute.name in schema and schema[attribute.name].type.value == attribute.type
        if not fits:
            raise FormatError(f"{op} has an unknown attribute {attribute.name:.100}")
        attrs[attribute.name] = _value(attribute)
    return attrs


def _value(attribute: AttributeProto) -> Any:
    def plain(item: Any) -> Any:
        if not isinstance(item, int | float | bytes):
            raise FormatError(f"the attribute {attribute.name:.100} is neither numbers nor text")
        return item.decode() if isinstance(item, bytes) else item

    value = helper.get_attribute_value(attribute)
    return tuple(map(plain, value)) if isinstance(value, list) else plain(value)


def _type(info: onnx.ValueInfoProto, variables: Variables | None) -> TensorType:
    tensor = info.type.tensor_type
    shape = tuple(
        parse_sizes(dim.dim_param, variables) if dim.dim_param else dim.dim_value
        for dim in tensor.shape.dim
    )
    if any(size < 0 for size in shape):
        raise FormatError(f"{info.name:.100} has a negative size")
    return TensorType(_DTYPES[tensor.elem_type], shape)


def _tensor(proto: onnx.TensorProto) -> torch.Tensor:
    dtype, data = _DTYPES[proto.data_type], bytearray(proto.raw_data)
    flat = (
        torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    )
    return flat.reshape(tuple(proto.dims))
