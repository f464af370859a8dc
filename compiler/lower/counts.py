"""Finishes a program that has counts: it checks what was assumed of them, and reports them."""

import re
from collections.abc import Mapping, Sequence

import torch

from poptorch_like.compiler import names
from poptorch_like.compiler.lower.capacities import Capacities
from poptorch_like.ops.ir import Graph, Origin, TensorType, Value
from poptorch_like.ops.ir.variables import Variables
from poptorch_like.ops.registry import Lowering

_MESSAGE = "A size that depends on the data is not what the model was compiled for."
_FIX = (
    "A call of one micro-batch compiles again by itself, unless the step was loaded from a file. "
    "Several must take the same branches on such a size, and agree in it where Python needs it."
)


def count_outputs(
    g: Lowering, variables: Variables | None, results: Mapping[str, TensorType]
) -> dict[str, Value]:
    """Add the checks, and return by slot the report and the true shape of each counted result."""
    broken = [count.is_broken for count in g.counts]
    numbers = [count.number for count in g.counts]
    outputs = {}
    for size, relation in variables.take_count_guards() if variables else ():
        g.origin, value = Origin(), g.scalar(size, torch.int64)
        fails = {">=": value < 0, "==": ~value.eq(0), "!=": value.eq(0)}[relation]
        for i in (i for i, number in enumerate(numbers) if number in size.symbols()):
            broken[i] = broken[i] | fails
    report: list[Value] = []
    for count, is_broken in zip(g.counts, broken, strict=True):
        g.origin = count.origin
        g.check(is_broken, _MESSAGE, _FIX)
        report += (g.cast(x, torch.int64) for x in (count.value, is_broken, count.unit))
    g.origin = Origin()
    outputs[names.COUNTS] = g.reshape(_vector(g, report), (-1, 3))
    if variables:
        for slot, (_, shape) in results.items():
            if variables.counts_in(shape):
                sizes = [g.scalar(size, torch.int64) for size in shape]
                outputs[names.true_shape(slot)] = _vector(g, sizes)
        _name_counts(g, variables)
    return outputs


def finish_at_capacity(
    g: Lowering, variables: Variables | None, outputs: Mapping[str, Value]
) -> Graph:
    """The graph that computes `outputs`, in which each count has given way to its capacity."""
    if not (variables and g.counts):
        return g.finish(outputs)
    # No node reads a definition until the counts are gone, so each is an output until then.
    defined = {f"count {x.number}": x.definition for x in g.counts if x.definition is not None}
    at = Capacities(variables)
    graph = at.without_counts(g.finish({**defined, **outputs}))
    return at.g.finish({port: graph.outputs[port] for port in outputs})


def _vector(g: Lowering, scalars: Sequence[Value]) -> Value:
    return g.concat([g.reshape(x, [1]) for x in scalars], 0)


def _name_counts(g: Lowering, variables: Variables) -> None:
    """The host fills a message in with the call's sizes, but it does not know the counts."""
    sizes = map(variables.variable, range(len(variables.hints)))
    counted = {str(size): "count" for size in sizes if variables.counts_in(size)}
    for failed, check in g.checks.items():
        message = re.sub(r"\bs\d+\b", lambda name: counted.get(name[0], name[0]), check.message)
        g.checks[failed] = check._replace(message=message)
