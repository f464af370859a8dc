"""Gives attention to `c/attention.c`, which reads its operands where they lie."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from poptorch_like.compiler.backends.cpu.routines import RoutineCall
from poptorch_like.compiler.codegen.strides import InMemory, sources_of
from poptorch_like.compiler.passes.attention import unrepeated
from poptorch_like.compiler.passes.manager import rewritten
from poptorch_like.ops.ir import Builder, Graph, Node, TensorType, Value
from poptorch_like.ops.ir.attention import ATTENTION, ATTENTION_GRAD, Attention, Gradient, is_long
from poptorch_like.ops.ir.size import ceiling_divide, hint

ROUTINES = {"StridedAttention": "attention", "StridedAttentionGrad": "attention_gradient"}
_MOST_ROWS, _WIDEST_PANEL = 96, 32
"""As in the routines, whose scratch memory follows from them."""
_TASKS_PER_THREAD = 4
_LEAST_PAIRED_QUERIES = 32
"""Fewer, as in generation, would not repay the pairing of the keys and values."""


class _Tasks(NamedTuple):
    """How each entry of the batch is divided."""

    parts: int
    """Of its heads."""
    turns: int
    """So many tasks take turns at the blocks of queries of one part."""


def suits_routine(node: Node) -> bool:
    """Whether this is attention, and long enough to repay the packing of its keys."""
    if node.op not in (ATTENTION, ATTENTION_GRAD):
        return False
    each = Attention.of(node)
    return is_long(each.query.shape[2], each.key.shape[2])


def attend_by_strides(graph: Graph, threads: int, multiplies_pairs: bool = False) -> Graph:
    """Afterwards attention is in float32, on the memory behind the views that it was given."""

    def rewrite(g: Builder, node: Node, inputs: list[Value]) -> Sequence[Value]:
        each = _with_own_heads(g, Attention.of(node, inputs))
        in_pairs = multiplies_pairs and _suits_pairs(each)
        if node.op == ATTENTION:
            (out,) = _call(g, each, None, _tasks(each, each.key.shape[1], threads), in_pairs)
            # The gradient's routine computes the softmax again, so nothing reads a logsumexp.
            return g.cast(out, node.output.dtype), g.full(node.outputs[1].shape, 0, torch.float32)
        batch, wanted = node.outputs[1].shape[:2]
        of_query, *of_parts = _call(
            g, each, Gradient.of(inputs).grad, _tasks(each, wanted, threads), in_pairs
        )
        split = (g.reshape(x, (batch, wanted, -1, *x.shape[2:])) for x in of_parts)
        grads = zip((of_query, *(g.sum(x, [2]) for x in split)), node.outputs, strict=True)
        return [g.cast(g.reshape(x, old.shape), old.dtype) for x, old in grads]

    return rewritten(graph, (ATTENTION, ATTENTION_GRAD), rewrite)


def _suits_pairs(each: Attention) -> bool:
    return each.query.dtype == torch.bfloat16 and hint(each.query.shape[2]) >= _LEAST_PAIRED_QUERIES


def _with_own_heads(g: Builder, each: Attention) -> Attention:
    """Without the copies of the keys and values that a model makes for each group of heads."""
    key, value = unrepeated(g, each.key), unrepeated(g, each.value)
    if key is None or value is None or key.shape[1] != value.shape[1]:
        return each
    return each._replace(key=key, value=value)


def _tasks(each: Attention, fewest: int, threads: int) -> _Tasks:
    """Each task packs its keys, so there are only as many as keep the threads busy."""
    (batch, heads, queries, _), wanted = each.query.shape, _TASKS_PER_THREAD * (threads - 1)
    parts = fewest if hint(batch * fewest) >= wanted else heads
    turns = min(ceiling_divide(wanted, hint(batch * parts)), hint(queries) // _MOST_ROWS)
    return _Tasks(parts, max(turns, 1))


def _call(
    g: Builder, each: Attention, grad: Value | None, tasks: _Tasks, in_pairs: bool
) -> list[Value]:
    """The result, or with `grad` the gradients. Those of keys and values are each task's own."""
    (batch, heads, queries, features), (_, groups, keys, _) = each.query.shape, each.key.shape
    wide = each.value.shape[3]
    shapes = [(queries, heads, wide if grad is None else features)]
    shapes += [] if grad is None else [(keys, math.prod(tasks), n) for n in (features, wide)]
    origin, tensors = g.origin, (each.query, each.key, each.value, grad)
    mask = _mask(g, each)
    # The backward pass widens half operands again, so that it is those that are kept.
    g.origin = origin._replace(recomputed=origin.recomputed or grad is not None)
    query, key, value, *of_out = (_rows(g.cast(x, torch.float32)) for x in tensors if x is not None)
    g.origin = origin
    views = (query, key, value, mask or InMemory(each.rng_key[0], 0, (), (0,) * 4), *of_out)
    kind = "NO" if not mask else "BOOLEAN" if mask.base.dtype == torch.bool else "ADDITIVE"
    results = g.emit(
        "StridedAttention" if grad is None else "StridedAttentionGrad",
        [*(x.base for x in views[:4]), *each.rng_key, *(x.base for x in of_out)],
        [TensorType(torch.float32, (batch, *shape)) for shape in shapes],
        counts=(heads, groups, *tasks, queries, keys, features, wide),
        settings=(f"{kind}_MASK", int(each.causal), each.scale.hex(), (1.0 - each.dropout).hex()),
        rows=tuple((x.offset, *x.strides[:3]) for x in views),
        in_pairs=in_pairs,
    )
    return [g.transpose(x, (0, 2, 1, 3)) for x in results]


def _mask(g: Builder, each: Attention) -> InMemory | None:
    if (bias := each.bias) is None:
        return None
    source = bias.node.inputs[0] if bias.node and bias.node.op == "Expand" else bias
    where = source.made_by("Where")
    is_boolean = where is not None and [x.number for x in where.inputs[1:]] == [0, -math.inf]
    mask = where.inputs[0] if where and is_boolean else g.cast(source, torch.float32)
    keys = each.key.shape[2]
    if mask.shape[-1:] != (keys,):
        mask = g.expand(mask, (*mask.shape[:-1], keys))
        mask = g.op("Identity", [mask], mask.shape)
    return _rows(g.expand(mask, (*each.query.shape[:3], keys)))


def _rows(x: Value) -> InMemory:
    """`x` within the earliest value in which its rows are contiguous."""
    found = [view for view in sources_of(x) if view.strides[-1] == 1][-1]
    pairs = zip(found.shape, found.strides, strict=True)
    return found._replace(strides=tuple(0 if size == 1 else stride for size, stride in pairs))


def routine_call(node: Node) -> RoutineCall:
    """The attributes have the fields of an `AttentionShape`."""
    _, _, parts, turns, _, keys, features, wide = counts = node.attrs["counts"]
    rows = ("{" + ", ".join(map(str, each)) + "}" for each in node.attrs["rows"])
    fields = ", ".join(map(str, (*counts, *node.attrs["settings"], *rows)))
    routine = "paired_" * node.attrs["in_pairs"] + ROUTINES[node.op]
    source = f"const AttentionShape shape = {{{fields}}};\n{routine}(&shape, t, p);"
    # This bounds what the routine takes, however it rounds the sizes up.
    copies, padded = len(node.outputs) + node.attrs["in_pairs"], features + wide + 2 * _WIDEST_PANEL
    floats = copies * (keys + 2 * _WIDEST_PANEL + _MOST_ROWS) * (padded + _MOST_ROWS)
    return RoutineCall(
        source, node.output.shape[0] * parts * turns, 64 * ceiling_divide(floats, 16)
    )
