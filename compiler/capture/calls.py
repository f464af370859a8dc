"""Sees the model's torch calls as it wrote them, before they decompose."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import poptorch_like.ops.stand_ins  # noqa: F401
from poptorch_like.compiler.capture import internals
from poptorch_like.compiler.capture.loss import LossMark
from poptorch_like.compiler.capture.moving_views import MovingViews
from poptorch_like.compiler.capture.precision import TracedScope
from poptorch_like.compiler.capture.recorder import Recorder, map_tensors
from poptorch_like.compiler.capture.weights import Weights
from poptorch_like.ops.marks import LOSS_FUNCTIONS
from poptorch_like.ops.registry import STAND_INS
from poptorch_like.options.errors import Error, SourceLine
from poptorch_like.options.settings import Settings


class Calls(TorchFunctionMode):
    """Casts, swaps in stand-ins and records loss marks. It is a trace's `TraceContext`."""

    def __init__(self, recorder: Recorder, weights: Weights, settings: Settings) -> None:
        super().__init__()
        self.recorder, self.weights, self.settings = recorder, weights, settings
        self.marks: list[LossMark] = []
        self._views = MovingViews(recorder, weights)
        self._precision = TracedScope(settings.precision, weights.is_weight)
        weights.undo.enter_context(self._precision.installed())

    def mark_loss(self, tensor: Tensor, *, explicit: bool) -> None:
        if not self.is_in_backward() and not internals.is_wrapper(tensor):
            self.marks.append(LossMark.of(self.recorder, tensor, explicit))

    def source(self) -> SourceLine | None:
        return self.recorder.origin().source

    def is_in_backward(self) -> bool:
        return internals.backward_number() is not None

    @contextlib.contextmanager
    def looking_at(self, tensor: Tensor) -> Iterator[Tensor | None]:
        node = self.recorder.node(tensor)
        with internals.real_tensors():
            yield None if node.meta["varies"] else self.recorder.constant_value(node).clone()

    def note_new_memory(self, tensor: Tensor) -> None:
        self.recorder.memory.forget(tensor)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if isinstance(function, torch._ops.HigherOrderOperator):
            raise Error(
                f"Cannot compile torch's higher-order operator {function.name()}.",
                self.source(),
                "Use poptorch.cond, poptorch.for_loop or scaled_dot_product_attention instead.",
            )
        # A real tensor must not reach autograd, which would write to its history or its `grad`.
        args, keywords = map_tensors(self.weights.twin, (args, kwargs or {}))
        if "device" in keywords:
            keywords["device"] = _host_for_ipu(keywords["device"])
        if function is Tensor.to:
            args = [_host_for_ipu(arg) for arg in args]
        stand_in = self._views.stand_ins.get(function) or STAND_INS.get(function)
        run = functools.partial(stand_in, function) if stand_in else function
        result = self._precision.call(self, function, run, args, keywords)
        self._views.settle()
        if function in LOSS_FUNCTIONS:
            self.mark_loss(result, explicit=False)
        return result


def _host_for_ipu(device: Any) -> Any:
    is_ipu = isinstance(device, str | torch.device) and str(device).partition(":")[0] == "ipu"
    return "cpu" if is_ipu else device
