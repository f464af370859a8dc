"""Keeps `self.buffer = value` in `forward` from changing the tensor that the buffer was before.

Programs write the new value over the old one. That is right only if nothing else refers to the old
tensor, so where something may, the buffer is first replaced with a clone.
"""

import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch_like._writes import TrackedStorage

Buffer = tuple[dict[str, Any], str]
"""The dict that holds a buffer, and its key there."""


class ReboundBuffers:
    """Tells by reference counts whether the user has taken hold of a buffer since the last call."""

    def __init__(self, on_replace: Callable[[Tensor, Tensor], None]) -> None:
        self._on_replace = on_replace
        self._own: dict[int, tuple[weakref.ref[Tensor], Hashable]] = {}
        """By id, each buffer that forward assigns, and its references after the latest call."""
        self._checked: set[tuple[int, str]] = set()
        """The buffers that are known to be unshared in the running call, which may start again."""

    def unshare(self, buffers: Sequence[Buffer], bindings: Hashable) -> bool:
        """Replace those that something else may refer to. True if there were any.

        `bindings` must change whenever the executor's own references to its weights may have.
        """
        new = [(holder, key) for holder, key in buffers if (id(holder), key) not in self._checked]
        shared = [buffer for buffer in new if not self._is_own(buffer, bindings)]
        for holder, key in shared:
            old = holder[key]
            with torch.inference_mode(False):
                holder[key] = old.detach().clone()
            holder[key].__dict__.update(vars(old))
            self._on_replace(old, holder[key])
        self._checked.update((id(holder), key) for holder, key in new)
        return bool(shared)

    def end_call(self) -> None:
        self._checked.clear()

    def note_call(self, buffers: Sequence[Buffer], bindings: Hashable) -> None:
        self._own = {
            id(holder[key]): (weakref.ref(holder[key]), (_references((holder, key)), bindings))
            for holder, key in buffers
        }

    def _is_own(self, buffer: Buffer, bindings: Hashable) -> bool:
        holder, key = buffer
        clone, seen = self._own.get(id(holder[key]), (None, None))
        return bool(clone and clone() is holder[key]) and seen == (_references(buffer), bindings)


def _references(buffer: Buffer) -> tuple[int, int]:
    holder, key = buffer
    return sys.getrefcount(holder[key]), TrackedStorage.of(holder[key]).user_count(holder[key])
