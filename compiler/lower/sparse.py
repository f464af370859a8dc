"""Sparse gradients: an embedding's gradient as the indices that were looked up, and a row for each.

Autograd traces the dense gradient. Where that is only a sum over lookups with `sparse=True`, the
micro-batch hands on their operands in its place, and the update reads and writes those rows alone.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from poptorch_like.compiler import names
from poptorch_like.compiler.capture.tracer.graph import call_of
from poptorch_like.compiler.lower.update import OptimizerPlan
from poptorch_like.ops.aten.indexing import index_add
from poptorch_like.ops.aten.markers import SPARSE_INDICES
from poptorch_like.ops.ir import Builder, Value
from poptorch_like.ops.ir.variables import Variables
from poptorch_like.ops.registry import Lowering, aten
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Settings

_COPIES = {
    aten.detach.default: 0,
    aten.alias.default: 0,
    aten.clone.default: 0,
    aten.copy.default: 1,
}
"""For each operator that copies, which operand it copies."""
Lookup = tuple[Any, Any, int]
"""The gradient of a lookup's result, its indices, and its padding index or -1."""


def find_lookups(produced: Mapping[str, fx.Node], plan: OptimizerPlan) -> dict[str, list[Lookup]]:
    """For each weight that gets a sparse gradient, the lookups that it comes from."""
    found = {}
    for name, way in plan.sparse.items():
        if (gradient := produced.get(names.gradient(name))) is None:
            continue
        is_plain = names.uses(name) not in produced and not gradient.meta["type"].dtype.is_complex
        if is_plain and (lookups := _lookups_behind(gradient)):
            found[name] = lookups
        elif way == "required":
            raise Error(
                f"The optimizer needs sparse gradients, but that of {name} is dense.",
                fix="Give it only embeddings with sparse=True that are used in no other way, have "
                "no gradient hook, and lie outside cond and for_loop. Give the rest to Adam.",
            )
    return found


def make_sparse(
    g: Lowering,
    outputs: dict[str, Value],
    name: str,
    lookups: list[Lookup],
    plan: OptimizerPlan,
    settings: Settings,
    variables: Variables | None,
) -> None:
    """Put a sparse gradient in the place of the dense one among `outputs`, or beside it."""
    dense = outputs[names.gradient(name)]
    g.origin = dense.origin
    indices, rows = _joined(g, lookups, dense.shape[0])
    # The update must know the number of indices, and a hook must see the sum so far.
    is_unknown = settings.parallel.processes > 1 or (variables and variables.counts_in(rows.shape))
    if not (is_unknown or name in plan.hooked) and rows.numel:
        del outputs[names.gradient(name)]
        outputs |= {names.sparse_indices(name): indices, names.sparse_rows(name): rows}
    else:
        outputs[names.lookups(name)] = _tally(g, indices, dense.shape[0])


def _lookups_behind(gradient: fx.Node) -> list[Lookup]:
    """The sparse lookups whose gradients add up to this one. Empty if it has any other term."""
    found: list[Lookup] = []
    pending = [gradient]
    while pending:
        op, inputs = call_of(_original(pending.pop()))
        if op is aten.add.Tensor and all(isinstance(x, fx.Node) for x in inputs[:2]):
            if inputs[2] != 1:
                return []
            pending += reversed(inputs[:2])
        elif op is aten.embedding_dense_backward.default and _is_sparse(inputs[1]):
            found.append((inputs[0], inputs[1], inputs[3]))
        else:
            return []
    return found


def _original(node: fx.Node) -> Any:
    while node.target in _COPIES:
        source = call_of(node)[1][_COPIES[node.target]]
        if source.meta["type"] != node.meta["type"]:
            break
        node = source
    return node


def _is_sparse(indices: fx.Node) -> bool:
    return _original(indices).target is SPARSE_INDICES


def _joined(g: Builder, lookups: Sequence[Lookup], length: int) -> tuple[Value, Value]:
    """All their indices into a table of this length, and the gradient's row for each.

    Padding becomes the index `length`, with a row of zeros.
    """
    indices, rows = [], []
    for grad, ids, padding in lookups:
        ids = g.clamp(g.cast(g.reshape(ids, [ids.numel]), torch.int64), 0, length - 1)
        grad = g.reshape(grad, (ids.numel, grad.shape[-1]))
        if padding >= 0:
            is_padding = ids.eq(padding)
            ids = g.where(is_padding, length, ids)
            grad = g.where(g.unsqueeze(is_padding, 1), 0, grad)
        indices.append(ids)
        rows.append(grad)
    return g.concat(indices, 0), g.concat(rows, 0)


def _tally(g: Lowering, indices: Value, length: int) -> Value:
    """A column that tells how often each row of the table is among these indices from `_joined`."""
    zeros = g.full((length + 1, 1), 0, torch.float32)
    ones = g.full((indices.numel, 1), 1, torch.float32)
    return g.slice(index_add(g, zeros, indices, ones), 0, 0, length)
