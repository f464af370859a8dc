"""The trace in progress, as the ops and marks that a model calls see it."""

import contextlib
import threading
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

import torch

from poptorch_like.options.errors import SourceLine
from poptorch_like.options.settings import Settings


class TraceContext(Protocol):
    """What a model can tell the compiler, and ask it, while it is traced."""

    settings: Settings

    def mark_loss(self, tensor: torch.Tensor, *, explicit: bool) -> None: ...

    def source(self) -> SourceLine | None:
        """The user's line that is running."""

    def is_in_backward(self) -> bool: ...

    unrolled: Container[SourceLine | None]
    """The user's lines whose loops have to be unrolled."""

    def known_value(self, tensor: torch.Tensor) -> AbstractContextManager[torch.Tensor | None]:
        """Pause the trace, with the tensor's real value. None if it changes from run to run."""

    def note_new_memory(self, tensor: torch.Tensor) -> None:
        """The tensor was pointed at other memory, behind the dispatcher's back."""


@dataclass
class Blocks:
    """The blocks that a trace has opened."""

    opened: list[tuple[str, int | None]] = field(default_factory=list)
    """The id and the IPU that was asked for, in running order."""
    is_closed: bool = False
    """Whether the model has left the latest one."""
    next_id: int = 0
    """The id for the next block that is given none."""


_local = threading.local()


def current() -> TraceContext | None:
    """The trace that this thread is running, if any."""
    return getattr(_local, "context", None)


def running() -> TraceContext:
    """The trace that this thread is running, for code that only a trace calls."""
    trace = current()
    assert trace is not None
    return trace


def blocks() -> Blocks | None:
    """The blocks of the trace that this thread is running, if any."""
    return getattr(_local, "blocks", None)


def note_downcast() -> None:
    """Record that the precision options have cast a float32 tensor to a half type."""
    _local.has_downcast = True


def has_downcast() -> bool:
    """Whether a half tensor in this thread's trace may be float32 in eager PyTorch."""
    return getattr(_local, "has_downcast", False)


@contextlib.contextmanager
def entered(context: TraceContext) -> Iterator[None]:
    outer = current(), blocks(), has_downcast()
    _local.context, _local.blocks, _local.has_downcast = context, Blocks(), False
    try:
        yield
    finally:
        _local.context, _local.blocks, _local.has_downcast = outer


def isRunningOnIpu() -> bool:
    """True while a wrapper traces the model; False in eager calls."""
    return current() is not None
