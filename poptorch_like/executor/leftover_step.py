"""Warns once of an `optimizer.step()` that is left over from an eager loop."""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from poptorch_like._executors import is_compiled
from poptorch_like.optim.eager import gradients_of
from poptorch_like.options.log import warn

_has_warned: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
"""For each optimizer that is watched, whether the warning has been given."""
_is_ours = contextvars.ContextVar("is_ours", default=False)


def watch(optimizer: object) -> None:
    """Start watching an optimizer, once a trainer has made an update with it."""
    if isinstance(optimizer, Optimizer) and optimizer not in _has_warned:
        _has_warned[optimizer] = False
        optimizer.register_step_pre_hook(_before_step)


@contextlib.contextmanager
def expected() -> Iterator[None]:
    """Inside, it is the trainer that calls `step()`."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


def _before_step(optimizer: Optimizer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    # An eager loop may share the optimizer. Its gradients are there, or come from a closure.
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    if _has_warned.get(optimizer, True) or _is_ours.get() or has_closure:
        return
    if not gradients_of(optimizer) and is_compiled(optimizer):
        _has_warned[optimizer] = True
        warn(
            "optimizer.step() does nothing here, and neither does any clipping before it: a call "
            "of the trainingModel has already updated the weights, and leaves no .grad. Remove "
            "both. To clip, use poptorch.functional.apply_gradient_clipping on the trainer."
        )
