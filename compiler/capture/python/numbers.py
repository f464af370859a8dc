"""Symbolic numbers, which make a number that keeps changing an input without a trace on each call.

For one trace, a `Symbol` takes the number's place. Arithmetic on it builds an expression, a
comparison becomes a guard, and arithmetic with a tensor becomes an input of the graph. Any other
use needs the value itself. The trace is then thrown away, and made again with the plain number.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from poptorch_like import _torch
from poptorch_like.compiler.capture.python.guards import Guard
from poptorch_like.compiler.capture.python.pytree import Opaque
from poptorch_like.compiler.capture.python.sources import (
    Attribute,
    Contents,
    Source,
    Variable,
    is_same,
    items_of,
)
from poptorch_like.compiler.capture.tracer.recorder import map_tensors
from poptorch_like.ops.autocast.casting import casting_is_active

_NUMBERS = (int, float)
_MOST_ITEMS = 64
"""The numbers in a longer container are data, and get no symbols."""
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_CONVERSIONS = (float, int, complex, round, operator.index, hash, str, repr, format)
_TAKE_TENSORS = frozenset(
    {"add", "sub", "mul", "div", "truediv", "pow", *_COMPARISONS}
    | {"radd", "rsub", "rmul", "rdiv", "rtruediv", "iadd", "isub", "imul", "idiv", "itruediv"}
)
"""torch's functions that give the same for a number as for a tensor without dimensions."""


class Symbol(Opaque):
    """A number that is computed from the present values of some sources."""

    __slots__ = ("_numbers", "evaluate")

    def __init__(self, numbers: "Numbers", evaluate: Callable[[], Any]) -> None:
        self._numbers, self.evaluate = numbers, evaluate

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` takes it for the number."""
        return type(self.evaluate())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._numbers.needed(self), name)

    def __bool__(self) -> bool:
        return self._numbers.decided(self._derived(bool, self))

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """With this, torch accepts a symbol, and shows the call to `Numbers`."""
        return NotImplemented

    def _derived(self, function: Callable[..., Any], *operands: Any) -> "Symbol":
        parts = [
            x.evaluate if type(x) is Symbol else itertools.repeat(x).__next__ for x in operands
        ]
        derived = Symbol(self._numbers, lambda: function(*map(operator.call, parts)))
        self._numbers.note_class(derived)
        return derived


def _define(name: str, function: Callable[..., Any], *, is_reflected: bool = False) -> None:
    def method(self: Symbol, *others: Any) -> Any:
        if any(isinstance(other, Tensor) for other in others):
            return NotImplemented
        is_symbolic = all(type(other) in (Symbol, bool, *_NUMBERS) for other in others)
        operands = [*others, self] if is_reflected else [self, *others]
        if function in _CONVERSIONS or not is_symbolic:
            return function(*(self._numbers.needed(x) for x in operands))
        result = self._derived(function, *operands)
        return self._numbers.decided(result) if name in _COMPARISONS else result

    setattr(Symbol, f"__{name}__", method)


for _name in (*_ARITHMETIC, *_COMPARISONS, "neg", "pos", "abs"):
    _define(_name, getattr(operator, _name))
for _name in _ARITHMETIC:
    _define(f"r{_name}", getattr(operator, _name), is_reflected=True)
for _function in _CONVERSIONS:
    _define(_function.__name__, _function)


class Numbers(TorchFunctionMode):
    """The symbols of one trace, and what the trace has assumed of them."""

    def __init__(self, add_input: Callable[[Tensor], int]) -> None:
        """`add_input` makes a real tensor an input of the graph, and returns its index."""
        super().__init__()
        self.originals: list[tuple[Source, Any]] = []
        """The sources that hold symbols, each with what it held before."""
        self.is_needed = False
        """Whether the trace has used a value in a way that no symbol can follow."""
        self._add_input = add_input
        self._values: list[Any] = []
        """The present content of each of the sources, from which the symbols are computed."""
        self._assumed: list[tuple[Callable[[], Any], Any]] = []
        self._inputs: list[tuple[int, Symbol, torch.dtype]] = []

    def substitute(self, source: Source) -> None:
        """Put symbols for the numbers that `source` holds, if it holds any."""
        value, values, index = source.read(), self._values, len(self._values)

        def symbol_at(key: Any) -> Symbol:
            return Symbol(self, lambda: values[index][key])

        if isinstance(source, Variable | Attribute) and type(value) in _NUMBERS:
            source.write(Symbol(self, lambda: values[index]))
        elif _has_numbers(source, value):
            pairs = items_of(value).items()
            items = {key: symbol_at(key) if type(x) in _NUMBERS else x for key, x in pairs}
            source.write(items if isinstance(value, dict) else list(items.values()))
        else:
            return
        self.originals.append((source, value))
        values.append(value)

    def restore(self) -> None:
        for source, value in self.originals:
            source.write(value)

    def needed(self, value: Any) -> Any:
        """The plain value, for a use that no symbol can follow."""
        if type(value) is not Symbol:
            return value
        self.is_needed = True
        return value.evaluate()

    def decided(self, condition: Symbol) -> bool:
        self._assumed.append((condition.evaluate, condition.evaluate()))
        return bool(self._assumed[-1][1])

    def note_class(self, symbol: Symbol) -> None:
        """A power may be an int for some values and a float for others."""
        self._assumed.append((lambda: symbol.__class__, symbol.__class__))

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if len(args) == 2 and type(args[1]) is Symbol and not kwargs:
            tensor, symbol = args
            takes_tensor = function.__name__.strip("_") in _TAKE_TENSORS
            if takes_tensor and (dtype := _operand_dtype(tensor, symbol)):
                with _torch.real_tensors():
                    real = torch.tensor(symbol.evaluate(), dtype=dtype)
                self._inputs.append((self._add_input(real), symbol, dtype))
                return function(tensor, real)
        args, keywords = map_tensors(self.needed, (args, kwargs or {}), Symbol)
        return function(*args, **keywords)

    def guard(self, inputs: list[Tensor]) -> Guard:
        """It puts the values for a call into `inputs`, at the indices that `add_input` gave."""
        return _NumbersGuard(self.originals, self._values, self._assumed, self._inputs, inputs)


class _NumbersGuard(Guard):
    """Holds while the numbers keep their classes, and each traced comparison keeps its result."""

    def __init__(
        self,
        originals: Sequence[tuple[Source, Any]],
        values: list[Any],
        assumed: Sequence[tuple[Callable[[], Any], Any]],
        symbols: Sequence[tuple[int, Symbol, torch.dtype]],
        inputs: list[Tensor],
    ) -> None:
        super().__init__(originals[0][0])
        self._originals, self._values, self._assumed = originals, values, assumed
        self._symbols, self._inputs = symbols, inputs

    def holds(self) -> bool:
        values = [source.read() for source, _ in self._originals]
        if not all(map(_is_alike, values, (value for _, value in self._originals))):
            return False
        self._values[:] = values
        try:
            if not all(evaluate() is expected for evaluate, expected in self._assumed):
                return False
            for index, symbol, dtype in self._symbols:
                self._inputs[index] = torch.tensor(symbol.evaluate(), dtype=dtype, device="cpu")
        except (ArithmeticError, RuntimeError, ValueError):  # A trace will raise it as eager does.
            return False
        return True

    def changes(self) -> Iterator[Source]:
        if not self.holds():
            yield from (source for source, _ in self._originals)


def _has_numbers(source: Source, value: Any) -> bool:
    if not isinstance(source, Contents) or isinstance(source.owner, set):
        return False
    return len(value) <= _MOST_ITEMS and any(type(x) in _NUMBERS for x in items_of(value).values())


def _is_alike(new: Any, old: Any) -> bool:
    """Whether two readings of a source differ at most in the values of their numbers."""
    if type(old) in _NUMBERS:
        return type(new) is type(old)
    new, old = items_of(new), items_of(old)
    return is_same(tuple(new), tuple(old)) and all(
        type(new[key]) is type(item) if type(item) in _NUMBERS else is_same(new[key], item)
        for key, item in old.items()
    )


def _operand_dtype(tensor: Any, symbol: Symbol) -> torch.dtype | None:
    """The dtype in which a tensor acts as the number does. Half types have other rules."""
    if not isinstance(tensor, Tensor) or casting_is_active() or _torch.is_any_autocast_enabled():
        return None
    with _torch.no_function_modes():
        dtype = torch.result_type(tensor, symbol.evaluate())
    return dtype if dtype in (torch.float32, torch.float64, torch.int64) else None
