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
_LEAST_GROWTH = 4
"""A count without a bound has room for at least so many units."""
_SLACK, _LEAST_CAPACITY, _LEAST_SAVING = 4, 256, 4
"""A sparse selection has room for so many times its count, if that saves enough of its bound."""


class Assumption(NamedTuple):
    """What the next trace takes a count to be."""

    seen: int | None = None
    """Its value in the call that is being compiled, if that is known."""
    equals: Polynomial | None = None
    """Set if it is no variable of its own."""
    share: float | None = None
    """The most that it has been, in units. The unit of a count that has a bound is that bound."""

    def having_been(self, count: int, unit: int) -> "Assumption":
        return self._replace(share=max(self.share or 0, count / max(unit, 1)))

    def capacity(self, unit: Any, *, is_bound: bool) -> Any:
        """A power of two times the unit, so that a count which grows seldom compiles again."""
        if not is_bound:
            return unit * max(1 << int(2 * (self.share or 0)).bit_length(), _LEAST_GROWTH)
        if self.share is None:
            return unit
        saving = int(hint(unit) / max(_SLACK * self.share * hint(unit), _LEAST_CAPACITY))
        return unit // (1 << saving.bit_length() - 1) + 1 if saving >= _LEAST_SAVING else unit


CountPlan = dict[Site, Assumption]


def _constant(value: int) -> Polynomial:
    return (((), value),)


def learn(plan: CountPlan, sites: Sequence[Site], rows: Sequence[Sequence[Sequence[int]]]) -> None:
    """Take in the micro-batches that broke an assumption, as the slot of counts reports them."""
    for site, reports in zip(sites, zip(*rows, strict=True), strict=True):
        (value, is_broken, _), known = reports[0], plan.get(site, Assumption())
        for count, _, unit in reports:
            known = known.having_been(count, unit)
        if is_broken:
            known = known._replace(equals=_constant(value) if value < SMALLEST else None)
        plan[site] = known._replace(seen=value)


def forget_call(plan: CountPlan) -> None:
    """Keep only what holds for other calls too."""
    plan.update({site: Assumption(share=known.share) for site, known in plan.items()})


class Counts:
    """The counts of one compilation's latest trace."""

    def __init__(
        self, plan: CountPlan, variables: Variables | None, tensors: Mapping[str, Tensor]
    ) -> None:
        """`tensors` has the call's arguments and the weights, by slot."""
        self._plan, self.variables, self._tensors = dict(plan), variables, tensors
        self._lacks_variables = False
        self.sites: list[Site] = []
        self.is_tight = False
        """Whether a count has less room than its bound."""
        self._sites: dict[int, Site] = {}
        """By the number of their variable."""

    def begin(self, recorder: Recorder, *, can_repeat: bool) -> None:
        """Only a call that `can_repeat` gives a count less room than its bound."""
        self._can_repeat, self.is_tight = can_repeat, False
        self._units: dict[Site, tuple[Any, bool]] = {}
        """For the counts whose capacity their data may change: the unit, and if it is a bound."""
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
        seen, equals, _ = known = self._plan.get(site, Assumption())
        if likely is not None and seen is None:
            equals = _constant(int(likely))
        capacity = unit = unit if bound is None else bound
        if bound is None or (self._can_repeat and hint(bound) >= _LEAST_SAVING * _LEAST_CAPACITY):
            capacity = known.capacity(unit, is_bound=bound is not None)
            self.is_tight |= bound is not None and capacity != bound
            self._units[site] = unit, bound is not None
        if equals is not None and all(x in self._sizes for term, _ in equals for x in term):
            terms = (math.prod(map(self._sizes.__getitem__, term), start=k) for term, k in equals)
            size, capacity = sum(terms), None
            self._units.pop(site, None)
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
        # A guess follows from the call's sizes, and the graph must be the same for all of those.
        recorded = -1 if seen is None else hint(size)
        self._recorder.add_effect(COUNT, [node, size, capacity, unit, recorded])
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

    def fit_capacities(self) -> bool:
        """Look at the data of counts that no run has shown. True if that calls for a new trace."""
        new = {x for x in self._units if self._plan.get(x, Assumption()).share is None}
        values = likely_counts(self._recorder.graph, self._tensors) if new else []
        is_changed = False
        for site, value in zip(self.sites, values, strict=False):
            if site in new:
                (unit, is_bound), before = self._units[site], self._plan.get(site, Assumption())
                self._plan[site] = after = before.having_been(value, hint(unit))
                old, now = (x.capacity(hint(unit), is_bound=is_bound) for x in (before, after))
                is_changed |= old != now
        return is_changed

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
        is_new = self._replace_guesses(fixed if isinstance(error, SizeNeeded) else {*self.sites})
        for number, size in () if is_new else wanted.items():
            self._tie(number, size)
        logger.debug("A trace with sizes that depend on data has failed", exc_info=error)
        self._sites = {}
        return is_new or bool(wanted)

    def _replace_guesses(self, sites: Set[Site]) -> bool:
        """Before guesses are fixed, look at the data. True if that has told anything new."""
        guessed = {site for site in sites if self._plan.get(site, Assumption()).seen is None}
        values = likely_counts(self._recorder.graph, self._tensors) if guessed else []
        for site, value in zip(self.sites, values, strict=False):
            known = self._plan.get(site, Assumption())
            if site in guessed:
                known = known._replace(equals=_constant(value) if value < SMALLEST else None)
            self._plan[site] = known if known.seen is not None else known._replace(seen=value)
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
