"""The executors that are alive, and the one way to find those of a model or an optimizer."""

import threading
import weakref
from typing import Any

from torch import nn

LIVE: weakref.WeakSet[Any] = weakref.WeakSet()
"""Every executor adds itself. The layers below `executor/` use it too, so it cannot be typed."""
_asked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""For each thread, by its id, the executor that `last_asked` returns."""


def note_asked(executor: Any) -> None:
    """Remember `executor` for `replicaGrouping`, since a parameter does not know its executor."""
    _asked[threading.get_ident()] = executor


def last_asked() -> Any:
    """The executor that this thread last made or read a part of the model from, or None."""
    return _asked.get(threading.get_ident())


def trainers_of(module: nn.Module | None) -> list[Any]:
    """The training executors of `module`, without those that are destroyed."""
    return [executor for executor in list(LIVE) if module is not None and executor._trains(module)]


def is_compiled(item: object) -> bool:
    """Whether an optimizer or a scaler belongs to a `trainingModel`, which steps it."""
    links = (executor._state.optimizer for executor in list(LIVE))
    return any(link.owns(item) for link in links if link)
