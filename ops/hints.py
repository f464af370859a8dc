"""Ops that tune an IPU and change no result, and those that are refused."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from poptorch_like.ops import context
from poptorch_like.ops.arguments import listed, misuse, note_portability, require_tensors
from poptorch_like.ops.aten.markers import NOP
from poptorch_like.options.enums import MultiConvPlanType
from poptorch_like.options.group import checked, require


def nop(tensor: Tensor) -> Tensor:
    """A copy of `tensor`, which stays in the graph as an `Identity` node."""
    require_tensors("nop", tensor)
    return NOP(tensor)


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    """Return `tensor`. On an IPU this limits the scratch memory of the op that made it."""
    require_tensors("set_available_memory", tensor)
    share = checked("available_memory_proportion", available_memory_proportion, float, int)
    require(0 <= share <= 1, f"available_memory_proportion must lie in [0, 1], got {share}")
    return tensor


class Attribute:
    """A context whose operations get attributes in PopTorch's backend. Each value is a dict."""

    def __init__(self, **kwargs: Mapping[str, str]) -> None:
        self.attributes = {k: checked(f"Attribute {k}", v, dict) for k, v in kwargs.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None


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

    def __exit__(self, kind: type | None, *exception: Any) -> None:
        if (counter := vars(self._open).pop("counter", None)) is None:
            return
        counter.__exit__(kind, *exception)
        if kind is None and not counter.count:
            note_portability("This MultiConv has no convolution.", "Remove the scope.")
        for name, value in self._settings.items() if kind is None else ():
            if isinstance(value, list | tuple) and len(value) not in (1, counter.count):
                note_portability(
                    f"MultiConv.{name} has {len(value)} values for {counter.count} convolutions.",
                    "Give one value, or one for each.",
                )


def fps(
    src: Tensor, ptr: Sequence[int], ratio: float = 0.5, random_start: bool = False
) -> NoReturn:
    """Refused: farthest-point sampling."""
    raise misuse("poptorch.fps is not supported.", "Sample the points in the dataset instead.")


def nearest(x: Tensor, y: Tensor, batch_x: Any = None, batch_y: Any = None) -> NoReturn:
    """Refused: the nearest point of `y` for each of `x`."""
    raise misuse("poptorch.nearest is not supported.", "Try torch.cdist(x, y).argmin(1).")
