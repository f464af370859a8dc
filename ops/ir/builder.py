"""Builds graphs, and simplifies as it goes: equal nodes merge, no-ops and stacked views vanish."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from poptorch_like.ops.ir.graph import (
    Graph,
    Node,
    Origin,
    Shape,
    Signature,
    TensorType,
    Value,
    broadcast,
    contiguous_strides,
    inverse,
)
from poptorch_like.ops.ir.opset import POINTWISE, PREDICATES, REDUCTIONS, with_size
from poptorch_like.ops.ir.size import Formula, Size, always, by_magnitude, is_zero, larger, smaller

Operand = Value | bool | int | float | Size | Formula
Rewrite = Callable[[Any, Node, list[Value]], Value | Sequence[Value] | None]

# Casts from the key to these lose nothing, so a later cast may start from the original.
_EXACT_CASTS = {
    torch.bool: (torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64),
    torch.int32: (torch.int64, torch.float64),
    torch.float16: (torch.float32, torch.float64),
    torch.bfloat16: (torch.float32, torch.float64),
    torch.float32: (torch.float64,),
}


class Builder:
    """Methods take axes that are not negative, and operands of equal dtype."""

    def __init__(self) -> None:
        self.origin = Origin()
        self._inputs: dict[str, Value] = {}
        self._nodes: dict[Hashable, Node] = {}

    # Nodes

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[int] = ()) -> Value:
        """The graph input of this name, declared on first use."""
        if name not in self._inputs:
            self._inputs[name] = Value(self, dtype, tuple(shape), None)
        return self._inputs[name]

    def emit(
        self, op: str, inputs: Sequence[Value], results: Iterable[TensorType], **attrs: Any
    ) -> tuple[Value, ...]:
        """Add any node, given the types of its results. Attributes must be hashable."""
        return self._add(op, inputs, attrs, (tuple(results), *attrs.items()))

    def repeat(self, node: Node, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Like `copy`, but quicker, since it simplifies nothing. `emit` must have made `node`."""
        return self._add(node.op, inputs, node.attrs, node.signature)

    def _add(
        self, op: str, inputs: Sequence[Value], attrs: Mapping[str, Any], signature: Signature
    ) -> tuple[Value, ...]:
        origin = self.origin
        # Merging would undo a recomputation, or make one IPU wait for another.
        ipu = origin.assignment.ipu if origin.assignment else 0
        fresh = Node(op, inputs, attrs, origin, signature)
        node = self._nodes.setdefault((op, origin.recomputed, ipu, fresh.inputs, signature), fresh)
        if node is fresh:
            node.outputs = tuple([Value(self, dtype, shape, node) for dtype, shape in signature[0]])
        return node.outputs

    def op(
        self,
        op: str,
        inputs: Sequence[Value],
        shape: Sequence[int],
        dtype: torch.dtype | None = None,
        /,
        **attrs: Any,
    ) -> Value:
        """Add a node with one result, by default of its first input's dtype."""
        result = TensorType(dtype or inputs[0].dtype, tuple(shape))
        if 0 in result.shape:
            return self.full(result.shape, 0, result.dtype)
        return self.emit(op, inputs, [result], **attrs)[0]

    def copy(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        """`node` again, on other inputs of the same types."""
        op, attrs, out = node.op, node.attrs, node.output
        if op in POINTWISE:
            return [self._simplified(op, list(inputs), out.dtype, out.shape, dict(attrs))]
        if op in REDUCTIONS:
            return [self.reduce(op, inputs[0], attrs["axes"])]
        match op:
            case "Constant" if out.number is not None:
                return [self.scalar(out.number, out.dtype)]
            case "Reshape":
                return [self.reshape(inputs[0], out.shape)]
            case "Expand":
                return [self.expand(inputs[0], out.shape)]
            case "Transpose":
                return [self.transpose(inputs[0], attrs["perm"])]
            case "Slice":
                return [self.slice(inputs[0], **attrs)]
            case "Pad":
                return [self.pad(inputs[0], attrs["pads"], inputs[1])]
            case "Concat":
                return [self.concat(inputs, attrs["axis"])]
        return self.emit(op, inputs, map(TensorType.of, node.outputs), **attrs)

    def finish(self, outputs: Mapping[str, Value]) -> Graph:
        """The graph that computes `outputs`, without what they do not need."""
        return Graph(self._inputs, [*self._nodes.values()], {}).pruned(outputs)

    def inline(
        self, graph: Graph, inputs: Mapping[str, Value], rewrite: Rewrite | None = None
    ) -> dict[str, Value]:
        """Copy `graph` in. `rewrite(g, node, inputs)` replaces a node, or returns None."""
        new = {value: inputs[name] for name, value in graph.inputs.items()}
        for node in graph.nodes:
            self.origin = node.origin
            operands = [new[value] for value in node.inputs]
            results = rewrite(self, node, operands) if rewrite else None
            if results is None:
                results = self.copy(node, operands)
            results = [results] if isinstance(results, Value) else results
            new.update(zip(node.outputs, results, strict=True))
        return {name: new[value] for name, value in graph.outputs.items()}

    def rebuild(self, graph: Graph, rewrite: Rewrite | None = None) -> Graph:
        """A rewritten copy of `graph`: the shape of most passes."""
        inputs = {name: self.input(name, v.dtype, v.shape) for name, v in graph.inputs.items()}
        return self.finish(self.inline(graph, inputs, rewrite))

    def discard(self) -> None:
        """Make all its graphs unusable. Their cycles would wait for the garbage collector."""
        for node in self._nodes.values():
            node.outputs = ()
        self._nodes.clear()
        self._inputs.clear()

    # Constants

    def constant(self, tensor: torch.Tensor) -> Value:
        if tensor.numel() == 1:
            return self.full(tensor.shape, tensor.item(), tensor.dtype)
        return self.emit("Constant", (), [TensorType.of(tensor)], value=tensor)[0]

    def scalar(self, number: bool | int | float | Size | Formula, dtype: torch.dtype) -> Value:
        if isinstance(number, Size):
            return self.cast(self.op("Size", (), (), torch.int64, size=number), dtype)
        if isinstance(number, Formula):
            operands = (self.scalar(x, torch.float64) for x in number.operands)
            return self.cast(self.apply(number.op, *operands), dtype)
        number = _convert(number, dtype)
        # The spelling tells -0.0 from 0.0, and lets NaN equal itself.
        key = ("Constant", dtype, repr(number))
        if key not in self._nodes:
            node = self._nodes[key] = Node("Constant", (), {"number": number}, Origin())
            node.outputs = (Value(self, dtype, (), node),)
        return self._nodes[key].output

    def full(self, shape: Sequence[int], fill: Operand, dtype: torch.dtype) -> Value:
        if 0 in shape:
            return self.emit("Constant", (), [TensorType(dtype, tuple(shape))])[0]
        return self.expand(self.cast(fill, dtype), shape)

    def iota(self, size: int, dtype: torch.dtype = torch.int64, trailing: int = 0) -> Value:
        """0, 1, ... `size` - 1, followed by `trailing` axes of size one."""
        counted = self.op("Range", (), (size,), torch.int32 if size < 2**31 else torch.int64)
        return self.reshape(self.cast(counted, dtype), (size,) + (1,) * trailing)

    # Pointwise

    def apply(self, op: str, *operands: Operand, **attrs: Any) -> Value:
        """A pointwise op, with broadcasting. Python numbers take the tensors' dtype."""
        typed = operands[1:] if op == "Where" else operands
        dtype = next(x.dtype for x in typed if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.scalar(x, dtype) for x in operands]
        assert all(x.dtype == dtype for x in values[-len(typed) :]), (op, values)
        shape = broadcast(*(x.shape for x in values))
        result = torch.bool if op in PREDICATES else attrs.get("to", dtype)
        if 0 in shape:
            return self.full(shape, 0, result)
        return self._simplified(op, values, result, shape, attrs)

    def _simplified(
        self, op: str, values: list[Value], dtype: torch.dtype, shape: Shape, attrs: dict[str, Any]
    ) -> Value:
        # Compute before expanding: it is less work, and it uncovers constants.
        unexpanded = [x.node.inputs[0] if x.node and x.node.op == "Expand" else x for x in values]
        value = self._folded(op, unexpanded, dtype)
        if value is None:
            least = shape if unexpanded == values else broadcast(*(x.shape for x in unexpanded))
            value = self._pointwise(op, unexpanded, TensorType(dtype, least), attrs)
        return value if value.shape == shape and unexpanded == values else self.expand(value, shape)

    def _pointwise(
        self, op: str, values: list[Value], result_type: TensorType, attrs: dict[str, Any]
    ) -> Value:
        return self.emit(op, values, (result_type,), **attrs)[0]

    def _folded(self, op: str, values: list[Value], dtype: torch.dtype) -> Value | None:
        first, last = values[0], values[-1]
        if op == "Cast":
            if first.dtype == dtype:
                return first
            if first.number is not None and (
                dtype.is_floating_point or math.isfinite(first.number)
            ):
                return self.scalar(first.number, dtype)
            inner = first.made_by("Cast")
            if inner and first.dtype in _EXACT_CASTS.get(inner.inputs[0].dtype, ()):
                return self.cast(inner.inputs[0], dtype)
        elif op == "Where" and first.number is not None:
            return values[1] if first.number else last
        elif op == "Not" and (inner := first.made_by("Not")):
            return inner.inputs[0]
        elif op == "Not" and first.number is not None:
            return self.scalar(not first.number, dtype)
        elif (op == "Or" and first.number) or (op in ("Mul", "Div", "And") and last.number == 1):
            return first
        elif op in ("Mul", "And") and first.number == 1:
            return last
        elif op in ("Add", "Sub", "Or") and last.number == 0 and not dtype.is_floating_point:
            return first
        return None

    def cast(self, x: Operand, dtype: torch.dtype) -> Value:
        if not isinstance(x, Value):
            return self.scalar(x, dtype)
        return x if x.dtype == dtype else self.apply("Cast", x, to=dtype)

    def where(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        return self.apply("Where", condition, then, otherwise)

    def clamp(self, x: Value, low: Operand, high: Operand) -> Value:
        return self.apply("Min", self.apply("Max", x, low), high)

    # Views

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        known = math.prod(size for size in shape if size != -1)
        shape = tuple(x.numel // max(known, 1) if size == -1 else size for size in shape)
        assert math.prod(shape) == x.numel, (x, shape)
        if node := x.made_by("Reshape"):
            x = node.inputs[0]
        if (node := x.made_by("Expand")) and node.inputs[0].numel == 1:
            return self.expand(self.reshape(node.inputs[0], ()), shape)
        if x.shape == shape:
            return x
        return self.expand(x, shape) if x.number is not None else self.op("Reshape", [x], shape)

    def unsqueeze(self, x: Value, axis: int) -> Value:
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        if node := x.made_by("Expand"):
            x = node.inputs[0]
        if x.shape == tuple(shape):
            return x
        if x.numel == math.prod(shape) and x.number is None:
            return self.reshape(x, shape)
        return self.op("Expand", [x], shape)

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        if node := x.made_by("Transpose"):
            x, perm = node.inputs[0], [node.attrs["perm"][axis] for axis in perm]
        shape = [x.shape[axis] for axis in perm]
        moved = [axis for axis in perm if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        if node := x.made_by("Expand"):
            source = node.inputs[0]
            source = self.reshape(source, (1,) * (x.rank - source.rank) + source.shape)
            return self.expand(self.transpose(source, perm), shape)
        return self.op("Transpose", [x], shape, perm=tuple(perm))

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        perm = [axis for axis in range(x.rank) if axis != source]
        perm.insert(destination, source)
        return self.transpose(x, perm)

    def slice(self, x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
        """`count` entries of `axis`, from `start`. The step may be negative."""
        if count == x.shape[axis] and (step == 1 or count == 1):
            return x
        shape = with_size(x.shape, axis, count)
        if (node := x.made_by("Expand")) and node.inputs[0].numel == 1:
            return self.expand(self.reshape(node.inputs[0], ()), shape)
        if (node := x.made_by("Concat")) and node.attrs["axis"] == axis and step == 1:
            begin = 0
            for part in node.inputs:
                if always(begin, start) and always(start + count, begin + part.shape[axis]):
                    return self.slice(part, axis, start - begin, count)
                begin += part.shape[axis]
        return self.op("Slice", [x], shape, axis=axis, start=start, count=count, step=step)

    def flip(self, x: Value, axes: Iterable[int]) -> Value:
        for axis in axes:
            x = self.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
        return x

    def strided(self, x: Value, shape: Sequence[int], strides: Sequence[int], offset: int) -> Value:
        """`torch.as_strided` over the elements of `x` in row-major order."""
        order = _dense_order(shape, strides, x.numel)
        if order is None:
            return self.op("Strided", [x], shape, strides=tuple(strides), offset=offset)
        return self.transpose(self.reshape(x, [shape[axis] for axis in order]), inverse(order))

    def fold(self, x: Value, shape: Sequence[int], strides: Sequence[int], offset: int) -> Value:
        """The adjoint of `strided`: zeros of `shape`, plus each element of `x` at its index."""
        if x.numel == 0:
            return self.full(shape, 0, x.dtype)
        order = _dense_order(x.shape, strides, math.prod(shape))
        if order is None:
            return self.op("Fold", [x], shape, strides=tuple(strides), offset=offset)
        return self.reshape(self.transpose(x, order), shape)

    # Structure

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        parts = [part for part in parts if part.shape[axis]] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.op("Concat", parts, shape, axis=axis)

    def pad(self, x: Value, pads: Sequence[tuple[int, int]], fill: Operand = 0) -> Value:
        """Add `(before, after)` entries to each axis. Negative amounts crop."""
        shape = [size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)]
        for axis, (before, after) in enumerate(pads):
            kept = x.shape[axis] + smaller(before, 0) + smaller(after, 0)
            x = self.slice(x, axis, larger(-before, 0), larger(kept, 0))
        if x.numel == 0:
            return self.full(shape, fill, x.dtype)
        pads = tuple((larger(before, 0), larger(after, 0)) for before, after in pads)
        if all(is_zero(amount) for pair in pads for amount in pair):
            return x
        return self.op("Pad", [x, self.cast(fill, x.dtype)], shape, pads=pads)

    def gather(self, x: Value, index: Value, axis: int) -> Value:
        """`x` at `index` along `axis`. The indices must lie in range."""
        shape = x.shape[:axis] + index.shape + x.shape[axis + 1 :]
        return self.op("Gather", [x, index], shape, axis=axis)

    def reduce(self, op: str, x: Value, axes: Iterable[int]) -> Value:
        """Reduce `axes` to size one."""
        axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        if x.numel == 0:
            return self.full(shape, neutral(REDUCTIONS[op], x.dtype), x.dtype)
        return self.op(op, [x], shape, axes=axes) if axes else x

    def sum(self, x: Value, axes: Iterable[int]) -> Value:
        return self.reduce("ReduceSum", x, axes)

    def any(self, x: Value, axes: Iterable[int]) -> Value:
        return self.reduce("ReduceMax", self.cast(x, torch.int32), axes) > 0

    def matmul(self, a: Value, b: Value) -> Value:
        """The product of two matrices, or of two equally long batches of them."""
        assert a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2], (a, b)
        shape = (*a.shape[:-1], b.shape[-1])
        if a.dtype == torch.uint32:  # torch multiplies none of those: each is a `Pair` of bfloat16.
            return self.op("PairMatMul", [a, b], shape, torch.float32)
        if a.shape[-1] == 0:
            return self.full(shape, 0, a.dtype)
        return a * b if a.shape[-1] == 1 else self.op("MatMul", [a, b], shape)


def neutral(op: str, dtype: torch.dtype) -> bool | int | float:
    """The identity element of the binary `op`."""
    if op in ("Add", "Mul"):
        return int(op == "Mul")
    if dtype == torch.bool:
        return op == "Min"
    if dtype.is_floating_point:
        return math.inf if op == "Min" else -math.inf
    return torch.iinfo(dtype).max if op == "Min" else torch.iinfo(dtype).min


def _convert(number: bool | int | float, dtype: torch.dtype) -> bool | int | float:
    if dtype == torch.bool:
        return bool(number)
    if dtype.is_floating_point:
        return _rounded(float(number).hex(), dtype)
    low = torch.iinfo(dtype).min
    return (int(number) - low) % 2 ** (8 * dtype.itemsize) + low


@functools.lru_cache(1024)
def _rounded(spelling: str, dtype: torch.dtype) -> float:
    """Unlike the number, its spelling tells -0.0 from 0.0."""
    return torch.tensor(float.fromhex(spelling), dtype=torch.float64, device="cpu").to(dtype).item()


def _dense_order(shape: Sequence[int], strides: Sequence[int], total: int) -> list[int] | None:
    """The axes from slowest to fastest, if the view covers `total` elements once each."""
    order = sorted(range(len(shape)), key=lambda axis: by_magnitude(strides[axis]), reverse=True)
    dense = contiguous_strides([shape[axis] for axis in order])
    fits = all(shape[a] == 1 or strides[a] == s for a, s in zip(order, dense, strict=True))
    return order if fits and math.prod(shape) == total else None
