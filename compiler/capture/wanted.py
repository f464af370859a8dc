"""Leaves out of a result the parts that `Options.returnOnly` does not name."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from poptorch_like.compiler.capture.python.pytree import dict_base
from poptorch_like.options.errors import Error


def wanted_parts(result: Any, wanted: Collection[str | int]) -> Any:
    """A mapping loses its other keys. Other fields and positions become None."""
    names = _names_of(result)
    if unknown := [name for name in wanted if name not in names]:
        raise Error(
            f"returnOnly names {unknown}, but the {type(result).__name__} that forward returns "
            f"has {names or 'no parts'}.",
            fix="Name keys or fields of the result, or positions if it is a tuple or a list.",
        )
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        return _without_fields(result, [name for name in names if name not in wanted])
    if isinstance(result, dict):
        return _without_keys(result, [name for name in names if name not in wanted])
    if isinstance(result, Mapping):
        return {name: result[name] for name in names if name in wanted}
    parts = [part if name in wanted else None for name, part in zip(names, result, strict=True)]
    return type(result)(*parts) if hasattr(result, "_fields") else type(result)(parts)


def _without_fields(result: Any, names: Collection[str]) -> Any:
    if hasattr(result, "keys"):  # Its constructor makes its keys, as in transformers' outputs.
        return dataclasses.replace(result, **dict.fromkeys(names))
    kept = copy.copy(result)  # A `__post_init__` may need the fields that are left out.
    for name in names:
        object.__setattr__(kept, name, None)
    return kept


def _without_keys(result: dict[Any, Any], names: Collection[Any]) -> dict[Any, Any]:
    """A subclass may forbid deleting keys, and may keep each item as an attribute too."""
    cls: Any = type(result)
    kept: dict[Any, Any] = cls.__new__(cls)
    for name in result:
        if name not in names:
            dict_base(kept).__setitem__(kept, name, result[name])
    for name, value in getattr(result, "__dict__", {}).items():
        if name not in names:
            vars(kept)[name] = value
    return kept


def _names_of(result: Any) -> list[Any]:
    if isinstance(result, Mapping):
        return list(result)
    if dataclasses.is_dataclass(result):
        return [field.name for field in dataclasses.fields(result)]
    is_sequence = isinstance(result, tuple | list)
    return list(getattr(result, "_fields", range(len(result)))) if is_sequence else []
