"""Symbolic sizes as text, such as `(2*s0*s1 + 1)`. The text is parsed, and never run."""

import ast
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from poptorch_like.compiler.records import FormatError
from poptorch_like.ops.ir.size import SMALLEST, Guard, Size, hint
from poptorch_like.ops.ir.variables import Variables

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def parse_sizes(text: str, variables: Variables | None) -> Any:
    """The size that `text` spells, or the tuple of sizes."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if re.fullmatch(r"s\d+", name) and variables:
                if int(name[1:]) < len(variables.hints):
                    return variables.variable(int(name[1:]))
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
        raise FormatError(f"{text!r:.80} is not a size")

    try:
        tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError) as error:
        raise FormatError(f"{text!r:.80} is not a size") from error
    return tuple(map(value, tree.elts)) if isinstance(tree, ast.Tuple) else value(tree)


def write_variables(variables: Variables, hints: Sequence[int] = ()) -> dict[str, Any]:
    """`hints` may give other values of the symbols, for which the guards hold too."""
    return {
        "hints": list(hints or variables.symbol_hints),
        "quotients": list(map(str, variables.quotients)),
        "guards": [[str(size), relation] for size, relation in variables.guards],
    }


def read_variables(record: Mapping[str, Any]) -> Variables:
    hints = record["hints"]
    if not hints or not all(type(number) is int and number >= SMALLEST for number in hints):
        raise FormatError("its symbolic sizes have no valid values")
    variables = Variables(hints)
    for text in record["quotients"]:
        dividend, divisor = parse_sizes(text, variables)
        if not hint(divisor) or (dividend, divisor) in variables.quotients:
            raise FormatError(f"{text!r:.80} is not a quotient")
        variables.quotient(dividend, divisor)
    for text, relation in record["guards"]:
        size = parse_sizes(text, variables)
        if not isinstance(size, Size) or relation not in (">=", "==", "!="):
            raise FormatError(f"{text!r:.80} is not a guard")
        variables.guards[Guard(size, relation)] = None
    return variables
