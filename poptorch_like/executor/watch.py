"""Notices cheaply, on every call, that the tensors an executor is bound to have been replaced."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


class Watch:
    """Holds while the dicts have the same items, and the tensors the same memory and flags."""

    def __init__(self, dicts: Iterable[dict[Any, Any]], tensors: Iterable[Tensor]) -> None:
        # The items are kept so that their ids stay theirs, and likewise the tensors' memory.
        self._dicts = list(dicts)
        self._items = [list(holder.values()) for holder in self._dicts]
        self._ids = self._current_ids()
        self._tensors = list(tensors)
        self._memory = [tensor.detach() for tensor in self._tensors]
        self._facts = self._current_facts()

    def holds(self) -> bool:
        return self._ids == self._current_ids() and self._facts == self._current_facts()

    def _current_ids(self) -> list[int]:
        return [id(item) for holder in self._dicts for item in holder.values()]

    def _current_facts(self) -> list[tuple[Any, ...]]:
        return [(t.data_ptr(), t.requires_grad, t.stride(), t.numel()) for t in self._tensors]
