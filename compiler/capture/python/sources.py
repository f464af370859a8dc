"""Sources: the spots in Python's state that a trace can read or write, behind one interface."""

import contextlib
import contextvars
import ctypes
import functools
import gc
import pickle
import random
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from poptorch_like.compiler.capture.python import pytree
from poptorch_like.options.errors import Error

MISSING: Any = object()
"""The value of an attribute or an item that does not exist."""
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
C_COMPOUNDS = (ctypes.Array, ctypes.Structure, ctypes.Union)
_TRACER = ("poptorch_like.compiler", "poptorch_like.runtime", "poptorch_like.executor")
_PLAIN = (bool, int, float, complex, str, bytes, range, np.generic)


@dataclass(frozen=True, eq=False)
class Source:
    """One value of `owner`. Writes go past the owner's methods, which have run in the trace."""

    name: str
    """How the user would spell it."""
    owner: Any
    key: Any = None

    @property
    def identity(self) -> Hashable:
        """Equal for sources of different traces that stand for the same spot."""
        return id(self.owner), self.key

    def read(self) -> Any:
        """A source of this base class only names something that has no value to read."""
        return MISSING

    def write(self, value: Any) -> None:
        raise NotImplementedError

    def reader(self) -> Callable[[], Any]:
        """`read`, as quick as it can be made."""
        return self.read


class Variable(Source):
    """An entry in the `__dict__` of an object, a class or a module, or in a function's globals."""

    def read(self) -> Any:
        return dict.get(namespace_of(self.owner), self.key, MISSING)

    def write(self, value: Any) -> None:
        if not isinstance(self.owner, type):
            _assign(namespace_of(self.owner), self.key, value)
        elif value is MISSING:
            type.__delattr__(self.owner, self.key)
        else:
            type.__setattr__(self.owner, self.key, value)


class Attribute(Source):
    """An attribute that no dict holds: a slot, the content of a cell, or a function's defaults."""

    def read(self) -> Any:
        return getattr(self.owner, self.key, MISSING)

    def write(self, value: Any) -> None:
        if value is MISSING:
            object.__delattr__(self.owner, self.key)
        else:
            object.__setattr__(self.owner, self.key, value)

    def reader(self) -> Callable[[], Any]:
        if self.key == "__class__":
            return functools.partial(type, self.owner)
        return functools.partial(getattr, self.owner, self.key, MISSING)


class Contents(Source):
    """The items of a dict, a list, a deque or a set. It reads as a dict or a list of its own."""

    def read(self) -> Any:
        owner = self.owner
        return (
            dict(pytree.dict_base(owner).items(owner)) if isinstance(owner, dict) else list(owner)
        )

    def write(self, value: Any) -> None:
        owner = self.owner
        if isinstance(owner, dict):
            if list(owner) != list(value)[: len(owner)]:
                pytree.dict_base(owner).clear(owner)
            for key, item in value.items():
                _assign(owner, key, item)
        else:
            owner.clear()
            (owner.update if isinstance(owner, set) else owner.extend)(value)


class ArrayData(Source):
    """The elements of a NumPy array, a `bytearray`, an `array.array` or a value of ctypes."""

    def as_array(self) -> np.ndarray[Any, Any]:
        """An array that shares the owner's memory."""
        owner: Any = self.owner
        is_compound = isinstance(owner, C_COMPOUNDS)  # NumPy has no dtype for some of those.
        return np.frombuffer(owner, np.uint8) if is_compound else np.asarray(owner)

    def read(self) -> Any:
        array = self.as_array()
        return array.dtype.str, array.shape, array.tobytes()

    def write(self, value: Any) -> None:
        dtype, shape, data = value
        self.as_array()[...] = np.frombuffer(data, dtype).reshape(shape)


class GeneratorState(Source):
    """The state of a random generator of Python's or NumPy's, or of their modules."""

    def read(self) -> Any:
        owner = self.owner
        if isinstance(owner, np.random.Generator):
            return pickle.dumps(owner.bit_generator.state)
        is_python = hasattr(owner, "getstate")
        return pickle.dumps(owner.getstate() if is_python else owner.get_state(legacy=False))

    def write(self, value: Any) -> None:
        owner, state = self.owner, pickle.loads(value)
        if isinstance(owner, np.random.Generator):
            owner.bit_generator.state = state
        else:
            (owner.setstate if hasattr(owner, "getstate") else owner.set_state)(state)


class ContextValue(Source):
    """The value of a `ContextVar`."""

    owner: contextvars.ContextVar[Any]

    def read(self) -> Any:
        return self.owner.get(MISSING)

    def write(self, value: Any) -> None:
        if value is not MISSING:
            self.owner.set(value)


class Switch(Source):
    """A global setting, which the function `owner` returns."""

    def read(self) -> Any:
        return self.owner()

    def reader(self) -> Callable[[], Any]:
        return self.owner


def namespace_of(owner: Any) -> dict[Any, Any]:
    """The dict that holds the attributes of `owner`. A plain dict is taken to be one."""
    if type(owner) is dict:
        return owner
    # A class shows only a proxy of its dict, and a proxy has no version to compare.
    found = gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)
    assert isinstance(found, dict)
    return found


def is_same(new: Any, old: Any) -> bool:
    """Whether no code can tell two values apart. Mutable objects are the same only if identical."""
    if new is old:
        return True
    if type(new) is not type(old) or isinstance(old, Tensor):
        return False
    if isinstance(old, tuple):
        return len(new) == len(old) and all(map(is_same, new, old))
    if isinstance(old, float | complex | np.inexact):
        return repr(new) == repr(old)  # It tells 0.0 from -0.0, and takes NaN for NaN.
    return isinstance(old, _PLAIN) and bool(new == old)


def has_same_items(new: Any, old: Any) -> bool:
    """`is_same` for two readings of `Contents`."""
    if isinstance(old, dict):
        return is_same((*new, *new.values()), (*old, *old.values()))
    return is_same(tuple(new), tuple(old))


def items_of(contents: Any) -> dict[Any, Any]:
    """A reading of `Contents`, by key or by index."""
    return contents if isinstance(contents, dict) else dict(enumerate(contents))


def tensors_under(value: Any) -> list[Tensor]:
    """The tensors that `flatten` finds in `value`, as far as it gets."""
    tensors: list[Tensor] = []
    with contextlib.suppress(Error):
        pytree.flatten(value, tensors)
    return tensors


def holds(value: Any, cls: type | tuple[type, ...]) -> bool:
    return any(True for _ in instances_in(value, cls))


def instances_in(value: Any, cls: type | tuple[type, ...]) -> Iterator[Any]:
    """The instances of `cls` in `value`, its containers, objects or closures."""
    seen, pending = set(), [value]
    while pending:
        item = pending.pop()
        if issubclass(type(item), cls):
            yield item
        elif id(item) not in seen and not (isinstance(item, Tensor) or is_library_object(item)):
            seen.add(id(item))
            if isinstance(item, types.FunctionType):
                pending += (*(item.__closure__ or ()), item.__defaults__)
            elif not pytree.is_opaque(item):
                pending += gc.get_referents(item)


def is_library_object(value: Any) -> bool:
    """Whether `value` is one of the objects with which this library traces and runs models."""
    cls = type(value)
    return str(cls.__module__).startswith(_TRACER) and not issubclass(cls, nn.Module)


def _assign(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    if value is MISSING:
        pytree.dict_base(mapping).pop(mapping, key, None)
    else:
        pytree.dict_base(mapping).__setitem__(mapping, key, value)
