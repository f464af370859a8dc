"""Makes large tensors of zeros on another core, while the compiler keeps the first one busy.

The system maps new memory page by page when it is first written. For a model's gradients and
optimizer state that takes about as long as compiling it.
"""

import ctypes
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from poptorch_like._huge_pages import prefer_huge_pages
from poptorch_like.compiler.executable import Slot
from poptorch_like.options import background

_LEAST_BYTES = 1 << 18
"""A smaller tensor is cleared sooner than another thread gets Python's lock."""


class Zeros:
    def __init__(self) -> None:
        self._spare: dict[tuple[torch.dtype, int], list[tuple[Tensor, Future[None]]]] = {}
        """By dtype and number of elements."""
        self._started: set[str] = set()

    def prepare(self, slots: Mapping[str, Slot]) -> None:
        """Start on tensors on the host for those of these slots that have none yet."""
        new = [slot.type for name, slot in slots.items() if name not in self._started]
        self._started.update(slots)
        ordered = sorted((x for x in new if x.nbytes >= _LEAST_BYTES), key=lambda x: -x.nbytes)
        with torch.inference_mode(False):
            tensors = [torch.empty(shape, dtype=dtype, device="cpu") for dtype, shape in ordered]
        for tensor in tensors:
            prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        jobs = [partial(_clear, x, x.data_ptr(), x.nbytes) for x in tensors]
        # One thread can work while the other waits for Python's lock.
        for tensor, clearing in zip(tensors, background.start(jobs, threads=2), strict=True):
            self._spare.setdefault((tensor.dtype, tensor.numel()), []).append((tensor, clearing))

    def take(self, dtype: torch.dtype, shape: Sequence[int], device: torch.device) -> Tensor:
        """A new contiguous tensor of zeros, which is a prepared one if there is any."""
        spare = self._spare.get((dtype, math.prod(shape)))
        if not spare or device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=device)
        tensor, clearing = spare.pop()
        if clearing.cancel():
            tensor.zero_()
        else:
            clearing.result()
        return tensor.resize_(shape)

    def discard(self) -> None:
        """Free those that nobody took."""
        self._started.clear()
        while self._spare:
            for _, clearing in self._spare.popitem()[1]:
                clearing.cancel()


def _clear(_kept_alive: Tensor, address: int, size: int) -> None:
    """`zero_` would start threads of its own, which take the compiler's core too."""
    ctypes.memset(address, 0, size)
