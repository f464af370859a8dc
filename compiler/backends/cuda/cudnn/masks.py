"""Turns attention's mask into what cuDNN handles safely: a causal flag, and a finite bias.

What cuDNN makes of -inf depends on its version, and a query that sees no key gives NaN in some.
So it never gets such a query, and the pass that calls it puts torch's zeros there.
"""

import math
from typing import NamedTuple

import torch

from poptorch_like.compiler.codegen.strides import varying_axes
from poptorch_like.compiler.passes.constants import evaluate
from poptorch_like.ops.ir import Builder, Value
from poptorch_like.ops.ir.opset import VIEWS
from poptorch_like.ops.ir.size import varies

_MOST_EVALUATED = 1 << 27
"""The elements of the largest mask that is computed when compiling."""
_HIDDEN = -65504.0
"""The bias of a masked key. It is finite in float16, and its exponential is zero."""
_LOW = -4096.0
"""A row whose largest bias is below this is shifted up, to keep it well apart from `_HIDDEN`."""
_ABSORBING = -(2.0**28)
"""A bias below this, such as bfloat16's lowest number, leaves no digit of a score in float32."""


class MaskFacts(NamedTuple):
    """What is known about a bias when compiling."""

    axes: frozenset[int]
    """The axes of `[batch, heads, queries, keys]` along which it may vary."""
    is_causal: bool
    """Whether it hides from each query all later keys."""
    needs_bias: bool = True
    """Whether it may do more than that."""
    may_hide_rows: bool = True
    may_absorb_rows: bool = False


class Mask(NamedTuple):
    bias: Value | None
    hidden_rows: Value | None = None
    """True for a query that sees no key. Its result must be zero."""
    absorbed_rows: Value | None = None
    """True for a query whose scores are rounded away. It must attend to its keys equally."""


def mask_facts(bias: Value, queries: int, keys: int, constants: set[Value]) -> MaskFacts:
    axes = frozenset(axis + 4 - bias.rank for axis in varying_axes(bias))
    may_absorb = torch.finfo(bias.dtype).min < _ABSORBING and not _is_boolean(bias)
    facts = MaskFacts(axes, is_causal=False, may_absorb_rows=may_absorb)
    known = _constant_part(bias, constants)
    if known is None or varies((queries, keys)):
        return facts
    known = _without_repeats(known.g, known, axes)
    if varies(known.numel) or known.numel > _MOST_EVALUATED:
        return facts
    values = evaluate(known.g.finish({"mask": known}), [known])[0]
    later = torch.ones(queries, keys, dtype=torch.bool, device="cpu").triu(1)
    if bias not in constants:
        return facts._replace(is_causal=keys > 1 and bool(((values == -math.inf) | ~later).all()))
    if not (values.amax(-1) >= _LOW).all():
        return facts
    is_causal = keys > 1 and bool(((values <= _HIDDEN) | ~later).all())
    is_idle = (values == 0) | later if is_causal else values == 0
    return MaskFacts(axes, is_causal, needs_bias=not is_idle.all(), may_hide_rows=False)


def safe_mask(g: Builder, bias: Value, facts: MaskFacts, queries: int, keys: int) -> Mask:
    """A finite bias with the same softmax, for all queries and keys, and its exceptional rows."""
    if not facts.needs_bias:
        return Mask(None)
    wide = g.cast(_without_repeats(g, bias, facts.axes), torch.float32)
    hidden = absorbed = None
    if facts.may_hide_rows:
        largest = g.reduce("ReduceMax", wide, [3])
        hidden = largest.eq(-math.inf)
        absorbed = largest < _ABSORBING if facts.may_absorb_rows else None
        wide = g.where(hidden, 0, wide - g.where(largest < _LOW, largest, 0))
    finite = g.cast(g.apply("Max", wide, _HIDDEN), bias.dtype)
    return Mask(g.expand(finite, (*finite.shape[:2], queries, keys)), hidden, absorbed)


def _constant_part(x: Value, constants: set[Value]) -> Value | None:
    """A constant bias or boolean mask of the shape of `x`, which hides only what `x` hides too."""
    g, node = x.g, x.node
    if x in constants or node is None:
        return x if node else None
    first, *others = node.inputs
    is_float = first.dtype.is_floating_point
    if (node.op == "Add" and is_float) or node.op == "And":
        parts = [part for y in node.inputs if (part := _constant_part(y, constants)) is not None]
        both = g.apply(node.op, *parts) if len(parts) == 2 else next(iter(parts), None)
        return None if both is None else g.expand(both, x.shape)
    is_rounding = node.op == "Cast" and is_float and x.dtype.is_floating_point
    is_conversion = node.op == "Where" and [y.number for y in others] == [0, -math.inf]
    if node.op in VIEWS or is_rounding or is_conversion:
        inner = _constant_part(first, constants)
        return None if inner is None else g.copy(node, [inner, *others])[0]
    return None


def _without_repeats(g: Builder, x: Value, axes: frozenset[int]) -> Value:
    """`x` with four axes, of which all but these have one entry."""
    x = g.reshape(x, (1,) * (4 - x.rank) + x.shape)
    for axis in sorted({0, 1, 2, 3} - axes):
        x = g.slice(x, axis, 0, 1)
    return x


def _is_boolean(bias: Value) -> bool:
    """Whether every entry is sure to be 0 or -inf."""
    node = bias.node
    if node is None or node.op not in (*VIEWS, "Cast", "Add", "Where"):
        return bias.number in (0, -math.inf)
    return all(map(_is_boolean, node.inputs[node.op == "Where" :]))
