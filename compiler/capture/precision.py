"""Applies `Options.Precision` and the autocast regions to the calls of a trace."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from poptorch_like.compiler.capture import internals
from poptorch_like.compiler.capture.recorder import map_tensors
from poptorch_like.ops import cast_rules, casting
from poptorch_like.ops.cast_rules import Region
from poptorch_like.ops.registry import HALF_TYPES
from poptorch_like.options.policy import op_name
from poptorch_like.options.precision import PrecisionSettings


class TracedScope(casting.Scope):
    """Remembers its regions, so that a checkpoint recomputes in the one where it first ran."""

    def __init__(self, settings: PrecisionSettings, is_weight: Callable[[Tensor], bool]) -> None:
        super().__init__(settings)
        self._options, self._mixing = settings, cast_rules.Mixing(settings.mixing, is_weight)
        self._starts, self._history = [-1], [Region()]
        """The region of the autograd nodes from each of these numbers on."""
        self._recomputing: dict[int, Region] = {}

    def region(self) -> Region:
        number = internals.backward_number()
        if number is None:
            return super().region()
        if number in self._recomputing:
            return self._recomputing[number]
        # A custom backward, which runs without gradients, is outside every region.
        if not torch.is_grad_enabled():
            return Region()
        return self._history[bisect.bisect_right(self._starts, number) - 1]

    def move_to(self, region: Region) -> None:
        number = internals.backward_number()
        if number is not None:
            self._recomputing[number] = region
            return
        super().move_to(region)
        # A region within a checkpoint is entered again by the recomputation itself.
        if not internals.is_in_checkpoint():
            self._starts.append(internals.forward_number() + 1)
            self._history.append(region)

    def call(
        self,
        mode: TorchFunctionMode,
        function: Callable[..., Any],
        run: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """`run`, which computes `function`, in the precision that is due."""
        if function is functional.batch_norm and not self._options.float_statistics:
            run = functools.partial(_with_half_statistics, run)
        if self._options.exceptions and internals.backward_number() is None:
            run = functools.partial(_trapped, op_name(function), run)
        # An operator that is called by its schema may mean its mix of dtypes.
        mixing = None if internals.overloads_of(function) else self._mixing
        return cast_rules.cast_call(mode, casting.current(), function, run, args, kwargs, mixing)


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
        torch._assert_async(~failed, f"Floating point exception: {name} yields NaN or infinity")
    return result


def _floats(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return [x for x in found if x.is_floating_point() and not internals.is_wrapper(x)]
