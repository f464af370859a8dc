"""Finds out which sizes vary between an executor's calls, so that one executable serves them all.

The numbers of a call are the dimensions of its tensors, then its integer arguments and unusual
strides. Calls that differ in those alone form a family. Its first call compiles with static sizes.
Later, each number that has changed is a symbol, and numbers that were always equal share one.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from poptorch_like.compiler.capture.python.pytree import TreeSpec
from poptorch_like.executor.arguments import CallShape
from poptorch_like.ops.ir.size import SMALLEST, Size, SizeNeeded
from poptorch_like.ops.ir.variables import Variables

Numbers = tuple[Any, ...]
_CALLS_KEPT = 8


def family_of(shape: CallShape) -> tuple[Hashable, Numbers]:
    """What the calls of a family have in common, and this call's numbers."""
    specs, integers = _without_integers(shape.specs)
    ranks = tuple([(dtype, len(size)) for dtype, size in shape.tensors])
    sizes = [size for _, size in shape.tensors]
    common = shape.names, specs, ranks, shape.aliases, shape.sources, shape.originals, shape.module
    return common, (*itertools.chain.from_iterable(sizes), *integers)


@functools.lru_cache(256)
def _without_integers(specs: tuple[TreeSpec, ...]) -> tuple[tuple[TreeSpec, ...], Numbers]:
    integers: list[int] = []

    def taken(value: int) -> int:
        integers.append(value)
        return 0

    return tuple(spec.map_integers(taken) for spec in specs), tuple(integers)


def with_numbers(shape: CallShape, numbers: Numbers) -> CallShape:
    """The call of the same family that has these numbers."""
    rest = iter(numbers)
    tensors = [(dtype, tuple(next(rest) for _ in size)) for dtype, size in shape.tensors]
    specs = [spec.map_integers(lambda _: next(rest)) for spec in shape.specs]
    return shape._replace(specs=tuple(specs), tensors=tuple(tensors))  # type: ignore[arg-type]


def _descriptions(shape: CallShape) -> Iterator[str]:
    """A name for each of a call's numbers."""
    for path, (_, size) in zip(shape.paths(), shape.tensors, strict=True):
        yield from (f"dimension {dim} of {path}" for dim in range(len(size)))
    for name, spec in zip(shape.names, shape.specs, strict=True):
        yield from (f"a number in {name}" for _ in _without_integers((spec,))[1])


class Pattern(NamedTuple):
    """The numbers of many calls, as symbolic sizes."""

    variables: Variables
    numbers: Numbers

    def without(self, replacements: Mapping[int, Any]) -> "Pattern":
        """The pattern in which these symbols are replaced, by ints or by sizes of the others."""
        old = self.variables
        factors = {
            i: x // old.variable(i) for i, x in replacements.items() if i in old.symbols_in(x)
        }
        replacements = {i: x for i, x in replacements.items() if i not in factors}
        kept = [i for i in range(old.symbol_count) if i not in replacements]
        new = Variables([old.hints[i] // factors.get(i, 1) for i in kept])
        symbols: list[Any] = list(old.symbol_hints)
        for number, i in enumerate(kept):
            symbols[i] = new.variable(number) * factors.get(i, 1)
        replaced = {i: old.substituted(size, symbols) for i, size in replacements.items()}
        symbols = [replaced.get(i, size) for i, size in enumerate(symbols)]
        return Pattern(new, tuple(old.substituted(size, symbols) for size in self.numbers))

    def at(self, hints: Sequence[int]) -> "Pattern":
        """The same pattern without guards, for a trace in which the symbols have these values."""
        new = Variables(list(hints))
        symbols = [new.variable(i) for i in range(len(hints))]
        return Pattern(new, tuple(self.variables.substituted(x, symbols) for x in self.numbers))

    def matcher(self) -> Callable[[Numbers], tuple[int, ...] | None]:
        """A function that gives the symbols' values in a call, if it fits and the guards hold."""
        variables = self.variables
        definitions = self.definitions()
        admits, evaluate = variables.admitter(), variables.evaluator(self.numbers)

        def match(numbers: Numbers) -> tuple[int, ...] | None:
            symbols = tuple([numbers[i] // factor for i, factor in definitions])
            return symbols if admits(*symbols) and evaluate(*symbols) == numbers else None

        return match

    def definitions(self) -> list[tuple[int, int]]:
        """For each symbol, the index of a number that is a multiple of it, and the factor."""
        found: dict[int, tuple[int, int]] = {}
        for index, size in enumerate(self.numbers):
            match size:
                case Size(terms=(((symbol,), factor),)):
                    found.setdefault(symbol, (index, factor))
        return [found[symbol] for symbol in range(self.variables.symbol_count)]


class Family:
    """What an executor has learned about the numbers of one family of calls."""

    def __init__(self) -> None:
        self._calls: collections.deque[Numbers] = collections.deque(maxlen=_CALLS_KEPT)
        """The numbers of the latest calls that needed a trace."""
        self._fixed_at: dict[tuple[int, str], int] = {}
        """For the index of a number and a line that has fixed it, its value then."""
        self._needed: set[int] = set()
        """The indices that stay static, because one line has fixed them at two different values."""
        self._has_fixed = False
        """Whether the present compilation has fixed a number. Later ones may merely follow from it,
        as the length of a mask does from that of a cache, so they say nothing about other calls."""
        self.notes: dict[int, str] = {}
        """For the index of a number that is fixed although it varies, why."""

    def note(self, numbers: Numbers) -> None:
        if numbers not in self._calls:
            self._calls.append(numbers)

    def pattern_for(
        self, shape: CallShape, micro_batches: int, declared: Mapping[int, Hashable]
    ) -> Pattern | None:
        """The sizes to compile a call with, or None for static ones.

        `micro_batches` divides each tensor's first dimension. `declared` has the indices of the
        numbers that are said to vary, each with a label. Equal labels promise equal numbers.
        """
        numbers = family_of(shape)[1]
        self.note(numbers)
        self._has_fixed = False
        ranks = [len(size) for _, size in shape.tensors]
        starts = itertools.accumulate(ranks, initial=0)
        batches = {start for start, rank in zip(starts, ranks, strict=False) if rank}
        hints: dict[Hashable, int] = {}
        chosen: dict[int, tuple[Hashable, int]] = {}
        for i, history in enumerate(zip(*self._calls, strict=True)):
            factor = micro_batches if i in batches else 1
            is_free = i not in self._needed and numbers[i] // factor >= SMALLEST
            if is_free and (i in declared or len(set(history)) > 1):
                key = declared.get(i), *(number // factor for number in history)
                hints[key], chosen[i] = numbers[i] // factor, (key, factor)
        if not hints:
            return None
        variables = Variables(list(hints.values()))
        symbols = {key: variables.variable(i) for i, key in enumerate(hints)}
        sizes = {i: symbols[key] * factor for i, (key, factor) in chosen.items()}
        return Pattern(variables, tuple(sizes.get(i, n) for i, n in enumerate(numbers)))

    def narrowed(self, shape: CallShape, pattern: Pattern, error: BaseException) -> Pattern | None:
        """The pattern to try after `error` has ended a compilation, or None for static sizes."""
        variables = pattern.variables
        if isinstance(error, SizeNeeded) and error.replacements:
            replacements, line = error.replacements, error.source
            cause = _cause("a plain integer", line)
        else:
            replacements = dict(enumerate(variables.symbol_hints))
            message = (str(error).strip() or type(error).__name__).splitlines()[0]
            line = getattr(error, "location", None)
            cause = _cause("static sizes", line) + f" ({message:.200})"
        narrow = pattern.without(replacements)
        changes = zip(_descriptions(shape), pattern.numbers, narrow.numbers, strict=True)
        is_first = not self._has_fixed
        for i, (description, before, now) in enumerate(changes):
            if isinstance(before, Size) and not isinstance(now, Size):
                self._has_fixed = True
                if is_first and self._fixed_at.setdefault((i, str(line)), now) != now:
                    self._needed.add(i)
                self.notes[i] = f"{description} is fixed, since {cause}"
        return narrow if narrow.variables.symbol_count else None

    def describe(self, shape: CallShape, numbers: Sequence[Any]) -> list[str]:
        """For a summary: what varies in an executable with these numbers, and what could not."""
        named = list(enumerate(zip(_descriptions(shape), numbers, strict=True)))
        free = [f"{name} is {size}" for _, (name, size) in named if isinstance(size, Size)]
        fixed = [self.notes.get(i) for i, (_, size) in named if not isinstance(size, Size)]
        more = f", and {len(free) - 6} more" if len(free) > 6 else ""
        lines = [f"Sizes that vary: {', '.join(free[:6])}{more}"] if free else []
        return lines + [f"Sizes: {note}" for note in filter(None, fixed)][:6]


def _cause(need: str, source: object) -> str:
    return f"{source or 'the compiler'} needs {need}"


def declared_numbers(
    shape: CallShape, dimensions: Mapping[str, Mapping[int, str | None]]
) -> dict[int, Hashable]:
    """The index and the label of each number that `Options.varyingDimensions` names."""
    declared: dict[int, Hashable] = {}
    start = 0
    for path, (_, size) in zip(shape.paths(), shape.tensors, strict=True):
        for name, dims in dimensions.items():
            if path == name or path.startswith(f"{name}[") or f"[{name!r}]" in path:
                inside = (dim for dim in dims if -len(size) <= dim < len(size))
                declared |= {start + dim % len(size): dims[dim] for dim in inside}
        start += len(size)
    return declared
