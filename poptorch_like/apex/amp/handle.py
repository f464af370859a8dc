"""Apex's old API, for eager loops only."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from poptorch_like.apex.amp import frontend, levels, loop
from poptorch_like.apex.amp.functions import take_casting
from poptorch_like.ops.autocast.casting import policy_region
from poptorch_like.optim.mixed import MixedStep, Setup, mixed_step_of
from poptorch_like.optim.recipes import innermost
from poptorch_like.options.log import warn


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> "AmpHandle":
    """Turn O1 casting on for this thread, until the handle's `_deactivate()`."""
    warn("amp.init is deprecated: use amp.initialize with opt_level='O1'.", DeprecationWarning)
    return AmpHandle(enabled, loss_scale, verbose, allow_banned)


class AmpHandle:
    def __init__(
        self, enabled: bool, loss_scale: float | str, verbose: bool, allow_banned: bool
    ) -> None:
        self._active, self._loss_scale, self._verbose = enabled, loss_scale, verbose
        self._scaler = levels.make_scaler(loss_scale)
        self._region = contextlib.ExitStack()
        if enabled:
            casting = take_casting(allow_banned=allow_banned)
            self._region.enter_context(policy_region(casting, verbose=verbose))
            frontend.latest_scalers[:] = [self._scaler]
            _open_handles.add(self)

    def is_active(self) -> bool:
        return self._active

    def scale_loss(
        self, loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any
    ) -> AbstractContextManager[Tensor]:
        """As `amp.scale_loss`."""
        if not self._active:
            return contextlib.nullcontext(loss)
        for each in map(innermost, frontend.listed(optimizer)):
            if not mixed_step_of(each):
                MixedStep(each, Setup([self._scaler], verbose=self._verbose))
        return loop.scale_loss(loss, optimizer, *args, **kwargs)

    def wrap_optimizer(self, optimizer: torch.optim.Optimizer, num_loss: int = 1) -> "OptimWrapper":
        """An optimizer with a scaler for each of the losses that lead to one step."""
        scalers = [levels.make_scaler(self._loss_scale) for _ in range(num_loss)]
        MixedStep(innermost(optimizer), Setup(scalers, verbose=self._verbose))
        return OptimWrapper(optimizer, self, num_loss)

    def _deactivate(self) -> None:
        self._active = False
        self._region.close()
        _open_handles.discard(self)


_open_handles: set[AmpHandle] = set()
"""A handle that was collected would end its region at some arbitrary point."""


class OptimWrapper:
    """Gives each successive loss of a step its own scaler. The rest is the optimizer's."""

    def __init__(self, optimizer: torch.optim.Optimizer, handle: AmpHandle, num_loss: int) -> None:
        self._optimizer, self._handle = optimizer, handle
        self._num_loss, self._losses = num_loss, 0

    @contextlib.contextmanager
    def scale_loss(self, loss: Tensor) -> Iterator[Tensor]:
        if self._handle.is_active() and self._losses == self._num_loss:
            raise RuntimeError(
                f"This is loss {self._losses + 1} since the last step. Pass "
                f"num_loss={self._losses + 1} to wrap_optimizer."
            )
        with self._handle.scale_loss(loss, self._optimizer, self._losses) as scaled:
            yield scaled
        self._losses += 1

    def step(self, closure: Any = None) -> Any:
        self._losses = 0
        return self._optimizer.step(closure)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_optimizer"), name)
