"""Gives a trace its counts: the sizes that depend on data, such as the length of `x[mask]`.

A count is a variable of its own, which may be 0 or 1 too. Whatever the trace assumes of it is
checked by the program, and an executor traces again with what a failed check has taught it.
"""

import collections
import math
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from torch import Tensor, fx

from poptorch_like.compiler.capture.tracer.graph import ancestors, call_of
from poptorch_like.compiler.capture.tracer.likely_counts import likely_counts
from poptorch_like.compiler.capture.tracer.recorder import Recorder, map_tensors
from poptorch_like.ops.aten.counts import ASSUME, COUNT
from poptorch_like.ops.aten.loops import CLOSE_LOOP, OPEN_LOOP
from poptorch_like.ops.ir.size import SMALLEST, Size, SizeNeeded, hint
from poptorch_like.ops.ir.symints import TorchSymbols, from_torch, to_torch
from poptorch_like.ops.ir.variables import Variables
from poptorch_like.ops.loops import MustUnroll
from poptorch_like.options.errors import SourceLine
from poptorch_like.options.log import logger

Site = tuple[SourceLine | None, int]
"""The line that makes a count, and how many it has made before."""
Polynomial = tuple[tuple[tuple[Site, ...], int], ...]
"""In earlier counts: for each term, its factors and its coefficient."""
_FIRST_GROWTH = 4


class Assumption(NamedTuple):
    """What the next trace takes a count to be."""

    seen: int | None = None
    """Its value in the call that is being compiled, if that is known."""
    equals: Polynomial | None = None
    """Set if it is no variable of its own."""
    growth: int = _FIRST_GROWTH
    """For a count without a bound, its capacity in units."""

    def with_room(self, count: int, unit: int) -> "Assumption":
        """With a capacity of at least twice `count`."""
        needed = 2 * count // unit if unit else 0
        return self._replace(growth=max(self.growth, 1 << needed.bit_length()))


CountPlan = dict[Site, Assumption]


def _constant(value: int) -> Polynomial:
    return (((), value),)


def learn(plan: CountPlan, sites: Sequence[Site], rows: Sequence[Sequence[Sequence[int]]]) -> None:
    """Take in the micro-batches that broke an assumption, as the slot of counts reports them."""
    for site, reports in zip(sites, zip(*rows, strict=True), strict=True):
        (value, is_broken, _), known = reports[0], plan.get(site, Assumption())
        for count, broke, unit in reports:
            known = known.with_room(count, unit) if broke else known
        if is_broken:
            known = known._replace(equals=_constant(value) if value < SMALLEST else None)
        plan[site] = known._replace(seen=value)


def forget_call(plan: CountPlan) -> None:
    """Keep only what holds for other calls too."""
    plan.update({site: Assumption(growth=known.growth) for site, known in plan.items()})


class Counts:
    """The counts of one compilation's latest trace."""

    def __init__(
        self, plan: CountPlan, variables: Variables | None, tensors: Mapping[str, Tensor]
    ) -> None:
        """`tensors` has the call's arguments and the weights, by slot."""
        self._plan, self.variables, self._tensors = dict(plan), variables, tensors
        self._lacks_variables = False
        self.sites: list[Site] = []
        self._sites: dict[int, Site] = {}
        """By the number of their variable."""

    def begin(self, recorder: Recorder) -> None:
        self._recorder, self.sites, self._sites = recorder, [], {}
        self._sizes: dict[Site, Any] = {}
        self._made: collections.Counter[SourceLine | None] = collections.Counter()
        self._by_value: dict[int, Any] = {}
        self._spellings: dict[str, int] = {}
        self._numbers: dict[fx.Node, int] = {}
        if self.variables:
            self.variables.take_count_guards()

    def size(
        self, value: Tensor, *, bound: Any = None, unit: Any = 0, likely: int | None = None
    ) -> Any:
        """The size that the int64 scalar `value` holds.

        It never exceeds `bound`. If it has none, it is a small multiple of `unit`. It is taken
        to equal `likely` until a run shows otherwise.
        """
        if bound is not None and from_torch(bound) == 0:
            return 0
        node = self._recorder.node(value)
        if (number := self._number(node)) not in self._by_value:
            self._by_value[number] = self._new_size(node, *map(from_torch, (bound, unit, likely)))
        return to_torch(self._by_value[number])

    def _new_size(self, node: fx.Node, bound: Any, unit: Any, likely: int | None) -> Any:
        self._require_no_loop()
        source = self._recorder.origin().source
        site = source, self._made[source]
        self._made[source] += 1
        seen, equals, growth = self._plan.get(site, Assumption())
        if likely is not None and seen is None:
            equals = _constant(likely)
        capacity = growth * unit if bound is None else bound
        if equals is not None and all(x in self._sizes for term, _ in equals for x in term):
            terms = (math.prod(map(self._sizes.__getitem__, term), start=k) for term, k in equals)
            size, capacity = sum(terms), None
        elif self.variables is None:
            self._lacks_variables = True
            raise SizeNeeded({})
        else:
            # A guess leaves room on both sides, so that few comparisons come out as special cases.
            likely = max(hint(capacity) - SMALLEST if seen is None else seen, SMALLEST)
            number = self.variables.count(len(self.sites), likely)
            self.variables.torch_symbols.add_count(number, is_guess=seen is None)
            size, self._sites[number] = self.variables.variable(number), site
        self.sites.append(site)
        self._sizes[site] = size
        self._recorder.add_effect(COUNT, [node, size, capacity, unit, hint(size)])
        return size

    def _require_no_loop(self) -> None:
        """Each step of a loop would need a count of its own."""
        open_loops: list[fx.Node] = []
        for node in self._recorder.graph.nodes:
            if node.target is OPEN_LOOP:
                open_loops.append(node)
            elif node.target is CLOSE_LOOP:
                open_loops.pop()
        if open_loops:
            raise MustUnroll(open_loops[-1].meta["origin"].source)

    def _number(self, node: fx.Node) -> int:
        """Equal for nodes that compute the same, as `labels != 0` written twice does."""
        for step in sorted(ancestors([node]) - self._numbers.keys()):
            spelling = step.name
            if step.op == "call_function":
                op, inputs = call_of(step)
                operands = map_tensors(lambda x: {"node": self._numbers[x]}, inputs, fx.Node)
                spelling = repr((op, operands, step.meta["type"], step.meta.get("rng_stream")))
            self._numbers[step] = self._spellings.setdefault(spelling, len(self._spellings))
        return self._numbers[node]

    def record_guards(self) -> None:
        """Move the guards on counts into the graph, since no call can check them beforehand."""
        for guard in self.variables.take_count_guards() if self.variables else ():
            self._recorder.add_effect(ASSUME, guard)

    def settle(self, error: BaseException) -> bool:
        """Change the plan so that a new trace avoids `error`. False if counts are not its cause."""
        if self._lacks_variables:
            self._lacks_variables, self.variables = False, Variables([])
            TorchSymbols(self.variables)
            return True
        if not self.variables:
            return False
        # Any other failure falls back on fixed counts, which give the result or the true error.
        wanted = {number: self.variables.hints[number] for number in self._sites}
        if isinstance(error, SizeNeeded):
            wanted = {n: size for n, size in error.replacements.items() if n in self._sites}
        fixed = {self._sites[n] for n, size in wanted.items() if size == self.variables.hints[n]}
        if not self._replace_guesses(fixed):
            for number, size in wanted.items():
                self._tie(number, size)
        logger.debug("Fixing %d sizes that depend on data", len(wanted), exc_info=error)
        self._sites = {}
        return bool(wanted)

    def _replace_guesses(self, sites: Set[Site]) -> bool:
        """Before a guess is fixed, look at the data. True if that has told anything new."""
        guessed = {site for site in sites if self._plan.get(site, Assumption()).seen is None}
        values = likely_counts(self._recorder.graph, self._tensors) if guessed else []
        for site, value in zip(self.sites, values, strict=False):
            known = self._plan.get(site, Assumption())
            if known.seen is None:
                is_special = site in sites and value < SMALLEST
                equals = _constant(value) if is_special else known.equals
                self._plan[site] = known._replace(seen=value, equals=equals)
        return not guessed.isdisjoint(self.sites[: len(values)])

    def _tie(self, number: int, size: Any) -> None:
        assert self.variables is not None
        site = self._sites[number]
        known, earlier = self._plan.get(site, Assumption()), self.sites[: self.sites.index(site)]
        terms = size.terms if isinstance(size, Size) else (((), size),)
        equals: Any = tuple((tuple(map(self._sites.get, term)), k) for term, k in terms)
        if known.seen is not None and known.seen != hint(size):
            equals = _constant(known.seen)
        elif not all(x in earlier for term, _ in equals for x in term):
            equals = _constant(hint(size))
        self._plan[site] = known._replace(equals=equals)
