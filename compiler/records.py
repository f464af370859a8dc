"""Our plain data as JSON and back, by its fields and their annotations. No class is named in it.

A field at its default is left out, so what was written before the field existed still reads.
"""

import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import torch

Visit = Callable[[Any], Any]
_DTYPES = {str(v).removeprefix("torch."): v for v in vars(torch).values() if type(v) is torch.dtype}


class FormatError(Exception):
    """Something has no stored form, or what is stored makes no sense. The message names it."""


def unchanged(value: Any) -> Any:
    return value


def is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))


def fields_of(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in defaults_of(record.__class__)}


@functools.cache
def defaults_of(kind: Any) -> dict[str, Any]:
    """Each field of a dataclass or named tuple, with its default or `dataclasses.MISSING`."""
    if dataclasses.is_dataclass(kind):
        return {
            f.name: f.default if f.default_factory is dataclasses.MISSING else f.default_factory()
            for f in dataclasses.fields(kind)
        }
    return {name: kind._field_defaults.get(name, dataclasses.MISSING) for name in kind._fields}


def encode(value: Any, visit: Visit = unchanged) -> Any:
    """`visit` may replace each value first."""
    value = visit(value)
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if is_record(type(value)):
        fields = defaults_of(value.__class__).items()
        own = {k: item for k, default in fields if (item := getattr(value, k)) != default}
        return encode(own, visit)
    if isinstance(value, Mapping):
        return {str(encode(key, visit)): encode(item, visit) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item, visit) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((encode(item, visit) for item in value), key=repr)
    raise FormatError(f"a {type(value).__name__} has no stored form")


def decode(kind: Any, data: Any, visit: Visit = unchanged) -> Any:
    """The value of the annotation `kind` that `data` encodes. `visit` may replace each record."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        if data is None and types.NoneType in arguments:
            return None
        *first, last = (option for option in arguments if option is not types.NoneType)
        for option in first:
            try:
                return decode(option, data, visit)
            except FormatError:
                continue
        return decode(last, data, visit)
    if origin is typing.Literal:
        if data in arguments:
            return data
    elif origin is not None:
        return _collection(origin, arguments, data, visit)
    elif is_record(kind) and isinstance(data, dict):
        return visit(kind(**decode_fields(kind, data, visit)))
    elif type(data) is kind or (kind is float and type(data) is int):
        return data
    elif isinstance(data, str):
        named = _DTYPES if kind is torch.dtype else getattr(kind, "__members__", {})
        if data in named:
            return named[data]
    raise FormatError(f"{data!r:.80} is not a known {getattr(kind, '__name__', kind)}")


def decode_fields(kind: Any, data: Mapping[str, Any], visit: Visit = unchanged) -> dict[str, Any]:
    hints = _hints(kind)
    if unknown := sorted(data.keys() - defaults_of(kind).keys()):
        raise FormatError(f"it uses {', '.join(unknown):.200}, which this release does not know")
    return {name: decode(hints[name], item, visit) for name, item in data.items()}


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _collection(origin: Any, arguments: tuple[Any, ...], data: Any, visit: Visit) -> Any:
    if issubclass(origin, Mapping) and isinstance(data, dict):
        key, item = arguments
        return {
            decode(key, int(k) if key is int else k): decode(item, v, visit)
            for k, v in data.items()
        }
    if issubclass(origin, Mapping) or not isinstance(data, list):
        raise FormatError(f"{data!r:.80} is not a {origin.__name__}")
    is_fixed = origin is tuple and arguments[-1] is not Ellipsis
    kinds = arguments if is_fixed else arguments[:1] * len(data)
    items = [decode(kind, item, visit) for kind, item in zip(kinds, data, strict=True)]
    return origin(items) if origin in (tuple, set, frozenset) else items
