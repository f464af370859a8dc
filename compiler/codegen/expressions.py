"""Prints instructions as expressions of C or CUDA C. No name from a model reaches them.

They call the functions of `integers.h`, and these, which a back end's own header defines:
`pick_float`, `pick_double`, `from_half`, `to_half`, `from_bfloat` and `to_bfloat`.
A back end that uses the op `Pair` also defines `bits_of`.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from poptorch_like.ops.ir.size import varies
from poptorch_like.ops.registry import HALF_TYPES

INTEGERS = Path(__file__).with_name("integers.h")
_HALF_NAMES = {torch.float16: "half", torch.bfloat16: "bfloat"}
_INFIX = {
    **{"Add": "+", "Sub": "-", "Mul": "*", "Div": "/"},
    **{"Equal": "==", "Less": "<", "LessOrEqual": "<=", "Greater": ">", "GreaterOrEqual": ">="},
    **{"And": "&", "Or": "|", "Xor": "^", "BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^"},
}
_EXACT = ("Neg", "Abs", "Max", "Min")
"""Their results need no rounding to a half type."""
_LIBRARY_NAMES = {"Abs": "fabs", "Round": "rint", "Mod": "fmod"}


def value_type(dtype: torch.dtype) -> str:
    """The type of a variable. Halves are floats that have been rounded."""
    if dtype.is_floating_point:
        return "double" if dtype == torch.float64 else "float"
    return "int32_t" if dtype == torch.bool else f"{str(dtype).removeprefix('torch.')}_t"


def memory_type(dtype: torch.dtype) -> str:
    if dtype in HALF_TYPES:
        return "uint16_t"
    return "uint8_t" if dtype == torch.bool else value_type(dtype)


def loaded(dtype: torch.dtype, element: str) -> str:
    return f"from_{_HALF_NAMES[dtype]}({element})" if dtype in HALF_TYPES else element


def stored(dtype: torch.dtype, value: str) -> str:
    return f"to_{_HALF_NAMES[dtype]}({value})" if dtype in HALF_TYPES else value


class Dialect(NamedTuple):
    """What differs between the compilers that expressions are printed for."""

    infinity: str
    nan: str
    library_prefix: str = ""
    """Goes before the name of a function of the C library."""
    own_functions: frozenset[str] = frozenset()
    """The ops for which the back end has a float function of its own, such as `fast_exp`."""
    rounds_to_half: bool = False
    """Whether it has `round_to_half`, which is quicker than converting to float16 and back."""

    def literal(self, number: bool | int | float, dtype: torch.dtype) -> str:
        if varies(number):
            return str(number)
        if not dtype.is_floating_point:
            return f"({value_type(dtype)}){int(number) % 2**64}ull"
        if math.isfinite(number):
            return f"({float(number).hex()}{'' if dtype == torch.float64 else 'f'})"
        return self.nan if math.isnan(number) else f"({'-' * (number < 0)}{self.infinity})"

    def expression(
        self,
        op: str,
        result: torch.dtype,
        dtype: torch.dtype,
        x: Sequence[str],
        attrs: Mapping[str, Any],
    ) -> str:
        """`op` of the operands `x`, the last of which is of `dtype`."""
        if op == "Cast":
            text = _cast(x[0], dtype, result)
        elif op == "Where":
            return _select(dtype, *x)
        elif dtype.is_floating_point:
            text = self._of_floats(op, dtype, x)
        else:
            text = _of_integers(op, dtype, x, attrs)
        return text if op in _EXACT else self._rounded(result, text)

    def _rounded(self, dtype: torch.dtype, value: str) -> str:
        if dtype == torch.float16 and self.rounds_to_half:
            return f"round_to_half({value})"
        return loaded(dtype, stored(dtype, value))

    def _of_floats(self, op: str, dtype: torch.dtype, x: Sequence[str]) -> str:
        a, b = x[0], x[-1]
        match op:
            case "Neg":
                return f"-{a}"
            case "Max" | "Min":
                beats = ">" if op == "Max" else "<"
                return _select(dtype, f"({b} {beats} {a}) | ({b} != {b})", b, a)
            case "Sign":
                return _select(dtype, f"{a} != {a}", a, f"({a} > 0) - ({a} < 0)")
            case "Pair":
                return f"bits_of({a}) >> 16 | bits_of({b})"
            case "IsNaN":
                return f"{a} != {a}"
            case "IsInf":
                return f"({a} == {self.infinity}) | ({a} == -{self.infinity})"
        if op in _INFIX:
            return f"{a} {_INFIX[op]} {b}"
        if op in self.own_functions and dtype != torch.float64:
            return f"fast_{op.lower()}({a})"
        suffix = "" if dtype == torch.float64 else "f"
        return f"{self.library_prefix}{_LIBRARY_NAMES.get(op, op.lower())}{suffix}({', '.join(x)})"


def _select(dtype: torch.dtype, condition: str, then: str, otherwise: str) -> str:
    if dtype.is_floating_point:
        return f"pick_{value_type(dtype)}({condition}, {then}, {otherwise})"
    return f"({condition}) ? {then} : {otherwise}"


def _cast(x: str, source: torch.dtype, result: torch.dtype) -> str:
    if result == torch.bool:
        return f"{x} != 0"
    narrow = not result.is_floating_point and result != torch.int32
    return f"({value_type(result)}){'(int64_t)' * (narrow and source.is_floating_point)}{x}"


def _of_integers(op: str, dtype: torch.dtype, x: Sequence[str], attrs: Mapping[str, Any]) -> str:
    a, b, c_type = x[0], x[-1], value_type(dtype)
    # Signed overflow is undefined in C, and wraps in torch.
    wrapping = f"({'uint64_t' if dtype.itemsize == 8 else 'uint32_t'}){a}"
    negated = f"({c_type})(0 - {wrapping})"
    minus_one = f"{b} == -1" if dtype != torch.bool and dtype.is_signed else "0"
    match op:
        case "Add" | "Sub" | "Mul":
            return f"({c_type})({wrapping} {_INFIX[op]} {b})"
        case "Neg":
            return negated
        case "Abs":
            return f"{a} < 0 ? {negated} : {a}"
        case "Sign":
            return f"({a} > 0) - ({a} < 0)"
        case "Div":
            return f"{b} == 0 ? 0 : {minus_one} ? {negated} : {a} / {b}"
        case "Mod":
            rest = f"{a} % {b}" if attrs.get("fmod") else f"floor_mod({a}, {b})"
            return f"{b} == 0 || {minus_one} ? 0 : {rest}"
        case "Pow":
            return f"({c_type})integer_power({a}, {b})"
        case "Max" | "Min":
            return f"{b} {'>' if op == 'Max' else '<'} {a} ? {b} : {a}"
        case "Not":
            return f"{a} ^ 1"
        case "BitwiseNot":
            return f"({c_type})~{a}"
        case "BitShift":
            shift = ">>" if attrs["direction"] == "RIGHT" else "<<"
            return f"{b} >= {8 * dtype.itemsize} ? 0 : ({c_type})({a} {shift} {b})"
    return f"{a} {_INFIX[op]} {b}"
