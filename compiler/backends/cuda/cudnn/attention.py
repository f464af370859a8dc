"""Hands attention to cuDNN, which reads its operands and writes its results by strides."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from poptorch_like.compiler.backends.base import ToolchainError
from poptorch_like.compiler.backends.cuda.cudnn.calls import Call, Planner, Switches
from poptorch_like.compiler.codegen.strides import InMemory, destinations_of, sources_of
from poptorch_like.compiler.executable import StridedView
from poptorch_like.compiler.passes.attention import expand_attention
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.attention import ATTENTION, ATTENTION_GRAD, Attention, Gradient
from poptorch_like.ops.ir.size import always, divides

_RESULTS = {
    ATTENTION: ("out", "logsumexp"),
    ATTENTION_GRAD: ("query_grad", "key_grad", "value_grad"),
}
_TILE, _ALIGNMENT = 128, 16
_MOST_BLOCKS = 65535
"""Along the axes of a grid that stand for the batch and the heads."""
_MOST_SCORES_BYTES = 256 << 20
"""Up to this size the backward pass stores the scores' gradient, and needs no atomic additions."""


def expand_float32_attention(graph: Graph) -> Graph:
    """Afterwards only half-precision attention is left whole, since cuDNN fuses no other."""
    return expand_attention(graph, lambda node: node.output.dtype != torch.float32)


def expand_refused_attention(graph: Graph, planner: Planner) -> Graph:
    """Afterwards attention that cuDNN does not support is in matmuls and a softmax."""

    def is_supported(node: Node) -> bool:
        if _has_known_faults(node):
            return False
        g = Builder()
        inputs = [g.input(str(i), x.dtype, x.shape) for i, x in enumerate(node.inputs)]
        calls = _calls(g, node, inputs, _contiguous(node), in_place=False)
        return any(planner.supports(call.record) for call in calls)

    return expand_attention(graph, is_supported)


def call_attention(graph: Graph, planner: Planner) -> Graph:
    """Afterwards attention is a call of cuDNN, which has replaced the views around it."""
    if not any(node.op in _RESULTS for node in graph.nodes):
        return graph
    sole_users = _sole_other_users(graph)
    written: dict[Value, Value] = {}

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node.output in written:
            return [written[node.output]]
        if node.op not in _RESULTS:
            return None
        for targets, in_place in (
            (_destinations(node, sole_users), True),
            (_contiguous(node), False),
        ):
            for call in _calls(g, node, inputs, targets, in_place=in_place):
                if buffers := call.add(g, planner):
                    written.update(zip(_bases(targets), buffers, strict=True))
                    return [
                        g.strided(written[x.base], x.shape, x.strides, x.offset) for x in targets
                    ]
        raise ToolchainError("cuDNN cannot build a plan for attention that it claims to support.")

    return Builder().rebuild(graph, rewrite)


def _has_known_faults(node: Node) -> bool:
    """cuDNN may offer a plan for these sizes, but torch or NVIDIA's own front end refuse them."""
    each = Attention.of(node)
    batch, heads, queries, _ = each.query.shape
    is_one_query = queries == 1 and (each.dropout > 0 or node.op == ATTENTION_GRAD)
    return is_one_query or each.key.shape[2] == 1 or any(n > _MOST_BLOCKS for n in (batch, heads))


def _calls(
    g: Builder, node: Node, inputs: list[Value], targets: list[InMemory], *, in_place: bool
) -> Iterator[Call]:
    """The calls that compute the node, the best first."""
    each = Attention.of(node, inputs)
    strided = {"query": each.query, "key": each.key, "value": each.value}
    reads = {} if each.bias is None else {"bias": InMemory.whole(each.bias)}
    if node.op == ATTENTION_GRAD:
        grad, out, logsumexp = Gradient.of(inputs)
        strided |= {"grad": grad, "out": out}
        reads |= {"logsumexp": InMemory.whole(logsumexp), **_lengths(g, each)}
    reads |= {name: _aligned(sources_of(x))[-1 if in_place else 0] for name, x in strided.items()}
    if each.dropout:
        reads |= _philox_state(g, each.rng_key)
    bases = _bases(targets)
    views = [StridedView(bases.index(x.base), *x[1:]) for x in targets]
    writes, results = dict(zip(_RESULTS[node.op], views, strict=True)), [*map(TensorType.of, bases)]
    for atomics in _atomics_choices(each) if node.op == ATTENTION_GRAD else [False]:
        attrs = {"scale": each.scale, "dropout": each.dropout, "causal": each.causal}
        yield Call(node.op, reads, results, writes, **attrs, atomics=atomics)


def _atomics_choices(each: Attention) -> list[bool]:
    """Atomic additions to the query's gradient take little memory, but runs then differ."""
    if Switches.current().deterministic:
        return [False]
    scores_bytes = math.prod(each.query.shape[:3]) * each.key.shape[2] * each.query.dtype.itemsize
    # This guards symbolic sizes: a program for small scores would also store huge ones.
    return [False, True] if scores_bytes <= _MOST_SCORES_BYTES else [True]


def _lengths(g: Builder, each: Attention) -> dict[str, InMemory]:
    """The lengths of the sequences, for a padding mask, unless they fill whole tiles.

    Without it the backward pass scores the rest of a tile as zero. Where the real scores are all
    below -88, the exponential of the difference overflows, and the gradients become NaN.
    """
    lengths = {"queries": each.query.shape[2], "keys": each.key.shape[2]}
    if all(divides(_TILE, length) for length in lengths.values()):
        return {}
    shape = (each.query.shape[0], 1, 1, 1)
    return {name: InMemory.whole(g.full(shape, n, torch.int32)) for name, n in lengths.items()}


def _philox_state(g: Builder, rng_key: tuple[Value, Value]) -> dict[str, InMemory]:
    """cuDNN's generator is seeded with our key, and starts at its first number."""
    high, low = (g.cast(word, torch.int64) for word in rng_key)
    seed, offset, ones = (high * 2**31) ^ low, g.full([1], 0, torch.int64), (1, 1, 1, 1)
    return {"seed": InMemory(seed, 0, ones, ones), "offset": InMemory(offset, 0, ones, ones)}


def _sole_other_users(graph: Graph) -> dict[Value, Node]:
    """The one reader of each value, apart from backward passes that take it as their `out`."""
    found, outputs = {}, set(graph.outputs.values())
    for value, users in graph.users().items():
        others = [
            n for n in users if n.op != ATTENTION_GRAD or Gradient.of(n.inputs).out is not value
        ]
        if len(others) == 1 and value not in outputs:
            found[value] = others[0]
    return found


def _aligned(views: list[InMemory]) -> list[InMemory]:
    """The first, which is the tensor itself, and those with aligned, contiguous rows."""

    def is_aligned(view: InMemory) -> bool:
        (*outer, last), unit = view.strides, _ALIGNMENT // view.base.dtype.itemsize
        is_dense = last == 1 and all(always(1, n) for n in outer)
        return is_dense and all(divides(unit, n) for n in (view.offset, *outer))

    return [views[0], *filter(is_aligned, views[1:])]


def _contiguous(node: Node) -> list[InMemory]:
    return [InMemory.whole(x) for x in node.outputs]


def _destinations(node: Node, sole_users: Mapping[Value, Node]) -> list[InMemory]:
    """For each result, the last value that it becomes and that the results fill completely."""
    if node.op == ATTENTION:
        choices = [_aligned(destinations_of(node.output, sole_users)), _contiguous(node)[1:]]
    else:
        choices = [_aligned(destinations_of(x, sole_users)) for x in node.outputs]
    everything = [view for views in choices for view in views]

    def is_filled(base: Value) -> bool:
        return base.numel == sum(math.prod(x.shape) for x in everything if x.base is base)

    return [[view for view in views if is_filled(view.base)][-1] for views in choices]


def _bases(views: Sequence[InMemory]) -> list[Value]:
    return list(dict.fromkeys(view.base for view in views))
