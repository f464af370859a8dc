"""The guards of the tensors that an executor's programs are bound to."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

from poptorch_like._torch import address, tensor_guard
from poptorch_like.compiler.capture.python.guards import ContentsGuard, Guard
from poptorch_like.compiler.capture.python.sources import Source
from poptorch_like.runtime.state.lazy_sync import without_sync


def contents_guards(containers: Iterable[Collection[Any]]) -> list[Guard]:
    return [ContentsGuard(container) for container in containers]


class MemoryGuard(Guard):
    """Holds while the tensors keep their memory, and the weights also their layout and flag.

    Assigning to `.data`, as `model.half()` does, moves a tensor without replacing it.
    """

    def __init__(self, weights: Iterable[Tensor], moments: Iterable[Tensor]) -> None:
        super().__init__(Source("the memory of a weight", object()))
        self._weights = tuple(weights)
        self._tensors = [*self._weights, *moments]
        with without_sync():
            # Kept, so that new memory cannot come to lie at an old address.
            self._memory = [tensor.untyped_storage() for tensor in self._tensors]
            self._addresses = [*map(address, self._tensors)]
            self._layouts = self._current_layouts()
            self._are_alike = tensor_guard(self._weights)

    def holds(self) -> bool:
        with without_sync():
            if [*map(address, self._tensors)] != self._addresses:
                return False
            if not self._are_alike(*self._weights):
                if self._current_layouts() != self._layouts:
                    return False
                self._are_alike = tensor_guard(self._weights)
        return True

    def _current_layouts(self) -> list[Any]:
        return [(x.dtype, x.shape, x.stride(), x.requires_grad) for x in self._weights]
