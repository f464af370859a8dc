"""Keeps prepacked weights in step with the weights that they come from.

torch counts the writes to a tensor, but not those through `.data` or NumPy. So each call also
compares a few elements of each weight, which shows any write to the whole of it.
"""

import math
import weakref
from collections.abc import Callable, Mapping
from operator import attrgetter, call

import numpy as np
import torch
from torch import Tensor

from poptorch_like.compiler.executable import Slot
from poptorch_like.runtime.devices.engine import Run
from poptorch_like.runtime.devices.transfer import span_of
from poptorch_like.runtime.state.store import DeviceBuffer, version_of

_SAMPLES, _COMPARED_WHOLE = 32, 4096
_version = attrgetter("_version")


class PrepackCache:
    """The prepacked weights of one executor. Its executables share those of the same name."""

    def __init__(self) -> None:
        self._tensors: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        self._seen: dict[str, object] = {}
        self.generation = 0
        """Counts the times that the weights were found changed."""

    def memory(self, name: str, slot: Slot) -> Tensor:
        found = self._tensors.get(name)
        if found is None:
            with torch.inference_mode(False):
                found = torch.empty((1, *slot.type.shape), dtype=slot.type.dtype, device="cpu")
            self._tensors[name] = found
        return found

    def note(self, stamps: Mapping[str, object]) -> None:
        """Record the weights' version stamps, by name, just before they are prepacked."""
        self.generation += any(self._seen.get(name, now) != now for name, now in stamps.items())
        self._seen |= stamps


class Prepacker:
    """One executable's program that fills the prepack cache."""

    def __init__(
        self, run: Run, weights: Mapping[str, DeviceBuffer], prepack_cache: PrepackCache
    ) -> None:
        self._run, self._weights, self._prepack_cache = run, weights, prepack_cache
        self._counted = [item.host for item in weights.values() if not item.host.is_inference()]
        self._stamps = [_stamp_reader(item) for item in weights.values()]
        self.forget()

    def forget(self) -> None:
        self._packed_from: list[object] | None = None

    def refresh(self) -> None:
        now = [
            *map(call, self._stamps),
            *map(_version, self._counted),
            self._prepack_cache.generation,
        ]
        if now != self._packed_from:
            self.forget()
            stamps = zip(self._weights.items(), now, strict=False)
            self._prepack_cache.note(
                {k: (stamp, version_of(item.host)) for (k, item), stamp in stamps}
            )
            self._run()
            self._packed_from = [*now[:-1], self._prepack_cache.generation]


def _stamp_reader(weight: DeviceBuffer) -> Callable[[], object]:
    """A function whose result changes with the writes that no version counts."""
    if weight.is_device_copy:
        return lambda: weight.writes
    tensor = weight.tensor
    elements = np.frombuffer(span_of(tensor), f"u{tensor.element_size()}")
    step = 1 if len(elements) <= _COMPARED_WHOLE else len(elements) // _SAMPLES
    while step > 1 and math.gcd(step, len(elements)) > 1:  # Or all would lie in a few columns.
        step += 1
    sample = elements[::step].tobytes
    if weight.host.is_inference() or weight.host.is_shared():
        # Nothing counts the writes in inference mode, or those of other processes.
        return lambda: (sample(), elements.sum(dtype=elements.dtype))
    return sample
