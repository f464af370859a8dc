"""The variables of a compilation's symbolic sizes: their guards, and their values in a call."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from poptorch_like.ops.ir.size import (
    SMALLEST,
    Guard,
    Size,
    SizeNeeded,
    equal,
    hint,
    value_of,
    varies,
)


class Variables:
    """The first are symbols, whose values a call gives. The rest are quotients of earlier ones."""

    def __init__(self, hints: Sequence[int]) -> None:
        self.hints, self.symbol_count = list(hints), len(hints)
        self.quotients: dict[tuple[Any, Any], int] = {}
        """The number of the variable for each dividend and divisor."""
        self.counts: set[int] = set()
        """The variables that depend on the data. None is left in a program after lowering."""
        self.guards: dict[Guard, None] = {}
        self._fixed: set[int] = set()
        """The quotients that a guard holds at their hints."""
        self.torch_symbols: Any = None
        """Their counterparts in torch, while a compilation traces with them."""

    @property
    def symbol_hints(self) -> tuple[int, ...]:
        return tuple(self.hints[: self.symbol_count])

    def variable(self, number: int) -> Any:
        return Size(self, (((number,), 1),))

    def quotient(self, dividend: Any, divisor: Any) -> Any:
        if (dividend, divisor) not in self.quotients:
            self.quotients[dividend, divisor] = len(self.hints)
            self.hints.append(hint(dividend) // hint(divisor))
        number = self.quotients[dividend, divisor]
        return self.hints[number] if number in self._fixed else self.variable(number)

    def count(self, index: int, likely: int) -> int:
        """The number of a variable for a trace's count of this index, whose hint is `likely`.

        No call gives its value, so it holds the place of a quotient that is always zero. The
        divisor only tells it from the other counts.
        """
        number = self.quotients.setdefault((0, -1 - index - (likely << 16)), len(self.hints))
        self.hints += [likely] * (number == len(self.hints))
        self.counts.add(number)
        return number

    def definitions(self) -> list[tuple[Any, Any] | None]:
        """What the variables after the symbols stand for, whatever their hints. None is a count."""
        return [None if number in self.counts else key for key, number in self.quotients.items()]

    def operands_of(self, number: int) -> tuple[Any, Any]:
        """The dividend and the divisor of a quotient."""
        return list(self.quotients)[number - self.symbol_count]

    def counts_in(self, value: Any) -> set[int]:
        """The counts in a symbolic number, or in tuples of them."""
        if not (self.counts and varies(value)):
            return set()
        if isinstance(value, tuple):
            return set().union(*map(self.counts_in, value))
        return self.counts & value.symbols()

    def require_no_counts(self, value: Any) -> None:
        """If there are counts in `value`, the compilation starts again with them fixed."""
        if counts := self.counts_in(value):
            raise SizeNeeded({number: self.hints[number] for number in counts})

    def take_count_guards(self) -> list[Guard]:
        """Remove the guards that only a program can check, and return them."""
        taken = (
            [guard for guard in self.guards if self.counts_in(guard.size)] if self.counts else []
        )
        for guard in taken:
            del self.guards[guard]
        return taken

    def fix_quotients(self, size: Size) -> None:
        """From now on the quotients in `size` are plain ints. Their symbols may still vary."""
        if self.counts_in(size):
            return
        for number in (n for monomial, _ in size.terms for n in monomial if n >= self.symbol_count):
            equal(self.variable(number), self.hints[number])
            self._fixed.add(number)

    def required_multiples(self) -> dict[int, Any]:
        """For each symbol that a guard seems to need divisible, the multiple of it to use instead.

        To torch `2 * (n // 2)` is then `n`, as in a U-Net. With `2 * n` for `n`, we see it too.
        """
        equations = [x for x, how in self.guards if how == "==" and not self.counts_in(x)]
        used = {n for size in equations for monomial, _ in size.terms for n in monomial}
        found: dict[int, int] = {}
        for (dividend, divisor), number in self.quotients.items():
            if number in used - self._fixed and isinstance(divisor, int):
                for symbol in self.symbols_in(dividend):
                    factor = math.lcm(found.get(symbol, 1), divisor)
                    if self.hints[symbol] % factor == 0 and self.hints[symbol] >= SMALLEST * factor:
                        found[symbol] = factor
        return {symbol: factor * self.variable(symbol) for symbol, factor in found.items()}

    def values(self, symbols: Sequence[int], counts: Mapping[int, int] = {}) -> list[int]:
        """The value of every variable, given those of the symbols and of any counts."""
        values = list(symbols)
        for (dividend, divisor), number in self.quotients.items():
            quotient = value_of(dividend, values) // (value_of(divisor, values) or 1)
            values.append(counts.get(number, quotient))
        return values

    def substituted(self, size: Any, symbols: Sequence[Any]) -> Any:
        """`size` with other sizes in place of the symbols. Only its own quotients are made."""

        def variable(number: int) -> Any:
            if number < self.symbol_count:
                return symbols[number]
            dividend, divisor = self.operands_of(number)
            return self.substituted(dividend, symbols) // (self.substituted(divisor, symbols) or 1)

        if not isinstance(size, Size):
            return size
        return sum(math.prod(map(variable, monomial), start=k) for monomial, k in size.terms)

    def evaluator(self, expression: object) -> Callable[..., Any]:
        """A quick function from the symbols' values to that of sizes, or of tuples of them.

        The text that it compiles holds nothing but the integers of these sizes.
        """
        symbols = ", ".join(f"s{i}" for i in range(self.symbol_count))
        quotients = "".join(f"s{i} := {a} // ({b} or 1), " for (a, b), i in self.quotients.items())
        return eval(f"lambda {symbols}: ({quotients}{expression},)[-1]", {})

    def admitter(self) -> Callable[..., bool]:
        """A function that tells whether all guards hold for these values of the symbols."""
        least = (f"s{i} >= {SMALLEST}" for i in range(self.symbol_count))
        return self.evaluator(" and ".join([*least, *map(str, self.guards)]))

    def symbols_in(self, size: Any) -> set[int]:
        found: set[int] = set()
        for monomial, _ in size.terms if isinstance(size, Size) else ():
            for number in monomial:
                if number < self.symbol_count or number in self.counts:
                    found.add(number)
                else:
                    found.update(*map(self.symbols_in, self.operands_of(number)))
        return found
