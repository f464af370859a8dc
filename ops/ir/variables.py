"""The variables of a compilation's symbolic sizes: their guards, and their values in a call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from poptorch_like.ops.ir.size import SMALLEST, Guard, Size, equal, hint, value_of


class Variables:
    """The first are symbols, whose values a call gives. The rest are quotients of earlier ones."""

    def __init__(self, hints: Sequence[int]) -> None:
        self.hints, self.symbol_count = list(hints), len(hints)
        self.quotients: dict[tuple[Any, Any], int] = {}
        """The number of the variable for each dividend and divisor."""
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

    def fix_quotients(self, size: Size) -> None:
        """From now on the quotients in `size` are plain ints. Their symbols may still vary."""
        for number in (n for monomial, _ in size.terms for n in monomial if n >= self.symbol_count):
            equal(self.variable(number), self.hints[number])
            self._fixed.add(number)

    def required_multiples(self) -> dict[int, Any]:
        """For each symbol that a guard seems to need divisible, the multiple of it to use instead.

        To torch `2 * (n // 2)` is then `n`, as in a U-Net. With `2 * n` for `n`, we see it too.
        """
        equations = [guard.size for guard in self.guards if guard.relation == "=="]
        used = {n for size in equations for monomial, _ in size.terms for n in monomial}
        found: dict[int, int] = {}
        for (dividend, divisor), number in self.quotients.items():
            if number in used - self._fixed and isinstance(divisor, int):
                for symbol in self.symbols_in(dividend):
                    factor = math.lcm(found.get(symbol, 1), divisor)
                    if self.hints[symbol] % factor == 0 and self.hints[symbol] >= SMALLEST * factor:
                        found[symbol] = factor
        return {symbol: factor * self.variable(symbol) for symbol, factor in found.items()}

    def values(self, symbols: Sequence[int]) -> list[int]:
        """The value of every variable, given those of the symbols."""
        values = list(symbols)
        for dividend, divisor in self.quotients:
            values.append(value_of(dividend, values) // (value_of(divisor, values) or 1))
        return values

    def substituted(self, size: Any, symbols: Sequence[Any]) -> Any:
        """`size` with other sizes in place of the symbols. Only its own quotients are made."""

        def variable(number: int) -> Any:
            if number < self.symbol_count:
                return symbols[number]
            dividend, divisor = list(self.quotients)[number - self.symbol_count]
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
                if number < self.symbol_count:
                    found.add(number)
                else:
                    operands = list(self.quotients)[number - self.symbol_count]
                    found.update(*map(self.symbols_in, operands))
        return found
