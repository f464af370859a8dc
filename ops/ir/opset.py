"""The table of the IR's operators: each one's class, attributes, shape rule and body.

An operator that is not listed, such as one that a user's lowering names, is opaque: no pass looks
into it, and no generated kernel takes it.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from poptorch_like.ops.ir.graph import Node, Shape, Value, broadcast
from poptorch_like.ops.ir.size import hint

ShapeRule = Callable[[Node], Shape | None]
"""The shape of a node's first result, or None if its operands and attributes allow none."""
Body = Callable[..., Value | Sequence[Value]]


class OpClass(enum.Enum):
    """How an operator's result is related to its operands."""

    SOURCE = enum.auto()
    """It has no operands."""
    POINTWISE = enum.auto()
    PREDICATE = enum.auto()
    """It is pointwise, and its result is bool."""
    REDUCTION = enum.auto()
    """It reduces `axes` to size one. The extrema propagate NaN."""
    VIEW = enum.auto()
    """Each element is the operand's element at a position that is known when compiling."""
    GATHER = enum.auto()
    """Each element is the first operand's element at a position that the second one holds."""
    SCATTER = enum.auto()
    """Each element of an operand is written, or added, to a position of the result."""
    COPY = enum.auto()
    """Whole operands are copied into the result."""
    MATMUL = enum.auto()
    GROUPED = enum.auto()
    """A matmul for each group of rows. The last operand has the row at which each group ends."""
    CONVOLUTION = enum.auto()
    ATTENTION = enum.auto()
    ALONG_AXIS = enum.auto()
    """Each element may depend on a stretch of an axis, as in a softmax, a scan or a sort."""


@dataclass
class Op:
    op_class: OpClass
    shape: ShapeRule
    attrs: tuple[str, ...] = ()
    """The attributes that each node has."""
    index_inputs: tuple[int, ...] = ()
    """The operands that are indices, conditions or statistics. The others share one dtype."""
    index_outputs: tuple[int, ...] = ()
    """The results that have a dtype of their own."""
    combiner: str | None = None
    """A reduction's binary operator."""
    body: Body | None = None
    """For a composite, which ONNX lacks: `body(g, node, inputs)` builds it from other operators."""


def _stated(node: Node) -> Shape:
    """The result's shape is itself an argument of the operator."""
    return node.output.shape


def _like_first(node: Node) -> Shape:
    return node.inputs[0].shape


def _broadcast(node: Node) -> Shape:
    return broadcast(*(x.shape for x in node.inputs))


def _reduced(node: Node) -> Shape:
    return tuple(1 if i in node.attrs["axes"] else n for i, n in enumerate(node.inputs[0].shape))


def _reshaped(node: Node) -> Shape | None:
    return node.output.shape if node.output.numel == node.inputs[0].numel else None


def _expanded(node: Node) -> Shape:
    return broadcast(node.inputs[0].shape, node.output.shape)


def _transposed(node: Node) -> Shape:
    return tuple(node.inputs[0].shape[axis] for axis in node.attrs["perm"])


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _sliced(node: Node) -> Shape | None:
    axis, start, count, step = (node.attrs[key] for key in ("axis", "start", "count", "step"))
    shape = node.inputs[0].shape
    is_inside = all(
        0 <= hint(end) < hint(shape[axis]) for end in (start, start + (count - 1) * step)
    )
    return with_size(shape, axis, count) if is_inside or not count else None


def _stays_inside(node: Node, view: Shape, size: int) -> bool:
    spans = [hint((n - 1) * stride) for n, stride in zip(view, node.attrs["strides"], strict=True)]
    ends = (hint(node.attrs["offset"]) + sum(end(span, 0) for span in spans) for end in (min, max))
    return not math.prod(view) or all(0 <= end < hint(size) for end in ends)


def _strided(node: Node) -> Shape | None:
    shape = node.output.shape
    return shape if _stays_inside(node, shape, node.inputs[0].numel) else None


def _folded(node: Node) -> Shape | None:
    out = node.output
    return out.shape if _stays_inside(node, node.inputs[0].shape, out.numel) else None


def _gathered(node: Node) -> Shape:
    (table, indices), axis = node.inputs, node.attrs["axis"]
    return table.shape[:axis] + indices.shape + table.shape[axis + 1 :]


def _concatenated(node: Node) -> Shape | None:
    axis = node.attrs["axis"]
    size = sum(x.shape[axis] for x in node.inputs)
    shapes = {with_size(x.shape, axis, size) for x in node.inputs}
    return shapes.pop() if len(shapes) == 1 else None


def _padded(node: Node) -> Shape:
    pairs = zip(node.inputs[0].shape, node.attrs["pads"], strict=True)
    return tuple(size + before + after for size, (before, after) in pairs)


def _multiplied(node: Node) -> Shape | None:
    left, right = (x.shape for x in node.inputs[:2])
    left = left[::-1] if node.attrs.get("transA") else left
    right = right[::-1] if node.attrs.get("transB") else right
    if left[-1] != right[-2]:
        return None
    return (*broadcast(left[:-2], right[:-2]), left[-2], right[-1])


def _multiplied_by_panels(node: Node) -> Shape | None:
    left, (*_, panels, depth, width) = (x.shape for x in node.inputs[:2])
    columns = node.output.shape[-1]
    return (
        (*left[:-1], columns)
        if depth == left[-1] and hint(columns) <= hint(panels * width)
        else None
    )


def _attended(node: Node) -> Shape:
    query, _, value = (x.shape for x in node.inputs[:3])
    return (*query[:-1], value[-1])


def _each(ops: str, op_class: OpClass) -> dict[str, Op]:
    return {op: Op(op_class, _broadcast) for op in ops.split()}


_WINDOWS = ("strides", "pads", "dilations", "group")
_SCORES = ("scale", "dropout", "causal")

OPS: dict[str, Op] = {
    "Constant": Op(OpClass.SOURCE, _stated),
    "Size": Op(OpClass.SOURCE, lambda _: (), ("size",)),
    "Range": Op(OpClass.SOURCE, _stated),
    **_each("Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf", OpClass.PREDICATE),
    **_each("Add Sub Mul Div Mod Pow Max Min Neg Abs Sign Floor Ceil Round", OpClass.POINTWISE),
    **_each("Sqrt Exp Log Tanh Erf Sin Cos Tan Asin Acos Atan", OpClass.POINTWISE),
    **_each("Sinh Cosh Asinh Acosh Atanh And Or Xor Not", OpClass.POINTWISE),
    **_each("BitwiseAnd BitwiseOr BitwiseXor BitwiseNot", OpClass.POINTWISE),
    "BitShift": Op(OpClass.POINTWISE, _broadcast, ("direction",)),
    "Where": Op(OpClass.POINTWISE, _broadcast, index_inputs=(0,)),
    "Cast": Op(OpClass.POINTWISE, _broadcast, ("to",)),
    "Pair": Op(OpClass.POINTWISE, _broadcast, index_outputs=(0,)),
    "Unrounded": Op(OpClass.POINTWISE, _like_first, index_outputs=(0,)),
    "ReduceSum": Op(OpClass.REDUCTION, _reduced, ("axes",), combiner="Add"),
    "ReduceProd": Op(OpClass.REDUCTION, _reduced, ("axes",), combiner="Mul"),
    "ReduceMax": Op(OpClass.REDUCTION, _reduced, ("axes",), combiner="Max"),
    "ReduceMin": Op(OpClass.REDUCTION, _reduced, ("axes",), combiner="Min"),
    "Reshape": Op(OpClass.VIEW, _reshaped),
    "Expand": Op(OpClass.VIEW, _expanded),
    "Transpose": Op(OpClass.VIEW, _transposed, ("perm",)),
    "Slice": Op(OpClass.VIEW, _sliced, ("axis", "start", "count", "step")),
    "Strided": Op(OpClass.VIEW, _strided, ("strides", "offset")),
    "Gather": Op(OpClass.GATHER, _gathered, ("axis",), (1,)),
    "GatherElements": Op(OpClass.GATHER, lambda node: node.inputs[1].shape, ("axis",), (1,)),
    "ScatterElements": Op(OpClass.SCATTER, _like_first, ("axis",), (1,)),
    "IndexAdd": Op(OpClass.SCATTER, _like_first, (), (1,)),
    "IndexCopy": Op(OpClass.SCATTER, _like_first, (), (1,)),
    "Fold": Op(OpClass.SCATTER, _folded, ("strides", "offset")),
    "Identity": Op(OpClass.COPY, _like_first),
    "Concat": Op(OpClass.COPY, _concatenated, ("axis",)),
    "Pad": Op(OpClass.COPY, _padded, ("pads",)),
    "MatMul": Op(OpClass.MATMUL, _multiplied),
    "Gemm": Op(OpClass.MATMUL, _multiplied),
    "PairMatMul": Op(OpClass.MATMUL, _multiplied, index_outputs=(0,)),
    "PanelMatMul": Op(OpClass.MATMUL, _multiplied_by_panels, (), (2,), (0,)),
    "GroupedMatMul": Op(OpClass.GROUPED, _stated, ("transposed",), (2,), index_outputs=(0,)),
    "GroupedWeightGrad": Op(OpClass.GROUPED, _stated, (), (2,)),
    "Conv": Op(OpClass.CONVOLUTION, _stated, _WINDOWS),
    "ConvTranspose": Op(OpClass.CONVOLUTION, _stated, _WINDOWS),
    "ConvWeightGrad": Op(OpClass.CONVOLUTION, _stated, _WINDOWS),
    "Attention": Op(OpClass.ATTENTION, _attended, _SCORES, (3, 4)),
    "AttentionGrad": Op(OpClass.ATTENTION, lambda node: node.inputs[3].shape, _SCORES, (2, 6, 7)),
    "Softmax": Op(OpClass.ALONG_AXIS, _like_first),
    "LogSoftmax": Op(OpClass.ALONG_AXIS, _like_first),
    "CumSum": Op(OpClass.ALONG_AXIS, _like_first, (), (1,)),
    "ArgMax": Op(OpClass.ALONG_AXIS, _stated, index_outputs=(0,)),
    "ArgMin": Op(OpClass.ALONG_AXIS, _stated, index_outputs=(0,)),
    "MaxPool": Op(OpClass.ALONG_AXIS, _stated, index_outputs=(1,)),
    "TopK": Op(OpClass.ALONG_AXIS, _stated, (), (1,), (1,)),
}


def ops_of(*classes: OpClass) -> frozenset[str]:
    """The names of the operators of these classes."""
    return frozenset(name for name, op in OPS.items() if op.op_class in classes)


def is_composite(name: str) -> bool:
    return name in OPS and OPS[name].body is not None


PREDICATES = ops_of(OpClass.PREDICATE)
POINTWISE = ops_of(OpClass.POINTWISE, OpClass.PREDICATE)
VIEWS = ops_of(OpClass.VIEW)
GATHERS = ops_of(OpClass.GATHER)
GROUPED = ops_of(OpClass.GROUPED)
MOVES_DATA = ops_of(OpClass.VIEW, OpClass.GATHER, OpClass.COPY)
"""The operators that do no arithmetic."""
REDUCTIONS = {name: op.combiner for name, op in OPS.items() if op.combiner}
"""The binary operator of each reduction."""


def source_of(value: Value) -> Value:
    """The value whose memory a chain of views reads."""
    while value.node is not None and value.node.op in VIEWS:
        value = value.node.inputs[0]
    return value
