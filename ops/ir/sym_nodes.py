"""Remembers the arithmetic on torch's symbolic sizes, which would take half of a trace's time.

For each tensor, torch's C++ multiplies and compares its sizes again, and each such step makes a new
`SymNode` through sympy. Here equal nodes are one object, and it keeps the result of each method.
"""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx.experimental.sym_node import SymNode

from poptorch_like import _torch

_CONSTANT = "maybe_as_int is_int is_bool is_float is_constant is_symbolic is_nested_int has_hint"
_ARITHMETIC = (
    "clone wrap_int wrap_bool add sub mul int_floordiv mod sym_min sym_max "
    "eq ne lt le gt ge sym_and sym_or sym_not"
)
_GUARDING = "guard_bool guard_or_false guard_or_true guard_size_oblivious expect_true"


class _Interned(SymNode):
    """Its own attributes hide the methods. They are caches, which answer without running Python."""

    expr: Any = None  # No symbol is ever replaced, so the property need not look for that.

    def __deepcopy__(self, memo: object) -> "_Interned":
        return self


class InternedNodes:
    """The nodes of one `ShapeEnv`. Floats and sizes that depend on data are left as they are."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, SymNode] = {}

    def symint(self, size: torch.SymInt) -> torch.SymInt:
        """The same size. All that is computed from it is interned too."""
        return torch.SymInt(self._interned(size.node))

    def _interned(self, node: SymNode) -> SymNode:
        if node.hint is None or node.pytype is float:
            return node
        found = self._nodes.setdefault((node.expr, node.pytype, node.constant), node)
        if type(found) is SymNode:
            own = {"expr": node.expr}
            own |= {x: itertools.repeat(getattr(node, x)()).__next__ for x in _CONSTANT.split()}
            own |= {x: self._cached(getattr(node, x)) for x in _ARITHMETIC.split()}
            own |= {x: _guarding_once(node, getattr(node, x)) for x in _GUARDING.split()}
            node.__class__ = _Interned
            vars(node).update(own)
        return found

    def _cached(self, method: Callable[..., SymNode]) -> Callable[..., SymNode]:
        return functools.cache(lambda *operands: self._interned(method(*operands)))


def _guarding_once(node: SymNode, method: Callable[[str, int], bool]) -> Callable[[str, int], bool]:
    """An answer is kept once it has left its guard, which lasts as long as the `ShapeEnv`."""
    answer: bool | None = None

    def guard(file: str, line: int) -> bool:
        nonlocal answer
        if answer is None and _torch.are_guards_suppressed(node.shape_env):
            return method(file, line)
        if answer is None:
            answer = method(file, line)
        return answer

    return guard
