"""Digests any Python value for the cache key, so that equal digests mean equal behaviour."""

import contextlib
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from poptorch_like import _torch
from poptorch_like.compiler.records import FormatError, fields_of, is_record
from poptorch_like.ops.ir.size import Formula, Size

_VERSIONED = {"poptorch_like", "torch", "numpy", "onnx", *sys.stdlib_module_names}
"""A version or a digest stands for the code of these."""
_LITERALS = {
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_MAX_OBJECTS = 20_000


def digest(value: Any) -> str:
    return hashlib.sha256(Describer()(value).encode()).hexdigest()


class Describer:
    """A user's function is its code and all that it refers to, but not its place in a file."""

    def __init__(self, labels: Mapping[int, str] | None = None) -> None:
        self._given = labels or {}
        """What to call these objects, by their id."""
        self._labels: dict[int, str] = {}
        self._seen: list[Any] = []  # Holds them, so that no id is used twice.

    def __call__(self, value: Any) -> str:
        cls = type(value)
        if cls in _LITERALS or isinstance(value, enum.Enum):
            return repr(value)
        if label := self._given.get(id(value)) or self._labels.get(id(value)):
            return label
        if isinstance(value, Size | Formula):
            return repr(value)
        if isinstance(value, tuple):
            return f"{cls.__name__}({','.join(map(self, value))})"
        if len(self._seen) > _MAX_OBJECTS:
            raise FormatError(f"it depends on over {_MAX_OBJECTS} Python objects")
        self._labels[id(value)] = f"@{len(self._seen)}"
        self._seen.append(value)
        return f"{cls.__name__}({','.join(map(self, self._parts(value)))})"

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, list):
            yield from value
        elif isinstance(value, Mapping):
            yield from value.items()
        elif isinstance(value, set | frozenset):
            yield from sorted(map(digest, value))
        elif isinstance(value, torch.Tensor):
            data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            yield from (value.dtype, value.shape, hashlib.sha256(data.data).hexdigest())
        elif isinstance(value, np.ndarray):
            yield from (value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest())
        elif is_record(type(value)):
            yield from fields_of(value).items()
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, types.FunctionType):
            yield from _function_parts(value)
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
        elif isinstance(value, types.ModuleType):
            yield value.__name__
        elif isinstance(value, type):
            yield from _class_parts(value)
        elif type(value).__module__.startswith(_torch.ops_module.__name__):
            yield str(value)
        elif hasattr(value, "__wrapped__"):
            yield value.__wrapped__
        elif isinstance(value, torch.library.CustomOpDef):
            yield from _torch.overloads_of(value)
        elif isinstance(value, types.BuiltinFunctionType):
            yield from (value.__module__, value.__qualname__, value.__self__)
        elif hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
            yield from (type(value), vars(value))
        elif " at 0x" not in repr(value):
            yield repr(value)
        else:
            raise FormatError(f"it depends on a {type(value).__name__}, which cannot be compared")


def _is_versioned(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _VERSIONED


def _class_parts(cls: type) -> Iterator[Any]:
    yield cls.__qualname__
    if _is_versioned(cls.__module__):
        yield cls.__module__
        return
    yield cls.__bases__
    for name, item in vars(cls).items():
        if callable(item) or not name.startswith(("__", "_abc_")):
            yield name, item


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    reached = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            reached.append(cell.cell_contents)
    yield from (tuple(reached), function.__defaults__, function.__kwdefaults__)
    # `functools.wraps` copies `__module__`, but not the globals.
    module = function.__globals__.get("__name__")
    if _is_versioned(module):
        yield from (module, function.__code__.co_qualname, function.__code__.co_firstlineno)
        return
    yield function.__code__
    names = sorted(_names_in(function.__code__))
    scopes = [function.__globals__]
    # A function may import a module itself.
    for item in (*reached, *map(sys.modules.get, names)):
        _add_scope(scopes, item)
    for scope in scopes:
        for name in (name for name in names if name in scope):
            yield name, scope[name]
            _add_scope(scopes, scope[name])


def _add_scope(scopes: list[dict[str, Any]], item: Any) -> None:
    is_users = isinstance(item, types.ModuleType) and not _is_versioned(item.__name__)
    if is_users and not any(vars(item) is scope for scope in scopes):
        scopes.append(vars(item))


def _names_in(code: types.CodeType) -> set[str]:
    inner = (item for item in code.co_consts if isinstance(item, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
