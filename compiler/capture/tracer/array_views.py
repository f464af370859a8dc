"""Tensors that may lie in an array's memory, as those from `torch.from_numpy` do.

In a trace such a tensor is a fake one, so a write to it does not reach the array, nor the reverse.
That is refused wherever it could be noticed.
"""

import ctypes
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from poptorch_like import _torch
from poptorch_like._writes import same_bytes
from poptorch_like.options.errors import Error, SourceLine

Array = np.ndarray[Any, Any]


@dataclass
class _View:
    real: Tensor
    memory: Array
    """The bytes of its whole storage."""
    constant: Tensor | None
    """The value that the graph has for it, unless it is an input."""
    is_read: bool = False
    is_written: bool = False


class ArrayViews:
    """Those of one trace. It knows each by the storage of its fake tensor."""

    def __init__(self, source: Callable[[], SourceLine | None]) -> None:
        self._source = source
        self._views: dict[int, _View] = {}
        self.local_arrays: Callable[[], Iterable[tuple[str, Array]]] = tuple
        """Gives by name the arrays that the running functions may still use."""

    def note(self, real: Tensor, fake: Tensor, constant: Tensor | None = None) -> None:
        """torch cannot resize memory that is not its own, or that it has shared with NumPy."""
        with _torch.real_tensors():
            storage = real.untyped_storage()
            if real.is_cpu and storage.nbytes() and not storage.resizable():
                span = (ctypes.c_byte * storage.nbytes()).from_address(_torch.storage_address(real))
                view = _View(real, np.asarray(memoryview(span)), constant)
                self._views[_torch.storage_id(fake)] = view

    def check_read(self, fake: Tensor) -> None:
        if (view := self._view_of(fake)) is None:
            return
        view.is_read = True
        with _torch.real_tensors():
            is_current = view.constant is None or same_bytes(view.real.detach(), view.constant)
        if not is_current:
            raise Error(
                "forward changes an array, and then uses a tensor that it made from it before.",
                self._source(),
                "Make the tensor after the change.",
            )

    def check_write(self, fake: Tensor) -> None:
        if (view := self._view_of(fake)) is not None:
            view.is_written = True
            for name, array in self.local_arrays():
                self.require_unwritten(name, array, self._source)

    def require_unwritten(
        self, name: str, array: Array, source: Callable[[], SourceLine | None]
    ) -> None:
        """Refuse it if the trace has written to a tensor in the memory of `array`."""
        if any(x.is_written and np.may_share_memory(x.memory, array) for x in self._views.values()):
            raise Error(
                f"forward writes to the array {name} through a tensor.",
                source(),
                "Copy the array with torch.tensor. Keep lasting state with register_buffer.",
            )

    def is_read_through(self, array: Array, lasting: Container[int]) -> bool:
        """Whether the trace has read its memory through an input, or a tensor with such an id."""
        read = (x for x in self._views.values() if x.is_read)
        kept = (x for x in read if x.constant is None or id(x.real) in lasting)
        return any(np.may_share_memory(x.memory, array) for x in kept)

    def require_separate(self) -> None:
        """Refuse it if a tensor that was written shares its array with another storage."""
        with _torch.real_tensors():
            views = {_torch.storage_id(x.real): x for x in self._views.values()}
            written = {_torch.storage_id(x.real): x for x in self._views.values() if x.is_written}
        for key, view in written.items():
            others = (x for k, x in views.items() if k != key and x.constant is not None)
            if any(np.may_share_memory(view.memory, x.memory) for x in others):
                fix = "Make one tensor from the array, or copy the array with torch.tensor."
                raise Error("forward writes to one of two tensors made from one array.", None, fix)

    def _view_of(self, fake: Tensor) -> _View | None:
        if not self._views:
            return None
        with _torch.no_function_modes():
            return self._views.get(_torch.storage_id(fake))
