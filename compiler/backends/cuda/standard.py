"""Prepares a graph for ONNX Runtime's own CUDA kernels, of which none may touch the host."""

import math
from collections.abc import Mapping
from functools import partial

import torch

from poptorch_like.compiler.backends.cuda import flat, limits, native, scan, scatter, sort
from poptorch_like.compiler.backends.cuda.ordered_scatter import order_scatters
from poptorch_like.compiler.executable import Slot
from poptorch_like.compiler.passes import constants, in_place, legalize, matmul, sums
from poptorch_like.compiler.passes.float64 import DOUBLE_FORMS
from poptorch_like.compiler.passes.manager import Passes, as_pass, named, sole_users
from poptorch_like.ops.ir import Builder, Graph, Node, Value

_MOST_PARTS = 32
"""A longer Concat uploads a table of addresses, which cannot be captured."""


def launch_saving_passes(slots: Mapping[str, Slot]) -> Passes:
    """The passes to fewer nodes, some of them ONNX Runtime's own."""
    return named(
        sums.join_sums,
        matmul.transpose_matmuls,
        native.fuse_layers,
        scatter.overlap_and_add,
        legalize.expand_composites,
        order_scatters,
        matmul.fold_transposes,
        partial(flat.flatten_update, slots=slots),
        flat.flatten_keys,
        *map(as_pass, (native.batched_matmul, native.in_half, native.masks_as_sums)),
    )


def legalizing_passes() -> Passes:
    """Afterwards every node has a CUDA kernel, and none needs a copy to or from the host."""
    return named(
        legalize.expand_composites,
        sort.sort_by_network,
        scan.shorten_scans,
        as_pass(_in_float64),
        as_pass(_worked_around),
        as_pass(integer_matmul),
        partial(legalize.legalize, provider=legalize.CUDA),
        as_pass(short_concat),
        limits.merge_axes,
        limits.cover_tails,
        limits.refuse_beyond_limits,
        constants.fold_constants,
    )


def own_outputs(graph: Graph) -> Graph:
    """As `in_place.own_outputs`, but a slice of a computed tensor goes straight to its slot."""
    graph = in_place.own_outputs(graph)
    sole, inputs = sole_users(graph), set(graph.inputs.values())
    outputs = dict(graph.outputs)
    replaced: dict[Node, Node] = {}
    for port, value in graph.outputs.items():
        copy = value.made_by("Identity")
        part = copy.inputs[0].made_by("Slice") if copy else None
        if (
            copy
            and part
            and part.output in sole
            and in_place.memory_of(part.inputs[0]) not in inputs
        ):
            replaced[copy], outputs[port] = part, part.output
    # The slice runs at the copy's position, which is after the last reader of the slot.
    moved = set(replaced.values())
    nodes = [replaced.get(node, node) for node in graph.nodes if node not in moved]
    return Graph(graph.inputs, nodes, outputs)


def _in_float64(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
    """The provider has no tangent, and no hyperbolic or inverse function."""
    if node.op not in DOUBLE_FORMS or node.op in legalize.CUDA.kernel_types:
        return None
    wide = [g.cast(x, torch.float64) for x in inputs]
    return g.cast(DOUBLE_FORMS[node.op](g, node, wide), node.output.dtype)


def _worked_around(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
    is_float = node.output.dtype.is_floating_point
    if node.op == "Atan":
        return _rough_atan(g, inputs[0])
    # The kernel has no integers, and reads its fill on the host.
    if node.op == "Pad" and (not is_float or inputs[1].number is None):
        return limits.padded_by_concat(g, inputs[0], inputs[1], node.attrs["pads"])
    return None


def integer_matmul(g: Builder, node: Node, inputs: list[Value]) -> Value | None:
    """A rewrite: cuBLAS has no integer matmul, so it becomes a sum of products."""
    if node.op != "MatMul" or node.output.dtype.is_floating_point:
        return None
    a, b = inputs
    terms = g.unsqueeze(a, a.rank) * g.unsqueeze(b, b.rank - 2)
    return g.reshape(g.sum(terms, [a.rank - 1]), node.output.shape)


def _rough_atan(g: Builder, x: Value) -> Value:
    """The start that `float64` refines. Each round cubes the error, which begins below 0.08."""
    x = g.clamp(x, -1e18, 1e18)
    angle = x / (1 + g.apply("Abs", x)) * (math.pi / 2)
    for _ in range(2):
        sine, cosine = g.apply("Sin", angle), g.apply("Cos", angle)
        angle = angle + (x * cosine - sine) / (cosine + x * sine)
    return angle


def short_concat(g: Builder, node: Node, parts: list[Value]) -> Value | None:
    """A rewrite: a Concat of many parts becomes a tree of them."""
    if node.op != "Concat":
        return None
    axis = node.attrs["axis"]
    while len(parts) > _MOST_PARTS:
        starts = range(0, len(parts), _MOST_PARTS)
        parts = [g.concat(parts[start : start + _MOST_PARTS], axis) for start in starts]
    return g.concat(parts, axis)
