"""Rewrites that save launches: ONNX Runtime's fused ops, and fewer casts.

A builder merges equal nodes, so a layer is recognised by building it again and getting the very
value that is there already.
"""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch

from poptorch_like.compiler.passes.manager import sole_users
from poptorch_like.ops.aten.activations import gelu
from poptorch_like.ops.aten.norms import moments
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.registry import HALF_TYPES, Lowering

_ROUNDED_ONCE = {"Add", "Sub", "Mul", "Div", "Max", "Min", "Neg", "Abs", "Where"}
"""In half precision these give what float32 gives after its rounding to half."""
_EXACT_COUNT = 1 << 24

Form = Callable[[Builder, dict[Value, Value]], Value]
"""Builds a value anew, given the new value for each old one."""


def fuse_layers(graph: Graph) -> Graph:
    """Afterwards float32 norms over the last axes, and GELUs, are one node each."""
    forms: dict[Value, Form] = {}
    sole = sole_users(graph)
    for node in graph.nodes:
        if node.op == "Mul" and node.output.dtype == torch.float32:
            forms |= _gelu(node) or _layer_norm(node, sole)
    new: dict[Value, Value] = {}

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value]:
        new.update(zip(node.inputs, inputs, strict=True))
        results = [forms[node.output](g, new)] if node.output in forms else g.copy(node, inputs)
        new.update(zip(node.outputs, results, strict=True))
        return results

    return Builder().rebuild(graph, rewrite)


def _source(value: Value | None, *path: tuple[str, int]) -> Value | None:
    """The value reached by going back through each op to its input of that index."""
    for op, index in path:
        node = None if value is None else value.made_by(op)
        value = node.inputs[index] if node else None
    return value


def _gelu(node: Node) -> dict[Value, Form]:
    out, x = node.output, _source(node.output, ("Mul", 0), ("Mul", 0))
    if x is not None and x.dtype == out.dtype and _source(out, ("Mul", 1), ("Add", 0)) is not None:
        old = cast(Lowering, out.g)
        if modes := [mode for mode in ("none", "tanh") if gelu(old, x, mode) is out]:
            return {out: lambda g, new: g.op("Gelu", [new[x]], x.shape, approximate=modes[0])}
    return {}


def _layer_norm(node: Node, sole: dict[Value, Node]) -> dict[Value, Form]:
    normal, (centred, scale) = node.output, node.inputs
    x, mean = _source(centred, ("Sub", 0)), _source(centred, ("Sub", 1))
    eps = _source(scale, ("Div", 1), ("Sqrt", 0), ("Add", 1))
    if x is None or mean is None or eps is None or eps.number is None or mean.rank != x.rank:
        return {}
    old, epsilon = x.g, float(eps.number)
    axis = next((i for i in range(x.rank) if mean.shape[i] != x.shape[i]), x.rank)
    axes = list(range(axis, x.rank))
    centre, variance = moments(old, x, axes)
    if not axes or centre is not mean or 1 / old.apply("Sqrt", variance + eps) is not scale:
        return {}
    result_types = [TensorType.of(value) for value in (normal, mean, scale)]

    def form(result: int, *affine: Value) -> Form:
        def build(g: Builder, new: dict[Value, Value]) -> Value:
            rest = [new[v] for v in affine] or [g.full(x.shape[axis:], 1, x.dtype)]
            attrs = {"axis": axis, "epsilon": epsilon}
            return g.emit("LayerNormalization", [new[x], *rest], result_types, **attrs)[result]

        return build

    forms = {normal: form(0), mean: form(1), scale: form(2)}
    # Where no backward pass reads the normal values, the weight and the bias join in.
    affine: list[Value] = []
    for op in ("Mul", "Add"):
        user = sole.get(normal)
        if user is None or user.op != op or user.inputs[1].shape != x.shape[axis:]:
            break
        if user.inputs[0] is not normal:
            break
        affine.append(user.inputs[1])
        normal = user.output
        forms[normal] = form(0, *affine)
    return forms


def batched_matmul(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
    """A rewrite: cuBLAS reads a batch of transposed matrices as they lie."""
    if node.op != "MatMul" or not node.output.dtype.is_floating_point:
        return None
    (a, trans_a), (b, trans_b) = (_untransposed(g, x) for x in inputs)
    if not (trans_a or trans_b):
        return None
    shape = node.output.shape
    return g.op("com.microsoft::FusedMatMul", [a, b], shape, transA=trans_a, transB=trans_b)


def _untransposed(g: Builder, x: Value) -> tuple[Value, int]:
    source = node.inputs[0] if (node := x.made_by("Reshape")) else x
    node, rank = source.made_by("Transpose"), source.rank
    if node is None or source.shape[-2:] != x.shape[-2:]:
        return x, 0
    *batch, rows, columns = node.attrs["perm"]
    if (rows, columns) != (rank - 1, rank - 2) or batch != sorted(batch):
        return x, 0
    return g.reshape(node.inputs[0], (*x.shape[:-2], x.shape[-1], x.shape[-2])), 1


def in_half(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
    """A rewrite: one operation between casts up and a cast down needs none of them."""
    dtype = node.output.dtype
    inner = inputs[0].node if node.op == "Cast" and dtype in HALF_TYPES else None
    if inner is None or inner.op not in _ROUNDED_ONCE or inner.output.dtype != torch.float32:
        return None
    operands = [x if x.dtype == torch.bool else _as_half(g, x, dtype) for x in inner.inputs]
    known = [x for x in operands if x is not None]
    return g.apply(inner.op, *known) if len(known) == len(operands) else None


def _as_half(g: Builder, x: Value, dtype: torch.dtype) -> Value | None:
    """`x` in `dtype`, if that takes no launch and loses nothing."""
    if x.number is not None:
        return half if (half := g.scalar(x.number, dtype)).number == x.number else None
    source = _source(x, ("Cast", 0))
    return source if source is not None and source.dtype == dtype else None


def masks_as_sums(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
    """A rewrite: "any" and "all masked" are sums, which need no casts of their own and no cuDNN."""
    largest = inputs[0].made_by("ReduceMax") if node.op in ("Greater", "Equal") else None
    if largest is None:
        return None
    x, axes, bound = largest.inputs[0], largest.attrs["axes"], inputs[1].number
    flags, count = _source(x, ("Cast", 0)), x.numel // largest.output.numel
    if node.op == "Greater" and bound == 0 and flags is not None and flags.dtype == torch.bool:
        return g.sum(g.cast(flags, torch.float32), axes) > 0
    if node.op == "Equal" and bound == -math.inf and count < _EXACT_COUNT:
        return g.sum(g.cast(x.eq(-math.inf), torch.float32), axes).eq(count)
    return None
