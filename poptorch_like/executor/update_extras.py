"""What an update does beside the optimizer's rule: clip gradients, and average weights."""

import abc
from collections.abc import Mapping

import torch
from torch import Tensor

from poptorch_like.compiler import names
from poptorch_like.ops.optim import clipping


class UpdateExtras(abc.ABC):
    """These settings belong to the executor, so they outlast `setOptimizer`."""

    def __init__(self) -> None:
        self._clipping: str | None = None
        self._extra_hyperparameters: dict[str, float] = {}
        self._averages: dict[str, Tensor] = {}

    @abc.abstractmethod
    def _invalidate(self) -> None:
        """Make the next call read the settings again."""

    def clip_with(self, kind: str, threshold: float) -> None:
        """Clip the gradients of later steps. A new threshold is free; a new kind recompiles."""
        clipping.check(kind, threshold)
        if kind != self._clipping:
            self._clipping = kind
            self._invalidate()
        self._set_hyperparameter(names.CLIP_THRESHOLD, threshold)

    def average_weights(self, smoothing: float, start: Mapping[str, Tensor] | None = None) -> None:
        """Keep `e = smoothing * e + (1 - smoothing) * w` of each weight, after each update.

        An average that is not in `start` goes on as it is, or begins at its weight's value.
        """
        if not 0 <= smoothing <= 1:
            raise ValueError(f"smoothing must lie between 0 and 1, got {smoothing}.")
        for name, value in (start or {}).items():
            self._average_of(name, value).copy_(value.detach())
        self._set_hyperparameter(names.SMOOTHING, smoothing)

    def averages(self) -> dict[str, Tensor]:
        """A float32 copy of each average, by its weight's name. The next step makes new ones."""
        return {name: average.clone() for name, average in self._averages.items()}

    def _average_of(self, name: str, weight: Tensor) -> Tensor:
        if name not in self._averages or self._averages[name].shape != weight.shape:
            with torch.inference_mode(False):
                self._averages[name] = weight.detach().to(torch.float32, copy=True)
        return self._averages[name]

    def _advance_average(self, name: str, weight: Tensor) -> None:
        """What the update program does to an average, for a weight that the host has updated."""
        old, new = self._average_of(name, weight), weight.float()
        share = 1 - self._extra_hyperparameters[names.SMOOTHING]
        old.copy_(old.where(old == new, old.lerp(new, share)))

    def _set_hyperparameter(self, slot: str, number: float) -> None:
        if self._extra_hyperparameters.get(slot) != number:
            self._extra_hyperparameters[slot] = float(number)
            self._invalidate()
