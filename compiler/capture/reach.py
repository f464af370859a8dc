"""Finds the part of a backward pass that matters only if certain branches of `cond` are taken.

It may lie before the `cond`: the value that `x.log()` computes for one branch alone gets a
gradient of zero when the other is taken, and the logarithm's formula turns that into NaN at 0.
"""

import functools
import graphlib
import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor

CHOICE = "cond"
"""In the metadata of the autograd node that selects a result, the key of the condition."""


class _Case:
    """The runs in which the scalar `holds` is true, or all runs if it is None."""

    def __init__(self, holds: Tensor | None = None) -> None:
        self.holds = holds
        self.whole: _Case = self
        self.rest: _Case | None = None
        """The other half, if this is a half of `whole`."""
        self._halves: dict[int, list[_Case]] = {}

    def halves(self, taken: Tensor) -> list["_Case"]:
        if id(taken) not in self._halves:
            first, second = self._halves[id(taken)] = [
                _Case(side if self.holds is None else side & self.holds) for side in (taken, ~taken)
            ]
            first.whole = second.whole = self
            first.rest, second.rest = second, first
        return self._halves[id(taken)]


def _union(cases: list[_Case]) -> _Case:
    """Halves join again, so that what both branches use needs no guard."""
    cases = list(dict.fromkeys(cases))
    while half := next((case for case in cases if case.rest in cases), None):
        cases = [case for case in cases if case not in (half, half.rest, half.whole)] + [half.whole]
    conditions = [case.holds for case in cases if case.holds is not None]
    if len(conditions) < len(cases):
        return next(case for case in cases if case.holds is None)
    return cases[0] if len(cases) == 1 else _Case(functools.reduce(operator.or_, conditions))


def conditional_nodes(root: Any) -> Iterator[tuple[Any, Tensor]]:
    """The autograd nodes that a gradient from `root` reaches only in some runs, and in which."""
    sources = _sources(root)
    if not any(CHOICE in node.metadata for node in sources):
        return
    arriving = {root: [_Case()]}
    for node in reversed(list(graphlib.TopologicalSorter(sources).static_order())):
        case = _union(arriving.pop(node))
        if case.holds is not None and sources[node]:
            yield node, case.holds
        taken = node.metadata.get(CHOICE)
        for i, (source, _) in enumerate(node.next_functions):
            if source is not None:
                leaving = case if taken is None else case.halves(taken)[i]
                arriving.setdefault(source, []).append(leaving)


def _sources(root: Any) -> dict[Any, list[Any]]:
    found: dict[Any, list[Any]] = {}
    pending = [root]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = [source for source, _ in node.next_functions if source is not None]
            pending += found[node]
    return found
