"""Notices cheaply, on every call, that what an executor is bound to has been replaced.

The checks are spelled with `map` and `chain`, which loop in C.
"""

from collections.abc import Collection, Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor

from poptorch_like.runtime.behind import unnoticed

_requires_grad = attrgetter("requires_grad")


class ItemWatch:
    """Holds while each dict or list has the very objects that it had at first."""

    def __init__(self, containers: Iterable[Collection[Any]]) -> None:
        views = [item.values() if isinstance(item, dict) else item for item in containers]
        self._filled = [view for view in views if view]
        self._empty = [view for view in views if not view]
        self._items = [*chain.from_iterable(self._filled)]

    def holds(self) -> bool:
        items = [*chain.from_iterable(self._filled)]
        same = len(items) == len(self._items) and all(map(is_, items, self._items))
        return same and not any(self._empty)


class MemoryWatch:
    """Holds while the tensors keep their memory, and the weights also their layout and flag.

    Assigning to `.data`, as `model.half()` does, moves a tensor without replacing it.
    """

    def __init__(self, weights: Iterable[Tensor], moments: Iterable[Tensor]) -> None:
        self._weights = list(weights)
        self._tensors = [*self._weights, *moments]
        # Kept, so that new memory cannot come to lie at an old address.
        with unnoticed():
            self._memory = [tensor.untyped_storage() for tensor in self._tensors]
        self._facts = self._current_facts()

    def holds(self) -> bool:
        return self._facts == self._current_facts()

    def _current_facts(self) -> list[Any]:
        with unnoticed():
            return [
                *map(Tensor.data_ptr, self._tensors),
                *map(Tensor.stride, self._weights),
                *map(Tensor.numel, self._weights),
                *map(_requires_grad, self._weights),
            ]
