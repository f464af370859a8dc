"""Symbolic sizes: the lengths of dimensions that vary from call to call.

A `Size` is a polynomial in a few symbols, and can stand wherever a shape has an int. It carries
its value in the call that is being compiled, its hint. Code treats it as follows:

- Arithmetic is exact, and gives a plain int where the symbols cancel.
- `<`, `>=` and truth are answered for the hint, and leave a guard. A later call that breaks a
  guard compiles again, so a heuristic should compare `hint(size)` instead.
- `==` asks whether two sizes are always equal, and leaves no guard: code must still be right if
  they differ here and are equal in some call. Only `== 0` is answered for the hint.
- A dimension of a traced tensor is 0 or 1 only as a plain int, so `== 1` is exact for it.
- Whatever needs a plain int, such as `range`, raises `SizeNeeded`. The compilation then starts
  again with those symbols fixed.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from poptorch_like.options.errors import SourceLine

if TYPE_CHECKING:
    from poptorch_like.ops.ir.variables import Variables

Monomial = tuple[int, ...]
"""The numbers of the variables that are multiplied, in ascending order."""
Terms = tuple[tuple[Monomial, int], ...]
SMALLEST = 2
"""No symbol is less. Sizes of 0 and 1 change what torch computes, so they compile on their own."""
_RARELY_REACHED = 16384


class SizeNeeded(BaseException):
    """Some symbols cannot vary freely. A model's own `except Exception` must not catch this."""

    def __init__(self, replacements: Mapping[int, Any]) -> None:
        self.replacements = replacements
        """For each of those symbols, the int or the `Size` that it has to equal.

        A multiple of the symbol itself means that it has to be divisible by that factor.
        """
        self.source: SourceLine | None = None


class Guard(NamedTuple):
    """A condition that the programs rely on: `size` stands in this relation to zero."""

    size: Size
    relation: str

    def __str__(self) -> str:
        return f"{self.size} {self.relation} 0"


class _Number:
    """A number that is known only at run time. Arithmetic that is not exact gives a `Formula`."""

    __slots__ = ()
    variables: Variables

    def symbols(self) -> set[int]:
        raise NotImplementedError

    def __float__(self) -> float:
        raise SizeNeeded({number: self.variables.hints[number] for number in self.symbols()})

    __int__ = __round__ = __floor__ = __ceil__ = __trunc__ = __float__


class Formula(_Number):
    """A float that follows from sizes, such as the divisor of a mean. Programs compute it."""

    __slots__ = ("op", "operands", "variables")

    def __init__(self, op: str, *operands: Any) -> None:
        self.op, self.operands = op, operands
        self.variables = next(x.variables for x in operands if isinstance(x, _Number))

    def symbols(self) -> set[int]:
        return set().union(*(x.symbols() for x in self.operands if isinstance(x, _Number)))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float):
            return float(self) == other
        return isinstance(other, Formula) and (self.op, self.operands) == (other.op, other.operands)

    def __hash__(self) -> int:
        return hash((self.op, self.operands))

    def __neg__(self) -> Formula:
        return Formula("Mul", self, -1.0)

    def __bool__(self) -> bool:
        return bool(float(self))

    def __lt__(self, other: Any) -> bool:
        return bool(float(self) < other)

    __le__ = __gt__ = __ge__ = __lt__  # They all need the value, and so never return.

    def __repr__(self) -> str:
        return f"{self.op}{self.operands}"


FORMULA_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": operator.pow,
}


def _inexact(op: str, *operands: Any) -> Any:
    if all(isinstance(x, int | float | _Number) for x in operands):
        return Formula(op, *operands)
    return NotImplemented


for _op, _function in FORMULA_OPS.items():
    _name = _function.__name__
    setattr(_Number, f"__{_name}__", lambda a, b, op=_op: _inexact(op, a, b))
    setattr(_Number, f"__r{_name}__", lambda a, b, op=_op: _inexact(op, b, a))


class Size(_Number):
    """A polynomial with integer coefficients that is not constant."""

    __slots__ = ("_hash", "hint", "terms", "variables")

    def __init__(self, variables: Variables, terms: Terms) -> None:
        self.variables, self.terms, self._hash = variables, terms, hash(terms)
        self.hint = self.at(variables.hints)

    def at(self, values: Sequence[int]) -> int:
        """Its value, given those of all variables."""
        total = 0
        for monomial, product in self.terms:
            for number in monomial:
                product *= values[number]
            total += product
        return total

    def symbols(self) -> set[int]:
        return self.variables.symbols_in(self)

    # Arithmetic

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, int | Size):
            return _inexact("Add", self, other)
        return _sum(self, other)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int | Size):
            return _inexact("Mul", self, other)
        return self if other.__class__ is int and other == 1 else _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, int | Size) else _inexact("Sub", self, other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other if isinstance(other, int) else _inexact("Sub", other, self)

    def __pow__(self, power: Any) -> Any:
        is_exact = isinstance(power, int) and power >= 0
        return math.prod([self] * power) if is_exact else _inexact("Pow", self, power)

    def __floordiv__(self, other: Any) -> Any:
        return _floor_divide(self, other) if isinstance(other, int | Size) else NotImplemented

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_divide(other, self) if isinstance(other, int) else NotImplemented

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other if isinstance(other, int | Size) else NotImplemented

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self if isinstance(other, int) else NotImplemented

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def bit_length(self) -> int:
        """It leaves guards, which hold until the size doubles or halves."""
        return next(bits for bits in itertools.count() if abs(self) < 2**bits)

    def __index__(self) -> int:
        return int(float(self))

    # Comparisons

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size):
            return self.terms == other.terms and self.variables is other.variables
        return isinstance(other, int | float) and other == 0 and equal(self, 0)

    def __bool__(self) -> bool:
        return not equal(self, 0)

    def __ge__(self, other: Any) -> Any:
        if isinstance(other, float):
            return self >= math.ceil(other) if math.isfinite(other) else other < 0
        return _is_not_negative(self - other) if isinstance(other, int | Size) else NotImplemented

    def __le__(self, other: Any) -> Any:
        return -self >= -other if isinstance(other, int | float | Size) else NotImplemented

    def __gt__(self, other: Any) -> Any:
        return not self <= other if isinstance(other, int | float | Size) else NotImplemented

    def __lt__(self, other: Any) -> Any:
        return not self >= other if isinstance(other, int | float | Size) else NotImplemented

    def __repr__(self) -> str:
        """As an expression in C or Python, whose variables are `s0`, `s1` and so on."""
        parts = (
            "*".join([str(factor)] * (factor != 1 or not monomial) + [f"s{i}" for i in monomial])
            for monomial, factor in reversed(self.terms)
        )
        text = " + ".join(parts).replace("+ -", "- ").replace("- 1*", "- ")
        return text if text.isidentifier() else f"({text})"


def _terms(size: Any) -> Terms:
    return size.terms if isinstance(size, Size) else (((), int(size)),)


@functools.lru_cache(4096)
def _sum(size: Size, other: Any) -> Any:
    return _polynomial(size.variables, (*size.terms, *_terms(other)))


@functools.lru_cache(4096)
def _product(size: Size, other: Any) -> Any:
    pairs = ((tuple(sorted(m + n)), a * b) for m, a in size.terms for n, b in _terms(other))
    return _polynomial(size.variables, pairs)


def _polynomial(variables: Variables, terms: Iterable[tuple[Monomial, int]]) -> Any:
    total: dict[Monomial, int] = {}
    for monomial, factor in terms:
        total[monomial] = total.get(monomial, 0) + factor
    kept = tuple(sorted((term for term in total.items() if term[1]), key=_degree_first))
    return Size(variables, kept) if kept and kept[-1][0] else total.get((), 0)


def _degree_first(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0]


@functools.lru_cache(4096)
def _long_division(dividend: Any, divisor: Any) -> tuple[Any, Any]:
    """A quotient and a remainder, in which no term is a multiple of the divisor's leading one."""
    variables = (dividend if isinstance(dividend, Size) else divisor).variables
    leading, scale = _terms(divisor)[-1]
    quotient, remainder = 0, 0
    while isinstance(dividend, Size) or dividend:
        monomial, factor = _terms(dividend)[-1]
        rest = list(monomial)
        if factor % scale == 0 and all(leading.count(n) <= rest.count(n) for n in leading):
            for number in leading:
                rest.remove(number)
            part = _polynomial(variables, [(tuple(rest), factor // scale)])
            quotient, dividend = quotient + part, dividend - part * divisor
        else:
            part = _polynomial(variables, [(monomial, factor)])
            remainder, dividend = remainder + part, dividend - part
    return quotient, remainder


def _floor_divide(dividend: Any, divisor: Any) -> Any:
    quotient, remainder = _long_division(dividend, divisor)
    if isinstance(remainder, int) and isinstance(divisor, int):
        return quotient + remainder // divisor
    if is_zero(remainder):
        return quotient
    if always(0, remainder) and always(remainder + 1, divisor):
        return quotient
    if always(remainder, -1) and always(0, remainder + divisor):
        return quotient - 1
    if isinstance(divisor, int) and (simpler := _simpler_division(remainder, divisor)) is not None:
        return quotient + simpler
    equal(divisor, 0)
    variables = (dividend if isinstance(dividend, Size) else divisor).variables
    return quotient + variables.quotient(remainder, divisor)


def _simpler_division(dividend: Size, divisor: int) -> Any:
    """The quotient by way of one that is nearer to a normal form, or None if this is in it.

    Layers reach one size in many ways, as `(n - 1) // 2 + 1` and `(n + 1) // 2`, and the results
    must compare equal.
    """
    variables, constant = dividend.variables, dict(dividend.terms).get((), 0)
    if divisor < 0:
        return -dividend // -divisor
    if dividend.terms[-1][1] < 0:
        return -ceiling_divide(-dividend, divisor)
    if not 0 <= constant < divisor:
        return (dividend - constant + constant % divisor) // divisor + constant // divisor
    if (common := math.gcd(divisor, *(k for monomial, k in dividend.terms if monomial))) > 1:
        return ((dividend - constant) // common + constant // common) // (divisor // common)
    for (inner, by), number in variables.quotients.items():
        is_nested = isinstance(by, int) and number not in variables.counts
        if is_nested and ((number,), 1) in dividend.terms:
            return (inner + (dividend - variables.variable(number)) * by) // (by * divisor)
    return None


def _is_not_negative(size: Any) -> bool:
    if not isinstance(size, Size):
        return bool(size >= 0)
    holding = size if size.hint >= 0 else -size - 1
    if not always(0, holding):
        size.variables.guards[Guard(holding, ">=")] = None
    return size.hint >= 0


# What code uses where `==` and `<` would say too little, or guard too much.


def hint(size: Any) -> int:
    """The value in the call that is being compiled. It is for heuristics, and leaves no guard."""
    return size.hint if isinstance(size, Size) else size


def value_of(size: Any, values: Sequence[int]) -> int:
    return size.at(values) if isinstance(size, Size) else size


def map_sizes(function: Callable[[Size], Any], value: Any) -> Any:
    """`value` with `function` applied to the sizes in its tuples and dicts. Without any, itself."""
    if isinstance(value, Size):
        return function(value)
    if not isinstance(value, tuple | dict):
        return value
    old = value.values() if isinstance(value, dict) else value
    new = [item if item.__class__ is int else map_sizes(function, item) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, new, strict=True))
    return tuple.__new__(type(value), new)


def varies(value: Any) -> bool:
    """Whether `value` is a symbolic number, or a tuple that holds one."""
    return isinstance(value, _Number) or (type(value) is tuple and any(map(varies, value)))


def is_zero(size: Any) -> bool:
    """Whether it is zero in every call."""
    return not isinstance(size, Size) and size == 0


def equal(a: Any, b: Any) -> bool:
    """Whether they are equal in this call. It leaves a guard for either answer."""
    if not isinstance(difference := a - b, Size):
        return bool(difference == 0)
    if not (always(1, difference) or always(difference, -1)):
        guard = Guard(difference, "!=" if difference.hint else "==")
        difference.variables.guards[guard] = None
    return not difference.hint


def always(low: Any, high: Any) -> bool:
    """Whether `low <= high` can be shown for every call. It leaves no guard."""
    difference = high - low
    return _is_surely_not_negative(difference) if isinstance(difference, Size) else difference >= 0


@functools.lru_cache(4096)
def _is_surely_not_negative(size: Size) -> bool:
    variables = size.variables
    numbers = {number for monomial, _ in size.terms for number in monomial}
    last = max(numbers - variables.counts, default=-1)
    if last >= variables.symbol_count:
        return _bounds_quotient(size, last)
    # No term may be negative once each symbol is counted from its least value.
    shifted = sum(
        math.prod((variables.variable(number) + SMALLEST for number in monomial), start=factor)
        for monomial, factor in size.terms
    )
    return all(factor >= 0 for _, factor in _terms(shifted))


def _bounds_quotient(size: Size, number: int) -> bool:
    """Whether `size` stays above -1 with the quotient `number` at the worst end of its range."""
    variables = size.variables
    dividend, divisor = variables.operands_of(number)
    factor, rest = _long_division(size, variables.variable(number))
    if not always(1, divisor) or any(number in monomial for monomial, _ in _terms(factor)):
        return False
    if always(factor, 0):
        return always(1 - divisor, factor * dividend + rest * divisor)
    least = factor * (dividend - divisor + 1) + rest * divisor
    if not always(0, factor):
        return False
    is_positive = always(divisor, dividend) and always(0, factor + rest)
    return is_positive or always(1 - divisor, least) or (always(0, dividend) and always(0, rest))


def divides(divisor: Any, dividend: Any) -> bool:
    """Whether the division leaves no remainder in any call. It leaves no guard."""
    if isinstance(divisor, Size) or isinstance(dividend, Size):
        return is_zero(_long_division(dividend, divisor)[1])
    return bool(dividend % divisor == 0)


def smaller(a: Any, b: Any) -> Any:
    """As `min`, but without a guard if one of them is never the greater."""
    return a if always(a, b) else b if always(b, a) else min(a, b)


def larger(a: Any, b: Any) -> Any:
    """As `max`, but without a guard if one of them is never the less."""
    return a if always(b, a) else b if always(a, b) else max(a, b)


def ceiling_divide(dividend: Any, divisor: int) -> Any:
    return (dividend + divisor - 1) // divisor


def may_exceed(size: Any, limit: int) -> bool:
    """Whether `size` may be over `limit`. A guard rules that out only where it would be rare."""
    is_rare = limit >= _RARELY_REACHED and 16 * hint(size) <= limit
    return (varies(size) and not is_rare) or bool(size > limit)


def upper_bound(sizes: Iterable[Any]) -> Any:
    """A size that is in no call less than any of these, whose variables are not negative."""
    variables = None
    largest: dict[Monomial, int] = {(): 0}
    for size in sizes:
        variables = size.variables if isinstance(size, Size) else variables
        largest |= {m: max(factor, largest.get(m, 0)) for m, factor in _terms(size)}
    return _polynomial(variables, largest.items()) if variables else largest[()]


def by_magnitude(size: Any) -> tuple[int, int]:
    """A key that sorts sizes by their hints, and a divisor before its multiples."""
    return hint(size), len(_terms(size)[-1][0])


@functools.lru_cache(4096)
def factors(size: Any) -> tuple[int, tuple[Any, ...]]:
    """An int and some symbolic sizes, whose product is the positive `size`."""
    if not isinstance(size, Size):
        return size, ()
    content, found = math.gcd(*(factor for _, factor in size.terms)), []
    rest = size // content
    for variable in map(size.variables.variable, size.terms[-1][0]):
        if divides(variable, rest):
            rest //= variable
            found.append(variable)
    return content, (*found, *[rest] * isinstance(rest, Size))


def gcd(*sizes: Any) -> Any:
    """A common divisor, which for ints is the greatest. Zeros are left out."""
    if Size not in map(type, sizes):
        return math.gcd(*sizes)
    sizes = tuple(size for size in sizes if not is_zero(size))
    common = math.gcd(*(factors(size)[0] for size in sizes))
    for factor in (factor for size in sizes for factor in factors(size)[1]):
        if all(divides(common * factor, size) for size in sizes):
            common *= factor
    return common
