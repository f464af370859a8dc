"""Checks that a graph is well formed: its order, its attributes, its shapes and its dtypes."""

from collections.abc import Iterator

import torch

from poptorch_like.ops.ir.graph import NEXT, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.opset import OPS, OpClass
from poptorch_like.ops.ir.scan import SLICE, Scan


class InvalidGraphError(Exception):
    """A graph breaks a rule of the IR. That is a fault of the code that built it."""


def verify(graph: Graph) -> None:
    """Raise `InvalidGraphError` for the first node or output that is wrong."""
    defined = set(graph.inputs.values())
    for number, node in enumerate(graph.nodes):
        for problem in _problems(node, defined):
            where = f", from {node.origin.source}" if node.origin.source else ""
            operands = ", ".join(str(TensorType.of(x)) for x in node.inputs)
            raise InvalidGraphError(f"node {number}, {node.op}({operands}){where}, {problem}")
        defined.update(node.outputs)
    for port, value in graph.outputs.items():
        if value not in defined:
            raise InvalidGraphError(f"no node computes the output {port}")
        old = graph.inputs.get(port.removeprefix(NEXT)) if port.startswith(NEXT) else None
        if old is not None and (old.dtype, old.numel) != (value.dtype, value.numel):
            raise InvalidGraphError(f"{port} is {TensorType.of(value)}, unlike its input")


def _problems(node: Node, defined: set[Value]) -> Iterator[str]:
    for position, value in enumerate(node.inputs):
        if value not in defined:
            yield f"reads its operand {position}, {value!r}, before anything has computed it"
    if any(value in defined or value.node is not node for value in node.outputs):
        yield "has a result that another node also has"
    for body in node.bodies.values():
        verify(body)
    if node.op == "Scan" and not _fits_its_body(node):
        yield "does not fit its body"
    if (op := OPS.get(node.op)) is None:
        return
    if absent := [name for name in op.attrs if name not in node.attrs]:
        yield f"lacks the attribute {absent[0]}"
    try:
        shape = op.shape(node)
    except (AssertionError, IndexError, ValueError):
        shape = None
    if shape != node.output.shape:
        yield f"cannot give the shape {list(node.output.shape)}"
    dtypes = {x.dtype for i, x in enumerate(node.inputs) if i not in op.index_inputs}
    is_predicate = op.op_class is OpClass.PREDICATE
    expected = {torch.bool} if is_predicate else {node.attrs["to"]} if node.op == "Cast" else dtypes
    if len(dtypes) > 1:
        yield "has operands of different dtypes"
    if node.inputs and 0 not in op.index_outputs and node.output.dtype not in expected:
        yield f"cannot give the dtype {node.output.dtype}"


def _fits_its_body(node: Node) -> bool:
    scan = Scan.of(node)
    results, count = list(scan.body.outputs.values()), len(scan.carried)
    if not scan.sequences or not count <= len(results) == len(node.outputs):
        return False
    operands = scan.operands
    if not scan.body.inputs.keys() <= operands.keys():
        return False
    pairs = [(operands[k], x, k.startswith(SLICE)) for k, x in scan.body.inputs.items()]
    pairs += [(x, results[i], i >= count) for i, x in enumerate(node.outputs)]
    pairs += [(x, results[i], False) for i, x in enumerate(scan.carried)]
    return all(x.shape[:1] == (scan.steps,) for x in scan.sequences) and all(
        (whole.dtype, whole.numel) == (part.dtype, part.numel * (scan.steps if is_stack else 1))
        for whole, part, is_stack in pairs
    )
