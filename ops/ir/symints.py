"""Converts between our symbolic sizes and torch's `SymInt`, with which a model is traced.

torch keeps symbols, and guards on them, of its own. Both are carried over, so that nothing after
the tracer depends on sympy.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from poptorch_like import _torch
from poptorch_like.ops.ir.size import (
    FORMULA_OPS,
    SMALLEST,
    Formula,
    Guard,
    Size,
    SizeNeeded,
    equal,
    hint,
    larger,
    smaller,
)
from poptorch_like.ops.ir.sym_nodes import InternedNodes
from poptorch_like.ops.ir.variables import Variables

_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_KNOW_SYMBOLS = ("torch", "sympy", "poptorch_like")


def _ceiling_divide(a: Any, b: Any) -> Any:
    return -(-a // b)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms[1:], terms[0]),
    "Mul": lambda *factors: math.prod(factors[1:], start=factors[0]),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    "CeilDiv": _ceiling_divide,
    "ToFloat": lambda x: x * 1.0,
    "OpaqueUnaryFn_sqrt": lambda x: x**0.5,
    "Max": lambda *sizes: functools.reduce(larger, sizes),
    "Min": lambda *sizes: functools.reduce(smaller, sizes),
    "Abs": abs,
    "Equality": equal,
    "Unequality": lambda a, b: not equal(a, b),
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "Not": operator.not_,
}
"""By the name of its class, what each of torch's and sympy's functions computes."""
_RELATIONS = {
    "Equality": (1, 0, "=="),
    "Unequality": (1, 0, "!="),
    "GreaterThan": (1, 0, ">="),
    "StrictGreaterThan": (1, 1, ">="),
    "LessThan": (-1, 0, ">="),
    "StrictLessThan": (-1, 1, ">="),
}
"""Each as a guard on the difference of its sides: a sign, a margin and a relation to zero."""


def _in_integers(expression: Any) -> Any:
    """Without floats where they are whole. The gradient of `var` asks if `n - 1.0` is positive."""
    bare = expression.replace(lambda x: type(x).__name__ == "ToFloat", lambda x: x.args[0])
    return bare.replace(lambda x: x.is_Float and float(x).is_integer(), lambda x: int(x))


class TorchSymbols:
    """torch's symbol for each of ours."""

    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        hints = variables.symbol_hints
        self.shape_env, symints = _torch.symbolic_ints(hints, self._on_replacement)
        self._symints = [*map(InternedNodes().symint, symints)]
        self.shape_env.torch_symbols = variables.torch_symbols = self
        self._numbers = {x.node.expr: number for number, x in enumerate(self._symints)}
        self._ours: dict[Any, Any] = {}
        self._theirs: dict[Any, Any] = {}
        self._dimensions: dict[Any, Any] = {}
        self._counts: dict[int, Any] = {}
        self._guesses: set[int] = set()
        """The counts whose hint no run has shown."""

    def add_count(self, number: int, *, is_guess: bool) -> None:
        """Give a count a new symbol, of which torch has learned nothing in an earlier trace."""
        if not self._counts:
            _torch.refer_unbacked(self.shape_env, self._answer, self._assume)
        self._counts[number] = _torch.unbacked_int(self.shape_env)
        self._numbers[self._counts[number].node.expr] = number
        self._guesses |= {number} if is_guess else set()
        self._theirs.clear()

    def counts_in(self, expression: Any) -> set[int]:
        return self._counts.keys() & set(map(self._numbers.get, expression.free_symbols))

    def _fixing(self, numbers: set[int]) -> SizeNeeded:
        """The request to compile again with these variables fixed at their hints."""
        return SizeNeeded({number: self.variables.hints[number] for number in numbers})

    def _answer(self, expression: Any, is_formula: bool) -> bool | None:
        """A condition on counts is answered for their hints. A number needs them fixed."""
        if not (counts := self.counts_in(expression)):
            return None
        if not (expression.is_Relational or expression.is_Boolean):
            raise self._fixing(counts)
        if is_formula:
            # A gradient's formula asks for 0 and 1 to take a shortcut, which no result needs.
            return bool(self.ours(expression))
        name = type(expression).__name__
        if name in ("Equality", "Unequality") and counts <= self._guesses:
            # Sizes that are compared mostly have to agree, unless one is a special case.
            sides = map(self.ours, expression.args)
            if all(isinstance(x, Size) or (type(x) is int and x >= SMALLEST) for x in sides):
                return name == "Equality"
        return self._holds_now(expression)

    def _assume(self, condition: Any) -> None:
        """Guard a condition on counts as it stands. A comparison takes them for 2 or more."""
        if not (counts := self.counts_in(condition)):
            return
        name, parts = type(condition).__name__, condition.args
        holds = self._holds_now(condition)
        if not (holds or counts <= self._guesses):
            raise self._fixing(counts)
        if name == "And" or (name == "Or" and holds):
            for part in parts if name == "And" else [*filter(self._holds_now, parts)][-1:]:
                if self.counts_in(part):
                    self._assume(part)
                else:
                    self.ours(part)
            return
        if name not in _RELATIONS:
            raise self._fixing(counts)
        sign, margin, relation = _RELATIONS[name]
        difference = self.ours(parts[0]) - self.ours(parts[1])
        if isinstance(difference, Formula):
            raise self._fixing(counts)
        if isinstance(difference, Size):
            if relation == "==":
                self._solve(difference, max(counts))
            if not holds:
                raise self._fixing(counts)
            self.variables.guards[Guard(sign * difference - margin, relation)] = None

    def guard_extrema(self, expression: Any) -> None:
        """Guard which operand each `Min` and `Max` of counts takes, at 0 and 1 too.

        Strides are spared this: they have such terms only for tensors without elements.
        """
        if not (self._counts and self.counts_in(expression)):
            return
        name, parts = type(expression).__name__, expression.args
        for part in parts:
            self.guard_extrema(part)
        for a, b in itertools.combinations(parts, 2) if name in ("Min", "Max") else ():
            self._assume(a <= b if hint(self.ours(a)) <= hint(self.ours(b)) else b <= a)

    def _solve(self, zero: Size, count: int) -> None:
        """Equal sizes must be one polynomial, so a count that an equation gives is replaced."""
        variable = self.variables.variable(count)
        for solution in (variable - zero, variable + zero):
            if count not in self.variables.symbols_in(solution):
                raise SizeNeeded({count: solution})

    def ours(self, expression: Any) -> Any:
        """The value of a sympy expression. A condition is answered, and leaves guards."""
        if expression not in self._ours:
            self._ours[expression] = self._converted(expression)
        return self._ours[expression]

    def dimension(self, expression: Any) -> Any:
        """As `ours`, but an int if it is 0 or 1, and else guarded to stay above that.

        torch broadcasts and squeezes a dimension that is 1 in this call, whatever its formula.
        """
        if expression not in self._dimensions:
            self.guard_extrema(expression)
            if isinstance(size := self.ours(expression), Size) and size < SMALLEST:
                self.variables.fix_quotients(size)
                self._ours.clear()
                size = int(self.ours(expression))
            self._dimensions[expression] = size
        return self._dimensions[expression]

    def theirs(self, number: Size | Formula) -> Any:
        if number not in self._theirs:
            self._theirs[number] = self._built(number)
        return self._theirs[number]

    def take_guards(self) -> None:
        """Give our variables the guards that torch has made so far."""
        for condition in _torch.shape_guards(self.shape_env):
            assert self.counts_in(condition) or self.ours(condition)
        if multiples := self.variables.required_multiples():
            raise SizeNeeded(multiples)

    def _converted(self, expression: Any) -> Any:
        name, operands = type(expression).__name__, expression.args
        if expression in self._numbers:
            return self.variables.variable(self._numbers[expression])
        if name in ("BooleanTrue", "BooleanFalse"):
            return bool(expression)
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if name in ("And", "Or"):
            # Only the operands that decide in this call are guarded, which is enough.
            deciding = [x for x in operands if self._holds_now(x) == (name == "Or")][:1]
            return all(map(self.ours, deciding or operands))
        if name in ("CeilToInt", "FloorToInt") and type(operands[0]).__name__ == "IntTrueDiv":
            divide = _ceiling_divide if name == "CeilToInt" else operator.floordiv
            return divide(*map(self.ours, operands[0].args))
        if name in _RELATIONS:
            return _FUNCTIONS[name](*(self.ours(_in_integers(x)) for x in operands))
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(self.ours, operands))
        raise self._fixing({self._numbers[symbol] for symbol in expression.free_symbols})

    def _holds_now(self, condition: Any) -> bool:
        hints = self.variables.hints
        return bool(condition.subs({symbol: hints[i] for symbol, i in self._numbers.items()}))

    def _built(self, number: Size | Formula) -> Any:
        if isinstance(number, Formula):
            return FORMULA_OPS[number.op](*map(to_torch, number.operands))

        def variable(i: int) -> Any:
            if i in self._counts:
                return self._counts[i]
            if i < self.variables.symbol_count:
                return self._symints[i]
            return operator.floordiv(*map(to_torch, self.variables.operands_of(i)))

        return sum(math.prod(map(variable, monomial), start=k) for monomial, k in number.terms)

    def _on_replacement(self, symbol: Any, expression: Any) -> None:
        """torch has found that a symbol must equal a number, or a function of the others."""
        number, value = self._numbers[symbol], self.ours(expression)
        if number not in self._counts and (counts := self.counts_in(expression)):
            raise self._fixing(counts)
        is_whole = isinstance(value, int | Size)
        raise SizeNeeded({number: value if is_whole else self.variables.hints[number]})


class _Length:
    """Stands in for `len`, which would turn a tensor's first size into a plain int."""

    def __init__(self) -> None:
        functools.update_wrapper(self, len)
        self._len = len

    def __call__(self, sized: Any, /) -> Any:
        is_tensor = getattr(type(sized), "__len__", None) is torch.Tensor.__len__
        return sized.shape[0] if is_tensor and sized.dim() else self._len(sized)

    # A module that is imported meanwhile may make it the key of a table.
    def __eq__(self, other: object) -> bool:
        return other is self or other == self._len

    def __hash__(self) -> int:
        return hash(self._len)


@contextlib.contextmanager
def passing_for_ints() -> Iterator[None]:
    """Inside, `isinstance(size, int)` and `f"{size}"` give a model what eager gives it.

    `len(tensor)` gives the symbol.
    """

    def attribute(self: object, name: str) -> Any:
        if name == "__class__":
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller.startswith("torch.nn.") or caller.partition(".")[0] not in _KNOW_SYMBOLS:
                return _PLAIN[type(self)]
        return object.__getattribute__(self, name)

    def text(self: object, spec: str = "") -> str:
        # The text may be a key, so the size is fixed. `repr`, which shapes use, leaves it free.
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        return repr(self) if package in _KNOW_SYMBOLS else format(_PLAIN[type(self)](self), spec)

    methods = {"__getattribute__": attribute, "__str__": text, "__format__": text}
    with contextlib.ExitStack() as undo:
        for cls, name in itertools.product(SYMBOLIC, methods):
            setattr(cls, name, methods[name])
            undo.callback(delattr, cls, name)
        undo.callback(setattr, builtins, "len", len)
        vars(builtins)["len"] = _Length()
        yield


def from_torch(value: Any) -> Any:
    """Our form of a symbolic number of torch's. Any other value stays."""
    if not isinstance(value, SYMBOLIC):
        return value
    if isinstance(value, torch.SymBool):
        return bool(value)
    symbols = getattr(value.node.shape_env, "torch_symbols", None)
    return symbols.ours(value.node.expr) if symbols else value.node.hint


def depends_on_data(*sizes: Any) -> bool:
    """Whether any of these ints or `SymInt`s has a count."""
    nodes = (size.node for size in sizes if type(size) is torch.SymInt)
    return any(node.shape_env.torch_symbols.counts_in(node.expr) for node in nodes)


def to_torch(value: Any) -> Any:
    """torch's form of a symbolic number of ours. Any other value stays."""
    is_ours = isinstance(value, Size | Formula)
    return value.variables.torch_symbols.theirs(value) if is_ours else value


def shape_from_torch(sizes: Any) -> tuple[int, ...]:
    return tuple([n if n.__class__ is int else _dimension(n.node) for n in sizes])


def _dimension(node: Any) -> Any:
    symbols = getattr(node.shape_env, "torch_symbols", None)
    return symbols.dimension(node.expr) if symbols else node.hint


def strides_from_torch(strides: Any) -> tuple[int, ...]:
    return tuple([n if n.__class__ is int else from_torch(n) for n in strides])


def shape_to_torch(sizes: Any) -> tuple[Any, ...]:
    return tuple([n if n.__class__ is int else to_torch(n) for n in sizes])
