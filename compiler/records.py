"""The fields of records: dataclasses and named tuples."""

import dataclasses
import functools
from typing import Any


class FormatError(Exception):
    """Something has no stored form, or what is stored makes no sense. The message names it."""


def is_record(cls: Any) -> bool:
    return isinstance(cls, type) and (dataclasses.is_dataclass(cls) or hasattr(cls, "_fields"))


def fields_of(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in defaults_of(record.__class__)}


@functools.cache
def defaults_of(cls: Any) -> dict[str, Any]:
    """Each field of a dataclass or named tuple, with its default or `dataclasses.MISSING`."""
    if dataclasses.is_dataclass(cls):
        return {
            f.name: f.default if f.default_factory is dataclasses.MISSING else f.default_factory()
            for f in dataclasses.fields(cls)
        }
    return {name: cls._field_defaults.get(name, dataclasses.MISSING) for name in cls._fields}
