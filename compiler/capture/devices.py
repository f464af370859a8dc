"""Lets code that was written for CUDA run in a trace, whose tensors all lie on the CPU."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.ops.autocast import cuda as cuda_autocast

_HOST, _FIRST_GPU = torch.device("cpu"), torch.device("cuda", 0)
_QUERIES: dict[Any, Callable[[torch.device], Any]] = {
    Tensor.device.__get__: lambda gpu: gpu,
    Tensor.is_cuda.__get__: lambda _: True,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: lambda _: False,  # type: ignore[attr-defined]
    Tensor.get_device: lambda gpu: gpu.index,
}
"""What forward may ask about a tensor's device, with the answer for a GPU."""


class Devices:
    """Every device that forward names stands for the executor's own.

    Forward sees its tensors on a GPU if the weights are on one, once it has named one, and while
    CUDA's autocast is on. Otherwise it sees them on the CPU, as the eager model would.
    """

    def __init__(
        self, weights: Iterable[Tensor], targets_cuda: bool, undo: contextlib.ExitStack
    ) -> None:
        with _torch.no_function_modes():
            self._gpu = next((weight.device for weight in weights if weight.is_cuda), None)
        self._has_cuda_weights = self._gpu is not None
        self._expects_cuda, self._undo = False, undo
        if targets_cuda or self._has_cuda_weights:
            self._expect_cuda()

    def call(
        self, function: Callable[..., Any], run: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """`run`, which computes `function`, on the CPU and under the autocast that is due."""
        is_autocast = self._expects_cuda and torch.is_autocast_enabled("cuda")
        if function in _QUERIES and (self._gpu or is_autocast) and not _torch.needs_true_device():
            return _QUERIES[function](self._gpu or _FIRST_GPU)
        if function is Tensor.cuda:
            # The tensor stays where it is, but forward has now named a GPU.
            self._on_host(next(iter(args[1:]), kwargs.get("device")) or _FIRST_GPU)
            return args[0].to(memory_format=kwargs.get("memory_format", torch.preserve_format))
        if function is Tensor.pin_memory:
            return args[0]
        args, kwargs = self._host_arguments(function, args, kwargs)
        if not (is_autocast or self._has_cuda_weights):
            return run(*args, **kwargs)
        run = functools.partial(cuda_autocast.call, function, run) if is_autocast else run
        with _torch.no_cpu_autocast():
            return run(*args, **kwargs)

    def _host_arguments(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        if (device := kwargs.get("device")) is not None:
            kwargs["device"] = self._on_host(device)
        elif self._on_host(_torch.default_device(function)) is _HOST:
            kwargs["device"] = _HOST
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if function is Tensor.to and len(args) > 1:
            args = (args[0], self._on_host(args[1]), *args[2:])
        return args, kwargs

    def _on_host(self, argument: Any) -> Any:
        """The CPU in place of a GPU, which is noted, or an IPU. Other arguments are unchanged."""
        if type(argument) not in (int, str, torch.device):
            return argument
        # A bare number names a GPU.
        name = f"cuda:{argument}" if type(argument) is int else str(argument)
        device_type, _, index = name.partition(":")
        if device_type == "cuda" and self._gpu is None:
            self._gpu = torch.device(f"cuda:{index or 0}")
            self._expect_cuda()
        return _HOST if device_type in ("cuda", "ipu") else argument

    def _expect_cuda(self) -> None:
        if self._expects_cuda:
            return
        self._expects_cuda = True
        self._undo.enter_context(_torch.fake_devices_seen_by_modes())
        if not torch.cuda.is_available():
            self._undo.enter_context(_torch.cuda_autocast_allowed())
