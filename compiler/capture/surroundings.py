"""The Python objects around a model, which a trace must leave as it found them."""

import collections
import functools
import pickle
import random
import types
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from poptorch_like.compiler.capture import internals, nest
from poptorch_like.compiler.capture.borrow import REGISTRIES
from poptorch_like.options.errors import Error
from poptorch_like.options.log import warn

_DEPTH = 4
"""Enough to get from a module through its hooks and their closures to a list in a dict."""
_MOST_ITEMS = 10_000
"""A longer container is data, and is not searched for others."""
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_NOT_ENTERED = (Tensor, nn.Module, type, types.ModuleType, random.SystemRandom)
_ATOMS = {type(None), bool, int, float, str}
_EMPTY_CELL = types.CellType()


class Surroundings:
    """On exit, containers hold no traced tensors, and random generators have not moved."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._generators = [(source, _state(source)) for source in (random, np.random)]

    def remember(self, module: nn.Module) -> None:
        """Note what the module's attributes, hooks and `forward` refer to."""
        level = [item for name, item in vars(module).items() if name not in REGISTRIES]
        level.append(type(module).forward)
        for _ in range(_DEPTH):
            level = [child for item in level for child in self._enter(item)]

    def _enter(self, item: Any) -> Iterable[Any]:
        kind = type(item)
        if kind in _ATOMS or id(item) in self._seen or issubclass(kind, _NOT_ENTERED):
            return ()
        self._seen[id(item)] = item
        if issubclass(kind, _GENERATORS):
            self._generators.append((item, _state(item)))
            return ()
        if issubclass(kind, dict | list | collections.deque):
            content = dict(item) if isinstance(item, dict) else list(item)
            self._containers.append((item, content))
            return _items(content) if len(content) <= _MOST_ITEMS else ()
        return _referents(item)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        drawn = [(source, state) for source, state in self._generators if _state(source) != state]
        for source, state in drawn:
            _rewind(source, state)
        for container, content in self._containers:
            if container and _gained_traced(container, content):
                container.clear()
                (container.update if isinstance(content, dict) else container.extend)(content)
        if drawn and failure is None:
            warn(
                "forward draws from Python's or numpy's random generator. Python runs only while "
                "the model is traced, so that random value is frozen into the compiled graph. "
                "Draw with torch.rand, or pass the value in as a tensor."
            )


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _referents(item: Any) -> Iterable[Any]:
    if type(item) is types.FunctionType:
        cells = [cell for cell in item.__closure__ or () if cell != _EMPTY_CELL]
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        return [cell.cell_contents for cell in cells] + named
    if type(item) is types.MethodType:
        return item.__func__, item.__self__
    if type(item) is functools.partial:
        return item.func, *item.args, *item.keywords.values()
    if issubclass(type(item), tuple):
        return item[:_MOST_ITEMS]
    return [vars(item)] if type(item).__dictoffset__ else []


def _gained_traced(container: Any, content: Any) -> bool:
    old, tensors = set(map(id, _items(content))), list[Tensor]()
    try:
        nest.flatten([item for item in _items(container) if id(item) not in old], tensors)
    except Error:  # It cannot be looked into, so it may hold some.
        return True
    return any(isinstance(tensor, internals.FakeTensor) for tensor in tensors)


def _state(source: Any) -> bytes:
    if isinstance(source, np.random.Generator):
        return pickle.dumps(source.bit_generator.state)
    is_python = hasattr(source, "getstate")
    return pickle.dumps(source.getstate() if is_python else source.get_state(legacy=False))


def _rewind(source: Any, state: bytes) -> None:
    if isinstance(source, np.random.Generator):
        source.bit_generator.state = pickle.loads(state)
    else:
        (source.setstate if hasattr(source, "getstate") else source.set_state)(pickle.loads(state))
