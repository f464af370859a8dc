"""Text for a function that is the same in every process, and changes when the function does."""

import functools
import hashlib
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor


def describe(value: Any, _outer: tuple[object, ...] = ()) -> str:
    """Like `repr`, but a function is its name and a digest of its code and of what that reads."""
    if isinstance(value, functools.partial):
        return f"partial{describe((value.func, value.args, value.keywords), _outer)}"
    if isinstance(value, types.FunctionType):
        name = f"{value.__module__}.{value.__qualname__}"
        if value in _outer or name.startswith("torch."):
            return name
        text = describe([*_parts(value)], (*_outer, value))
        return f"{name}#{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    if isinstance(value, types.CodeType):
        return describe((value.co_code, value.co_names, value.co_consts), _outer)
    if isinstance(value, dict | Tensor):
        return describe([*value.items()] if isinstance(value, dict) else value.tolist(), _outer)
    if isinstance(value, set | frozenset):
        return repr(sorted(describe(item, _outer) for item in value))
    if isinstance(value, tuple | list):
        return f"({', '.join(describe(item, _outer) for item in value)})"
    return value.__name__ if isinstance(value, types.ModuleType) else repr(value)


def _parts(function: types.FunctionType) -> Iterator[Any]:
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    yield from (function.__globals__.get(name) for name in _names(function.__code__))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
