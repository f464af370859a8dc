"""Finds the Python values that `forward` can read, by following the names in its code."""

import functools
import inspect
import os
import site
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from poptorch_like.compiler.capture import bytecode
from poptorch_like.compiler.capture.borrow import module_hooks
from poptorch_like.options.log import OWN_FOLDERS

_ROUNDS = 6
"""Enough to get from `forward` through a method and a property to a key of a config's dict."""
MOST_ITEMS = 256
"""A longer list or array is data, and is not looked into."""
_INSTALLED = (*OWN_FOLDERS, *site.getsitepackages(), os.path.dirname(os.__file__), "<frozen")
_BOOKKEEPING = frozenset(vars(nn.Module()))


class Place(NamedTuple):
    """An attribute, a key, a global or a variable of a closure."""

    name: str
    read: Callable[[], Any]


class Reads:
    """It may find too much, where two things share a name, and misses names that are computed."""

    def __init__(self, root: nn.Module) -> None:
        self.places: dict[tuple[int, str], Place] = {}
        self.modules: list[tuple[str, nn.Module]] = []
        self.codes: set[types.CodeType] = set()
        self._names = {"forward", "__call__"}
        self._holders: list[tuple[str, dict[str, Any]]] = []
        self._classes: set[type] = set()
        self._seen: dict[int, Any] = {}
        self._enter("", root)
        for _ in range(_ROUNDS):
            for kind in list(self._classes):
                for name in self._names & vars(kind).keys():
                    self._enter_method(kind, name)
            for spelling, holder in list(self._holders):
                for key in (self._names & dict.keys(holder)) - _BOOKKEEPING:
                    get = functools.partial(dict.get, holder)
                    self._add(spelling.replace("{}", key), holder, key, get)

    def _add(self, name: str, holder: Any, key: str, get: Callable[[str], Any]) -> None:
        if (id(holder), key) not in self.places:
            self.places[id(holder), key] = Place(name, functools.partial(get, key))
            self._enter(name, get(key))

    def _enter(self, name: str, value: Any) -> None:
        kind = type(value)
        if id(value) in self._seen or issubclass(kind, Tensor | type | types.ModuleType):
            return
        self._seen[id(value)] = value
        if issubclass(kind, nn.Module):
            self._enter_module(name, value)
        elif kind is types.FunctionType:
            if _is_users(value):
                self._enter_function(value)
        elif kind in (types.MethodType, functools.partial):
            for part in ("__func__", "__self__", "func"):
                self._enter(name, getattr(value, part, None))
        elif issubclass(kind, dict):
            self._holders.append((name + "['{}']", value))
        elif kind in (list, tuple):
            for i, item in enumerate(value if len(value) <= MOST_ITEMS else ()):
                self._enter(f"{name}[{i}]", item)
        elif kind.__dictoffset__:
            self._holders.append((name + ".{}", vars(value)))
            self._classes.update(base for base in kind.__mro__ if any(map(_is_users, _own(base))))

    def _enter_module(self, path: str, module: nn.Module) -> None:
        prefix = f"{path}." if path else ""
        self.modules.append((prefix, module))
        self._holders.append((prefix + "{}", vars(module)))
        self._classes.update(set(type(module).__mro__) - {nn.Module, object})
        for hooks in module_hooks(module):
            for hook in hooks.values():
                self._enter("hook", hook)
        for name, child in module.named_children():
            self._enter(prefix + name, child)

    def _enter_method(self, kind: type, name: str) -> None:
        member = vars(kind)[name]
        if isinstance(member, int | float | str):
            self._add(f"{kind.__name__}.{name}", kind, name, vars(kind).get)
        elif isinstance(member, property | staticmethod | classmethod):
            member = member.fget if isinstance(member, property) else member.__func__
        if isinstance(member, types.FunctionType) and id(member) not in self._seen:
            self._seen[id(member)] = member
            self._enter_function(member)

    def _enter_function(self, function: types.FunctionType) -> None:
        function = inspect.unwrap(function)
        if not isinstance(function, types.FunctionType):
            return
        codes = list(bytecode.with_nested(function.__code__))
        self.codes.update(codes)
        for code in codes:
            self._names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        # A library's own variables are its caches, and no setting of the user's.
        if _is_users(function):
            scope = function.__globals__
            for name in set().union(*map(bytecode.global_names, codes)) & scope.keys():
                self._add(name, scope, name, scope.get)
            for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
                self._add(name, cell, name, functools.partial(_content, cell))


def _content(cell: types.CellType, _name: str) -> Any:
    return None if cell == types.CellType() else cell.cell_contents


def _own(kind: type) -> Iterator[types.FunctionType]:
    return (member for member in vars(kind).values() if isinstance(member, types.FunctionType))


def _is_users(function: types.FunctionType) -> bool:
    return not function.__code__.co_filename.startswith(_INSTALLED)
