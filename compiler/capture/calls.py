"""The function mode of a trace, which sees the model's torch calls before they decompose."""

import bisect
import contextlib
import functools
import math
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import poptorch_like.ops.overrides  # noqa: F401
from poptorch_like import _torch
from poptorch_like.compiler.capture.devices import Devices
from poptorch_like.compiler.capture.indexing import DynamicSlices
from poptorch_like.compiler.capture.loss import LossMark
from poptorch_like.compiler.capture.python.monitor import unmonitored
from poptorch_like.compiler.capture.python.parameters import Weights
from poptorch_like.compiler.capture.tracer import subclasses
from poptorch_like.compiler.capture.tracer.recorder import Recorder, map_tensors, tensors_in
from poptorch_like.ops.autocast import cast_rules, casting
from poptorch_like.ops.autocast.cast_rules import Region
from poptorch_like.ops.poptorch.marks import LOSS_FUNCTIONS
from poptorch_like.ops.registry import HALF_TYPES, OVERRIDES
from poptorch_like.options.errors import Error, SourceLine
from poptorch_like.options.policy import op_name
from poptorch_like.options.precision import PrecisionSettings
from poptorch_like.options.settings import Settings

_map_unmonitored = unmonitored(map_tensors)


class Calls(TorchFunctionMode):
    """Applies casts and overrides, and records loss marks. It is a trace's `TraceContext`."""

    def __init__(
        self, recorder: Recorder, weights: Weights, devices: Devices, settings: Settings
    ) -> None:
        super().__init__()
        self.recorder, self.weights, self.settings = recorder, weights, settings
        self._devices = devices
        self.marks: list[LossMark] = []
        self.unrolled: Container[SourceLine | None] = ()
        self.incomparable: Sequence[object] = ()
        """What the model has read from iterators, files and their like."""
        self.refusal: Exception | None = None
        """The first error that the model got because it is traced."""
        self._slices = DynamicSlices(recorder, weights)
        self._precision = TracedScope(settings.precision, weights.is_weight)
        weights.undo.enter_context(self._precision.installed())

    def mark_loss(self, tensor: Tensor, *, explicit: bool) -> None:
        if not self.is_in_backward() and not _torch.is_wrapper(tensor):
            self.marks.append(LossMark.of(self.recorder, tensor, explicit))

    def source(self) -> SourceLine | None:
        return self.recorder.origin().source

    def is_in_backward(self) -> bool:
        return _torch.backward_number() is not None

    @contextlib.contextmanager
    def known_value(self, tensor: Tensor) -> Iterator[Tensor | None]:
        node = self.recorder.node(tensor)
        with _torch.real_tensors():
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
        if isinstance(function, _torch.HigherOrderOperator):
            raise Error(
                f"Cannot compile torch's higher-order operator {function.name()}.",
                self.source(),
                "Use poptorch.cond, poptorch.for_loop or scaled_dot_product_attention instead.",
            )
        if subclasses.comes_first(types):
            return NotImplemented  # The calls that the subclass makes come back here.
        # A real tensor must not reach autograd, which would write to its history or its `grad`.
        args, keywords = _map_unmonitored(self.weights.to_fake, (args, kwargs or {}))
        override = self._slices.overrides.get(function) or OVERRIDES.get(function)
        run = functools.partial(override, function) if override else function
        run = functools.partial(self._devices.call, function, run)
        before, is_symbolic = self.refusal, self.recorder.fakes.shape_env is not None
        try:
            with _torch.symbolic_composites() if is_symbolic else contextlib.nullcontext():
                result = self._precision.call(self, function, run, args, keywords)
        except Exception as error:
            is_refusal = isinstance(error, Error) or reads_memory(error)
            self.refusal = before or (error if is_refusal else None)
            raise
        self.refusal = before  # An override may try one way and then take another.
        self._slices.settle()
        if function in LOSS_FUNCTIONS:
            self.mark_loss(result, explicit=False)
        return result


def reads_memory(error: Exception) -> bool:
    """Whether torch has raised `error` because a fake tensor has no data."""
    return bool(re.search("its data is not allocated|Cannot access data pointer", str(error)))


class TracedScope(casting.Scope):
    """Applies `Options.Precision` and the autocast regions to the calls of a trace.

    It remembers its regions, so that a checkpoint recomputes in the one where it first ran.
    """

    def __init__(self, settings: PrecisionSettings, is_weight: Callable[[Tensor], bool]) -> None:
        super().__init__(settings)
        self._options, self._mixing = settings, cast_rules.Mixing(settings.mixing, is_weight)
        self._starts, self._history = [-1], [Region()]
        """The region of the autograd nodes from each of these numbers on."""
        self._recomputing: dict[int, Region] = {}

    def region(self) -> Region:
        number = _torch.backward_number()
        if number is None:
            return super().region()
        if number in self._recomputing:
            return self._recomputing[number]
        # A custom backward, which runs without gradients, is outside every region.
        if not torch.is_grad_enabled():
            return Region()
        return self._history[bisect.bisect_right(self._starts, number) - 1]

    def move_to(self, region: Region) -> None:
        number = _torch.backward_number()
        if number is not None:
            self._recomputing[number] = region
            return
        super().move_to(region)
        # A region within a checkpoint is entered again by the recomputation itself.
        if not _torch.is_in_checkpoint():
            self._starts.append(_torch.forward_number() + 1)
            self._history.append(region)

    def call(
        self,
        mode: Calls,
        function: Callable[..., Any],
        run: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """`run`, which computes `function`, in the precision that is due."""
        if function is functional.batch_norm and not self._options.float_statistics:
            run = functools.partial(_with_half_statistics, run)
        if self._options.exceptions and _torch.backward_number() is None:
            run = functools.partial(_trapped, op_name(function), run)
        region = casting.current()
        if not (region.casting or mode.recorder.has_halves):
            return run(*args, **kwargs)
        # An operator that is called by its schema may mean its mix of dtypes.
        mixing = None if _torch.overloads_of(function) else self._mixing
        return cast_rules.cast_call(mode, region, function, run, args, kwargs, mixing)


def _with_half_statistics(
    run: Callable[..., Any], x: Tensor, mean: Tensor | None, var: Tensor | None, **options: Any
) -> Any:
    """Batch norm whose moving averages are computed in the dtype of `x`."""
    momentum = options["momentum"]
    moves = options["training"] and type(momentum) is float
    if x.dtype not in HALF_TYPES or mean is None or var is None or not moves:
        return run(x, mean, var, **options)
    seen = torch.zeros_like(mean), torch.zeros_like(var)
    y = run(x, *seen, **options | {"momentum": 1.0})
    for kept, new in zip((mean, var), seen, strict=True):
        kept.data.copy_((1 - momentum) * kept.to(x.dtype) + momentum * new.to(x.dtype))
    return y


def _trapped(name: str, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Fails the step if the call makes NaN from numbers, or infinity from finite ones."""
    numbers: list[float] = []
    map_tensors(numbers.append, (args, kwargs), float)
    operands = _floats((args, kwargs))
    if not operands or name.startswith("__") or not all(map(math.isfinite, numbers)):
        return run(*args, **kwargs)
    had_nan = torch.stack([x.isnan().any() for x in operands]).any()
    was_finite = torch.stack([x.isfinite().all() for x in operands]).all()
    result = run(*args, **kwargs)
    for y in _floats(result):
        failed = (y.isnan().any() & ~had_nan) | (y.isinf().any() & was_finite)
        _torch.assert_async(~failed, f"Floating point exception: {name} yields NaN or infinity")
    return result


def _floats(value: Any) -> list[Tensor]:
    return [x for x in tensors_in(value) if x.is_floating_point() and not _torch.is_wrapper(x)]
