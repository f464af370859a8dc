"""Keeps prepacked weights in step with the weights that they come from."""

import weakref
from collections.abc import Mapping
from operator import call

import torch
from torch import Tensor

from poptorch_like.compiler.executable import Slot
from poptorch_like.runtime.devices.engine import Run
from poptorch_like.runtime.state.store import DeviceBuffer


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
        """Record each weight's buffer and its count of writes, just before it is prepacked."""
        self.generation += any(self._seen.get(name, now) != now for name, now in stamps.items())
        self._seen |= stamps


class Prepacker:
    """One executable's program that fills the prepack cache."""

    def __init__(
        self, run: Run, weights: Mapping[str, DeviceBuffer], prepack_cache: PrepackCache
    ) -> None:
        self._run, self._weights, self._prepack_cache = run, weights, prepack_cache
        self._write_counts = [weight.write_count for weight in weights.values()]
        self.forget()

    def forget(self) -> None:
        self._packed_from: list[int] | None = None

    def refresh(self) -> None:
        counts, cache = [*map(call, self._write_counts)], self._prepack_cache
        if [*counts, cache.generation] != self._packed_from:
            self.forget()
            weights = zip(self._weights.items(), counts, strict=True)
            cache.note({name: (weakref.ref(weight), count) for (name, weight), count in weights})
            self._run()
            self._packed_from = [*counts, cache.generation]
