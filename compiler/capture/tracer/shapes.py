"""Runs operators on fake tensors, and remembers the layouts of their results.

Layers repeat, so most calls are like an earlier one, and looking that up is much faster than
going through torch's fake mode again.
"""

import contextlib
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.compiler.capture.tracer import schemas
from poptorch_like.compiler.capture.tracer.functionalize import Layout
from poptorch_like.ops.aten import fused_attention
from poptorch_like.ops.ir.graph import contiguous_strides
from poptorch_like.ops.ir.size import SMALLEST, always, divides, varies
from poptorch_like.ops.ir.symints import from_torch, shape_from_torch, shape_to_torch, to_torch
from poptorch_like.ops.registry import aten

_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_GRADIENT_WRITES = (aten.copy_.default, aten.add_.Tensor)
"""How autograd stores each gradient. They only check their operands, and return the first."""


class _Result(NamedTuple):
    dtype: torch.dtype
    layout: Layout
    is_view: bool
    """Whether it lies in the memory of the first argument."""


class Shapes:
    """The results of one trace's calls, by operator and by the layouts of the arguments."""

    def __init__(self, mode: Any) -> None:
        self._mode = mode
        self._known: dict[Hashable, Any] = {}
        self._plain_writes: set[Hashable] = set()

    def run(self, op: Any, named: Mapping[str, Any]) -> Any:
        """What `op` returns for these fake arguments."""
        if not _depends_only_on_layouts(op):
            return self._call(op, named)
        arguments = list(named.values())
        key = (op, torch.get_default_dtype(), _describe(arguments))
        if (known := self._known.get(key)) is None:
            result = self._call(op, named)
            self._known[key] = _plan(result, arguments)
            return result
        if isinstance(known, _Result):
            return self._make(known, arguments[0])
        return type(known)(part and self._make(part, arguments[0]) for part in known)

    def write(self, op: Any, named: Mapping[str, Any]) -> Any:
        """What an operator that writes to its arguments returns. It may also resize them."""
        if op not in _GRADIENT_WRITES:
            return _call_without_logging(op, named)
        if (key := (op, _describe(list(named.values())))) not in self._plain_writes:
            _call_without_logging(op, named)
            self._plain_writes.add(key)
        return named["self"]

    def _call(self, op: Any, named: Mapping[str, Any]) -> Any:
        if self._mode.shape_env is None:
            return _call_without_logging(op, named)
        if op in _RESHAPES and (layout := _plainly_reshaped(named["self"], named["size"])):
            # torch would match the sizes one by one, and guard each that differs.
            return self._make(_Result(named["self"].dtype, layout, True), named["self"])
        # Some of torch's shape rules in C++ would fix the sizes. These also exist in Python.
        with _torch.python_dispatcher(), contextlib.ExitStack() as stack:
            if op in _CONVOLUTIONS and not varies(shape_from_torch(_fixed_by_weight(named))):
                # torch would guard the thresholds by which it picks one of its own kernels.
                stack.enter_context(self._mode.shape_env.suppress_guards())
            return _call_without_logging(op, named)

    def _make(self, result: _Result, first: Any) -> Tensor:
        shape, strides = map(shape_to_torch, result.layout[:2])
        if result.is_view:
            return _torch.fake_view(
                first, result.dtype, shape, strides, to_torch(result.layout.offset)
            )
        return _torch.fake_like(self._mode, result.dtype, shape, strides)


def _plainly_reshaped(x: Tensor, sizes: Sequence[Any]) -> Layout | None:
    """The layout of a view of a contiguous tensor, if the sizes fit it in every call."""
    old, shape = Layout.of(x), tuple(map(from_torch, sizes))
    count = math.prod(old.shape)
    if not varies(count) or old.strides != contiguous_strides(old.shape):
        return None
    if shape.count(-1) == 1 and always(1, known := -math.prod(shape)) and divides(known, count):
        shape = tuple(count // known if size == -1 else size for size in shape)
    # A size such as `length - 1` needs a guard, which only the shortest length breaks.
    fits = math.prod(shape) == count and all(n >= (SMALLEST if varies(n) else 1) for n in shape)
    return old._replace(shape=shape, strides=contiguous_strides(shape)) if fits else None


def _fixed_by_weight(convolution: Mapping[str, Any]) -> tuple[int, ...]:
    """The sizes that a convolution checks. That its windows fit is guarded with its result."""
    return convolution["input"].shape[1], *convolution["weight"].shape


def _call_without_logging(op: Any, named: Mapping[str, Any]) -> Any:
    """torch would log a traceback for wrong shapes, as well as raising."""
    log = _torch.FAKE_TENSOR_LOG
    before, log.disabled = log.disabled, True
    try:
        return schemas.call(op, named)
    finally:
        log.disabled = before


@functools.cache
def _depends_only_on_layouts(op: Any) -> bool:
    is_known = op.namespace == "aten" or op in (fused_attention.FORWARD, fused_attention.BACKWARD)
    # `as_strided` also checks the size of the storage.
    return is_known and op is not aten.as_strided.default and not schemas.written(op)


def _has_lazy_sign(tensor: Tensor) -> bool:
    return tensor.is_neg() or tensor.is_conj()


def _describe(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.dtype, Layout.of(value), _has_lazy_sign(value)
    if isinstance(value, list | tuple):
        return tuple([_describe(item) for item in value])
    return type(value), from_torch(value)


def _plan(result: Any, arguments: list[Any]) -> Any:
    """How to make a result with the same layouts, or None if it is anything but plain."""
    parts = result if type(result) in (list, tuple) else [result]
    given = [x for a in arguments for x in (a if isinstance(a, list | tuple) else [a])]
    taken = {_torch.storage_id(x) for x in given if isinstance(x, Tensor)}
    first = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
    plans: list[_Result | None] = []
    for part in parts:
        if part is None and parts is result:
            plans.append(None)
            continue
        if not isinstance(part, Tensor) or part.layout != torch.strided or _has_lazy_sign(part):
            return None
        storage = _torch.storage_id(part)
        is_view = first is not None and storage == _torch.storage_id(first)
        nbytes = from_torch(part.numel()) * part.itemsize
        is_whole = from_torch(part.untyped_storage().nbytes()) == nbytes and storage not in taken
        if part is first or part.device.type != "cpu" or not (is_view or is_whole):
            return None
        taken.add(storage)
        plans.append(_Result(part.dtype, Layout.of(part), is_view))
    return type(result)(plans) if parts is result else plans[0]
