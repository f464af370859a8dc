"""Sees the model's torch calls as it wrote them, before they decompose."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import poptorch_like.ops.stand_ins  # noqa: F401
from poptorch_like.compiler.capture import internals
from poptorch_like.compiler.capture.loss import LossMark
from poptorch_like.compiler.capture.recorder import Recorder, map_tensors
from poptorch_like.ops.marks import LOSS_FUNCTIONS
from poptorch_like.ops.registry import STAND_INS


class Calls(TorchFunctionMode):
    """Swaps in stand-ins and records loss marks. It is the `TraceContext` of a model's trace."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.marks: list[LossMark] = []

    def mark_loss(self, tensor: torch.Tensor, *, explicit: bool) -> None:
        if internals.backward_number() is None:
            self.marks.append(LossMark.of(self.recorder, tensor, explicit))

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # A real tensor must not reach autograd, which would write to its history or its `grad`.
        args, kwargs = map_tensors(self.recorder.twin, (args, kwargs or {}))
        assert kwargs is not None
        if function in STAND_INS:
            result = STAND_INS[function](function, *args, **kwargs)
        else:
            result = function(*args, **kwargs)
        if function in LOSS_FUNCTIONS:
            self.mark_loss(result, explicit=False)
        return result
