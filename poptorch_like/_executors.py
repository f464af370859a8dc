"""The executors that are alive, and the one way to find those of a model or an optimizer."""

import weakref
from typing import Any

from torch import nn

LIVE: weakref.WeakSet[Any] = weakref.WeakSet()
"""Every executor adds itself. The layers below `executor/` use it too, so it cannot be typed."""


def trainers_of(module: nn.Module | None) -> list[Any]:
    """The training executors of `module`, without those that are destroyed."""
    return [executor for executor in list(LIVE) if module is not None and executor._trains(module)]


def is_compiled(item: object) -> bool:
    """Whether an optimizer or a scaler belongs to a `trainingModel`, which steps it."""
    links = (executor._state.optimizer for executor in list(LIVE))
    return any(link.owns(item) for link in links if link)
