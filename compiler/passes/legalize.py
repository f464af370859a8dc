"""Rewrites a graph into the standard ops and dtypes for which a provider has right kernels.

It expands composites, works around the kernels of ONNX Runtime that are wrong on some values,
and computes in a fallback dtype where a kernel is missing.
"""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources

import torch

from poptorch_like.compiler.passes.float64 import DOUBLE_FORMS
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.builder import neutral
from poptorch_like.ops.ir.opset import MOVES_DATA, OPS, PREDICATES, REDUCTIONS, is_composite
from poptorch_like.ops.ir.size import may_exceed, varies
from poptorch_like.ops.registry import HALF_TYPES, compute_type, is_in_forward
from poptorch_like.options.log import warn

# What to compute in where a dtype has no kernel, best first.
_FALLBACK_DTYPES = {
    **dict.fromkeys(HALF_TYPES, (torch.float32,)),
    **dict.fromkeys(
        (torch.bool, torch.uint8, torch.int8, torch.int16),
        (torch.int32, torch.int64, torch.float32),
    ),
    torch.int32: (torch.int64, torch.float64, torch.float32),
    **dict.fromkeys((torch.uint16, torch.uint32), (torch.int64,)),
    torch.int64: (torch.float64, torch.float32),
    torch.float64: (torch.float32,),
}
_COPIES = MOVES_DATA - {"Pad"}
_NARROW_TYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32)
_LONGEST_SUM, _BLOCK = 2048, 256


@dataclass(frozen=True)
class Provider:
    """What an execution provider of ONNX Runtime can compute."""

    name: str
    avoids_half: bool
    """Whether half arithmetic goes by float32 even where it has a kernel."""
    sums_drift: bool
    """Whether a long sum loses precision, because the kernel keeps one running total."""
    loses_negative_zero: bool = False
    """Whether Where turns -0.0 into 0.0 in its first choice. It keeps it in the second."""

    @functools.cached_property
    def kernel_types(self) -> dict[str, frozenset[torch.dtype]]:
        """The dtypes of each op's kernels at opset 21, from ONNX Runtime 1.32's registry."""
        table = json.loads(resources.files(__package__).joinpath("provider_types.json").read_text())
        return {
            op: frozenset(getattr(torch, name) for name in names.split())
            for op, names in table[self.name].items()
        }


# The CPU's half kernels are few, and it would drop our roundings along with its own.
CPU = Provider("cpu", avoids_half=True, sums_drift=True, loses_negative_zero=True)
CUDA = Provider("cuda", avoids_half=False, sums_drift=False)


def expand_composites(graph: Graph, keep: Callable[[Node], bool] = lambda node: False) -> Graph:
    """Afterwards only the composites to `keep` remain."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Value | Sequence[Value] | None:
        body = OPS[node.op].body if node.op in OPS else None
        return body(g, node, inputs) if body and not keep(node) else None

    while any(is_composite(node.op) and not keep(node) for node in graph.nodes):
        graph = Builder().rebuild(graph, rewrite)
    return graph


def legalize(
    graph: Graph, provider: Provider, skip: Callable[[Node], bool] = lambda node: False
) -> Graph:
    """Afterwards the provider can run every node but those to `skip`, and gets torch's results."""

    def work_around(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
        return None if skip(node) else _replacement(g, node, inputs, provider)

    def retype(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        return None if skip(node) else _retyped(g, node, inputs, provider)

    graph = Builder().rebuild(expand_composites(graph, skip), work_around)
    return Builder().rebuild(expand_composites(graph, skip), retype)


def is_legal(node: Node, provider: Provider) -> bool:
    """Whether `legalize` would leave this node as it is."""
    g = Builder()
    g.origin = node.origin
    inputs = [g.input(str(i), x.dtype, x.shape) for i, x in enumerate(node.inputs)]
    rules = (_replacement, _retyped)
    return not is_composite(node.op) and all(f(g, node, inputs, provider) is None for f in rules)


def _replacement(g: Builder, node: Node, inputs: list[Value], provider: Provider) -> Value | None:
    if node.op in DOUBLE_FORMS and node.output.dtype == torch.float64:
        has_kernel = torch.float64 in provider.kernel_types.get(node.op, ())
        return None if has_kernel else DOUBLE_FORMS[node.op](g, node, inputs)
    return _worked_around(g, node, inputs, provider)


def _retyped(
    g: Builder, node: Node, inputs: list[Value], provider: Provider
) -> Sequence[Value] | None:
    op = OPS.get(node.op)
    index_inputs, index_outputs = (op.index_inputs, op.index_outputs) if op else ((), ())
    typed = [i for i in range(len(inputs)) if i not in index_inputs]
    supported = provider.kernel_types.get(node.op)
    if not typed or supported is None or node.op == "Cast" or node.bodies:
        return None
    dtype = inputs[typed[0]].dtype
    avoided = provider.avoids_half and dtype in HALF_TYPES and node.op not in _COPIES
    wider = next((other for other in _FALLBACK_DTYPES.get(dtype, ()) if other in supported), None)
    if wider is None or (dtype in supported and not avoided):
        return None
    if wider.itemsize < dtype.itemsize:
        warn(
            f"The {provider.name} provider has no {dtype} {node.op}, so it is computed in {wider}."
        )
    operands = [
        g.cast(x, wider) if i in typed and x.dtype == dtype else x for i, x in enumerate(inputs)
    ]
    result_types = [
        TensorType(out.dtype if node.op in PREDICATES or i in index_outputs else wider, out.shape)
        for i, out in enumerate(node.outputs)
    ]
    results = g.emit(node.op, operands, result_types, **node.attrs)
    return [g.cast(new, old.dtype) for new, old in zip(results, node.outputs, strict=True)]


def _worked_around(g: Builder, node: Node, inputs: list[Value], provider: Provider) -> Value | None:
    """The node's value as torch computes it, or None if ONNX Runtime's kernel agrees."""
    op, dtype = node.op, node.output.dtype
    if op in ("Max", "Min") and dtype == torch.int64:
        return _combined(op, *inputs)
    if op == "Where" and provider.loses_negative_zero and dtype.is_floating_point:
        return _where_with_signs(g, *inputs) if is_in_forward(node.origin) else None
    if op not in REDUCTIONS:
        return None
    x, axes = inputs[0], node.attrs["axes"]
    if not dtype.is_floating_point:
        if op == "ReduceSum":
            return _integer_sum(g, x, axes)
        if op != "ReduceProd" and dtype == torch.int64 and varies(x.shape):
            return _extremum_by_words(g, op, x, axes)
        if op == "ReduceProd" or dtype == torch.int64:
            return functools.reduce(functools.partial(_by_halves, REDUCTIONS[op]), axes, x)
    elif op in ("ReduceMax", "ReduceMin"):
        # The kernels drop a NaN unless it comes first.
        return g.where(g.any(g.apply("IsNaN", x), axes), math.nan, g.reduce(op, x, axes))
    elif (
        op == "ReduceSum"
        and provider.sums_drift
        and may_exceed(math.prod(x.shape[axis] for axis in axes), _LONGEST_SUM)
    ):
        wide = g.cast(x, compute_type(dtype))
        return g.cast(functools.reduce(_sum_in_blocks, reversed(axes), wide), dtype)
    return None


def _where_with_signs(g: Builder, condition: Value, then: Value, otherwise: Value) -> Value | None:
    """Puts each choice that may hold -0.0 second. Two such are joined by an exact product."""
    if not _may_be_negative_zero(then):
        return None
    if not _may_be_negative_zero(otherwise):
        return g.where(~condition, otherwise, then)
    return g.where(~condition, 1, then) * g.where(condition, 1, otherwise)


def _may_be_negative_zero(x: Value) -> bool:
    return x.number is None or repr(x.number) == "-0.0"


def _combined(op: str, a: Value, b: Value) -> Value:
    """The int64 Max and Min kernels compare the low 32 bits as if they had a sign."""
    return a * b if op == "Mul" else a.g.where(a > b if op == "Max" else a < b, a, b)


def _by_halves(op: str, x: Value, axis: int) -> Value:
    """Combines the two halves of an axis until one entry is left."""
    g = x.g
    while (size := x.shape[axis]) > 1:
        half = size // 2
        merged = _combined(op, g.slice(x, axis, 0, half), g.slice(x, axis, half, half))
        x = g.concat([merged, g.slice(x, axis, 2 * half, size % 2)], axis)
    return x


def _extremum_by_words(g: Builder, op: str, x: Value, axes: Sequence[int]) -> Value:
    """For an axis that cannot be halved since it varies. A float64 holds half an int64 exactly."""
    low = x & (2**32 - 1)
    high = g.cast((x - low) / 2**32, torch.float64)
    best = g.reduce(op, high, axes)
    rivals = g.where(high.eq(best), g.cast(low, high.dtype), neutral(REDUCTIONS[op], high.dtype))
    return g.cast(best, x.dtype) * 2**32 + g.cast(g.reduce(op, rivals, axes), x.dtype)


def _integer_sum(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    """The kernels add integers as float64 and saturate, so each half of an int64 goes alone."""
    wide, cast = g.cast(x, torch.int64), x.made_by("Cast")
    if (cast.inputs[0] if cast else x).dtype in _NARROW_TYPES:
        return g.cast(g.sum(wide, axes), x.dtype)
    high = wide / 2**32
    return g.cast(g.sum(high, axes) * 2**32 + g.sum(wide - high * 2**32, axes), x.dtype)


def _sum_in_blocks(x: Value, axis: int) -> Value:
    """The kernel keeps one running total, which drifts by 0.2% over two million terms."""
    g, size = x.g, x.shape[axis]
    if not may_exceed(size, _LONGEST_SUM):
        return g.sum(x, [axis])
    if varies(size):
        return g.cast(g.sum(g.cast(x, torch.float64), [axis]), x.dtype)
    blocks, rest = divmod(size, _BLOCK)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    whole = g.reshape(g.slice(x, axis, 0, size - rest), (*before, blocks, _BLOCK, *after))
    sums = g.reshape(g.sum(whole, [axis + 1]), (*before, blocks, *after))
    return _sum_in_blocks(g.concat([sums, g.slice(x, axis, size - rest, rest)], axis), axis)
