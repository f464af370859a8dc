"""Floating-point exceptions, beyond the checks that the trace puts around each forward call."""

import functools
import operator
from collections.abc import Mapping, Sequence

from poptorch_like.ops.ir import Builder, Graph, Origin, Value
from poptorch_like.ops.registry import Lowering

_FIX = (
    "Look for a point where the derivative is infinite, as for sqrt at 0. In half precision, try "
    "a lower or an automatic loss scale."
)


def trap_outputs(g: Lowering, results: Sequence[Value]) -> None:
    """Check the outputs for NaN, which may come with the data and not from any operator."""
    for index, value in enumerate(results):
        if value.dtype.is_floating_point:
            g.origin = value.origin
            message = f"Floating point exception: output {index} is NaN."
            g.check(g.apply("IsNaN", value), message, "Look for NaN in the inputs and weights.")


def trap_gradients(g: Lowering, grads: Mapping[str, Value]) -> None:
    """If a gradient is not finite, blame the first line whose backward pass yields such a value."""
    if not grads:
        return
    graph = Builder.finish(g, grads)  # Its loops are not nested, so its values are those of `g`.
    bad = {name: _is_bad(g, value) for name, value in grads.items()}
    g.origin = Origin()
    any_bad = functools.reduce(operator.or_, bad.values())
    message = "Floating point exception: this line's backward pass yields NaN or infinity."
    for value in _passed_between_lines(graph):
        if not g.loop_of(value):
            g.check(_is_bad(g, value) & any_bad, message, _FIX)
    for name, value in grads.items():
        g.origin = value.origin
        g.check(bad[name], f"Floating point exception: the gradient of {name} is not finite.", _FIX)


def _passed_between_lines(graph: Graph) -> list[Value]:
    """The floats that one line's backward pass gives to another's, in running order."""
    return [
        value
        for value, users in graph.users().items()
        if value.dtype.is_floating_point and (origin := value.origin).backward
        if origin.source and any(user.origin != origin for user in users)
    ]


def _is_bad(g: Lowering, value: Value) -> Value:
    g.origin = value.origin
    return g.reshape(g.any(g.apply("IsNaN", value * 0), range(value.rank)), ())
