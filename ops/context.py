"""The trace in progress, as the ops and marks that a model calls see it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Protocol

import torch


class TraceContext(Protocol):
    """What a model can tell the compiler while it is traced."""

    def mark_loss(self, tensor: torch.Tensor, *, explicit: bool) -> None: ...


_local = threading.local()


def current() -> TraceContext | None:
    """The trace that this thread is running, if any."""
    return getattr(_local, "context", None)


@contextlib.contextmanager
def entered(context: TraceContext) -> Iterator[None]:
    outer, _local.context = current(), context
    try:
        yield
    finally:
        _local.context = outer


def isRunningOnIpu() -> bool:
    """True while a wrapper traces the model; False in eager calls."""
    return current() is not None
