"""Guards: cheap checks, made on every call, that what an executor relies on still holds.

The checks are spelled with `map` and `chain`, which loop in C.
"""

from collections.abc import Collection, Iterable
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

from poptorch_like._torch import tensor_guard
from poptorch_like.runtime.state.lazy_sync import without_sync


class ItemGuard:
    """Holds while each dict or list has the very objects that it had at first."""

    def __init__(self, containers: Iterable[Collection[Any]]) -> None:
        views = [item.values() if isinstance(item, dict) else item for item in containers]
        self._filled = [view for view in views if view]
        self._empty = [view for view in views if not view]
        self._items = [*chain.from_iterable(self._filled)]

    def holds(self) -> bool:
        items = [*chain(*self._filled)]
        same = len(items) == len(self._items) and all(map(is_, items, self._items))
        return same and not any(self._empty)


class MemoryGuard:
    """Holds while the tensors keep their memory, and the weights also their layout and flag.

    Assigning to `.data`, as `model.half()` does, moves a tensor without replacing it.
    """

    def __init__(self, weights: Iterable[Tensor], moments: Iterable[Tensor]) -> None:
        self._weights = tuple(weights)
        self._tensors = [*self._weights, *moments]
        with without_sync():
            # Kept, so that new memory cannot come to lie at an old address.
            self._memory = [tensor.untyped_storage() for tensor in self._tensors]
            self._addresses = [*map(Tensor.data_ptr, self._tensors)]
            self._layouts = self._current_layouts()
            self._are_alike = tensor_guard(self._weights)

    def holds(self) -> bool:
        with without_sync():
            if [*map(Tensor.data_ptr, self._tensors)] != self._addresses:
                return False
            if not self._are_alike(*self._weights):
                if self._current_layouts() != self._layouts:
                    return False
                self._are_alike = tensor_guard(self._weights)
        return True

    def _current_layouts(self) -> list[Any]:
        return [(x.dtype, x.shape, x.stride(), x.requires_grad) for x in self._weights]
