"""What the `poptorch.*` ops share: checks of their arguments, and portability notes."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from poptorch_like.ops import context
from poptorch_like.ops.ir import TensorType
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Settings

_noted: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


def misuse(message: str, fix: str = "") -> Error:
    """An error that points at the user's line, if a trace is running."""
    trace = context.current()
    return Error(message, trace.source() if trace else None, fix)


def require_tensors(name: str, *values: object) -> None:
    for value in values:
        if not isinstance(value, torch.Tensor):
            raise misuse(f"{name} must take a torch.Tensor, got {type(value).__name__}.")


def require_alike(rule: str, first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> None:
    one, other = (", ".join(str(TensorType.of(x)) for x in each) for each in (first, second))
    if one != other:
        raise misuse(f"{rule}, in number, shape and dtype: got ({one}) and ({other}).")


def listed(results: Any) -> list[Any]:
    """A sequence's items, or the one result."""
    return list(results) if isinstance(results, list | tuple) else [results]


def traced_settings() -> Settings | None:
    """The settings of the trace that is running, if any."""
    trace = context.current()
    return trace.settings if trace else None


def note_portability(problem: str, fix: str) -> None:
    """Say once in each trace that PopTorch would reject this. In strict mode, reject it."""
    if (settings := traced_settings()) is None:
        return
    trace = context.running()
    if problem not in _noted.setdefault(trace, set()):
        _noted[trace].add(problem)
        settings.parallel.note_portability(problem, fix, trace.source())
