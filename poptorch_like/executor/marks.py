"""The two methods that training adds to the user's model. Its class is left as it is."""

import functools
import weakref
from collections.abc import Callable
from types import NoneType
from typing import Any

from torch import nn

# What each method does without an executor: return False, and return None.
_IDLE: dict[str, Callable[[], Any]] = {"copyWeightsToHostIfNeeded": bool, "destroy": NoneType}


class _Mark:
    """Calls the method of its name on the model's trainers, without keeping them alive."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.executors: weakref.WeakSet[object] = weakref.WeakSet()

    def __call__(self) -> Any:
        results = [getattr(executor, self.name)() for executor in list(self.executors)]
        return any(results) or _IDLE[self.name]()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or saved model has no executor, and must load without this library."""
        return functools.partial, (_IDLE[self.name],)


def mark(model: nn.Module, executor: object) -> None:
    """Add the methods, except where the model has its own of that name."""
    for name, idle in _IDLE.items():
        if not hasattr(model, name) or getattr(vars(model).get(name), "func", None) is idle:
            vars(model)[name] = _Mark(name)
        if isinstance(found := vars(model).get(name), _Mark):
            found.executors.add(executor)


def unmark(model: nn.Module, executor: object) -> None:
    """The methods go with the last executor."""
    for name in _IDLE:
        if isinstance(found := vars(model).get(name), _Mark):
            found.executors.discard(executor)
            if not found.executors:
                del vars(model)[name]
