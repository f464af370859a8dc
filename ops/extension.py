"""Lets a user teach the compiler an operator, or replace what it knows of one."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import poptorch_like.ops.aten  # noqa: F401  Ours register first, so that the user's replace them.
from poptorch_like import _torch
from poptorch_like.ops.registry import DECOMPOSITIONS, RULES, F
from poptorch_like.options.errors import Error
from poptorch_like.options.log import warn


def register_lowering(*ops: Any) -> Callable[[F], F]:
    """Decorate `rule(g, *arguments)`, which builds these operators from ONNX nodes.

    The rule gets every argument of the schema by position, with a graph value for each tensor.
    It returns the results, and after them the new value of each argument that the operator writes.
    """
    return _replacing(RULES, DECOMPOSITIONS, ops)


def register_decomposition(*ops: Any) -> Callable[[F], F]:
    """Decorate a torch function that computes these operators from others."""
    return _replacing(DECOMPOSITIONS, RULES, ops)


def _replacing(
    table: dict[Any, Any], rival: dict[Any, Any], ops: Iterable[Any]
) -> Callable[[F], F]:
    overloads = [overload for op in ops for overload in _overloads(op)]

    def register(function: F) -> F:
        for overload in overloads:
            table[overload] = function
            rival.pop(overload, None)
        return function

    return register


def _overloads(op: Any) -> Iterator[Any]:
    found = _torch.overloads_of(op)
    if not found:
        raise Error(
            f"{op!r} is not an operator.",
            fix="Pass one from torch.ops, such as torch.ops.aten.erfinv, or a function decorated "
            "with torch.library.custom_op.",
        )
    # A call with `out=` is compiled through the overload without it.
    plain = [o for o in found if not any(a.is_out for a in _torch.schema(o).arguments)] or found
    if all(map(_torch.is_composite, plain)):
        warn(
            f"torch splits {op} into other operators before the compiler sees it, so this "
            "registration has no effect on a model's calls. Register those operators instead."
        )
    yield from plain
