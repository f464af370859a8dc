"""Lets `inferenceModel` wrap a plain callable."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn


class Function(nn.Module):
    """A callable as a module. The modules that it refers to keep live weights."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
        self.used = nn.ModuleList(_modules_behind(function, {}))


def _modules_behind(value: Any, seen: dict[int, Any]) -> Iterator[nn.Module]:
    if id(value) in seen:
        return
    seen[id(value)] = value
    inside: Iterable[Any] = ()
    if isinstance(value, nn.Module):
        yield value
    elif isinstance(value, list | tuple | dict):
        inside = value.values() if isinstance(value, dict) else value
    elif isinstance(value, functools.partial):
        inside = (value.func, value.args, value.keywords)
    elif inspect.ismethod(value):
        owner = value.__self__
        inside = (owner if isinstance(owner, nn.Module) else getattr(owner, "__dict__", ()),)
    elif inspect.isfunction(value):
        inside = _variables(value)
    elif callable(value) and not isinstance(value, type):
        inside = (getattr(value, "__dict__", ()),)
    for item in inside:
        yield from _modules_behind(item, seen)


def _variables(function: FunctionType) -> list[Any]:
    """The values of a function's defaults, closure and globals."""
    found: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            found.append(cell.cell_contents)
    scope = function.__globals__
    for name in _names(function.__code__):
        # Other files' functions would lead through whole libraries.
        if name in scope and getattr(scope[name], "__globals__", scope) is scope:
            found.append(scope[name])
    return found


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
