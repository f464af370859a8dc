"""`MultiConv`: a hint about convolutions, which is checked as PopTorch checks it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode

from poptorch_like.ops import context
from poptorch_like.ops.poptorch.arguments import listed, misuse, note_portability
from poptorch_like.options.enums import MultiConvPlanType
from poptorch_like.options.group import checked, require


class _ConvolutionCount(TorchFunctionMode):
    count = 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.count += getattr(function, "__name__", "").startswith("conv")
        return function(*args, **(kwargs or {}))


class MultiConv:
    """A context whose convolutions an IPU may run together. Setters chain.

    A setting for each convolution is one value for all, or a sequence with one for each.
    """

    _open = threading.local()

    def __init__(self) -> None:
        self._settings: dict[str, Any] = {}

    def availableMemoryProportions(self, value: float | Sequence[float]) -> Self:
        """Each convolution's share of scratch memory."""
        fits = all(isinstance(each, float | int) and 0 <= each < 1 for each in listed(value))
        require(fits, f"Invalid available memory proportions {value!r}: each must lie in [0, 1)")
        return self._set(availableMemoryProportions=value)

    def partialsTypes(self, value: torch.dtype | Sequence[torch.dtype]) -> Self:
        """Each convolution's dtype for partial sums."""
        if not all(each in (torch.float, torch.half) for each in listed(value)):
            raise ValueError(f"Invalid partials types {value!r}: use torch.float or torch.half")
        return self._set(partialsTypes=value)

    def enableConvDithering(self, value: bool | Sequence[bool]) -> Self:
        """Whether each convolution is spread over other tiles."""
        if not all(isinstance(each, bool) for each in listed(value)):
            raise ValueError(f"Invalid dithering {value!r}: use a bool, or one per convolution")
        return self._set(enableConvDithering=value)

    def planType(self, value: MultiConvPlanType | None) -> Self:
        """Run the convolutions together, or in turn."""
        fits = isinstance(value, MultiConvPlanType | None)
        require(fits, f"Invalid plan type {value!r}: use a poptorch.MultiConvPlanType or None")
        return self._set(planType=value)

    def perConvReservedTiles(self, value: int) -> Self:
        """The tiles that each convolution gets at least."""
        return self._set(perConvReservedTiles=checked("perConvReservedTiles", value, int))

    def cycleBackOff(self, value: float) -> Self:
        """The share of speed that may be given up to use fewer tiles."""
        fits = 0 <= checked("cycleBackOff", value, float, int) <= 1
        require(fits, f"cycleBackOff must lie in [0, 1], got {value}")
        return self._set(cycleBackOff=value)

    def _set(self, **settings: Any) -> Self:
        self._settings.update(settings)
        return self

    def __enter__(self) -> Self:
        if context.isRunningOnIpu():
            if getattr(self._open, "counter", None):
                raise misuse("Nested poptorch.MultiConv is not supported.", "Use one scope.")
            self._open.counter = _ConvolutionCount().__enter__()
        return self

    def __exit__(self, error_type: type | None, *exception: Any) -> None:
        if (counter := vars(self._open).pop("counter", None)) is None:
            return
        counter.__exit__(error_type, *exception)
        if error_type is None:
            self._note_mismatches(counter.count)

    def _note_mismatches(self, count: int) -> None:
        if not count:
            note_portability("This MultiConv has no convolution.", "Remove the scope.")
        for name, value in self._settings.items():
            if isinstance(value, list | tuple) and len(value) not in (1, count):
                note_portability(
                    f"MultiConv.{name} has {len(value)} values for {count} convolutions.",
                    "Give one value, or one for each.",
                )
