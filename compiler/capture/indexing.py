"""Traces indexing that depends on tensors' values: dynamic slices, and masks of a known count."""

import collections
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from poptorch_like import _torch
from poptorch_like.compiler.capture.python.parameters import Weights
from poptorch_like.compiler.capture.tracer.graph import call_of
from poptorch_like.compiler.capture.tracer.recorder import Recorder, map_tensors
from poptorch_like.ops.ir.symints import depends_on_data
from poptorch_like.ops.registry import OVERRIDES, aten
from poptorch_like.options.errors import Error

_SIGNS = {aten.add: 1, aten.sub: -1}
_KEEP_VALUE = {aten.view, aten.squeeze, aten.unsqueeze, aten.clone, aten.detach, aten.alias}
_DEPTH = 8
"""How far back two bounds are compared."""


class FixedMasks:
    """Traces `x[mask]` where no input or parameter leads to the mask, so its count is known.

    A buffer's count stays fixed until a run finds that it has changed.
    """

    def __init__(self, recorder: Recorder, weights: Weights) -> None:
        self._recorder, self._weights = recorder, weights

    def indices(self, mask: Any, sizes: torch.Size) -> tuple[Tensor, ...] | None:
        """What a fixed mask over leading axes of `sizes` selects: indices for each of its axes."""
        if isinstance(mask, np.ndarray) and mask.dtype == bool:
            mask = torch.tensor(mask)
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or _torch.is_wrapper(mask):
            return None
        if not mask.ndim or mask.shape != sizes[: mask.ndim]:
            return None
        if (value := self._weights.value_from_buffers(mask)) is None:
            return None
        is_constant = not self._recorder.node(mask).meta["varies"]
        with _torch.real_tensors():
            count = int(value.sum())
            if is_constant:
                return tuple(index.clone() for index in value.nonzero(as_tuple=True))
        if self._recorder.size_of:
            self._recorder.size_of(mask.sum(), bound=mask.numel(), likely=count)
        return mask.nonzero(as_tuple=True)

    def masked_select(self, function: Callable[..., Any], input: Tensor, mask: Tensor) -> Any:
        x, wide = torch.broadcast_tensors(input, mask)
        indices = self.indices(wide, x.shape)
        return function(input, mask) if indices is None else x[indices]


@dataclass
class _Window:
    base: Tensor
    key: tuple[Any, ...]
    copy: Tensor
    base_version: int
    copy_version: int = 0


class DynamicSlices:
    """Traces `x[i]` and `x[i : i + 4]` for a tensor `i`, whose value is known only at run time.

    Each is a gathered copy. To behave as a view, the copy is written back when it changes, and
    gathered again when its base does.
    """

    def __init__(self, recorder: Recorder, weights: Weights) -> None:
        self._recorder, self._to_fake = recorder, weights.to_fake
        self._masks = FixedMasks(recorder, weights)
        self._windows: list[_Window] = []
        self._settled = 0
        self.overrides: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys((Tensor.__getitem__, Tensor.__setitem__), self._subscript),
            **dict.fromkeys((Tensor.narrow, torch.narrow), self._narrow),
            **dict.fromkeys((Tensor.select, _torch.select), self._select),
            **dict.fromkeys((Tensor.masked_select, torch.masked_select), self._masks.masked_select),
        }

    def settle(self) -> None:
        """Pass on the writes since the last call, from copies to bases and back down."""
        memory = self._recorder.memory
        if not self._windows or len(memory.written) == self._settled:
            return
        for window in reversed(self._windows):
            if memory.version(window.copy) != window.copy_version:
                unchanged = memory.version(window.base) == window.base_version
                window.base[window.key] = window.copy
                window.base_version += unchanged
        for window in self._windows:
            if memory.version(window.base) != window.base_version:
                window.copy.copy_(window.base[window.key])
            window.base_version = memory.version(window.base)
            window.copy_version = memory.version(window.copy)
        self._settled = len(memory.written)

    def _subscript(self, function: Callable[..., Any], x: Tensor, key: Any, *value: Any) -> Any:
        parts = list(key) if isinstance(key, tuple) else [key]
        widths = [_axes_taken(part) for part in parts]
        axis, base, selections = 0, x, {}
        for i, part in enumerate(parts):
            if part is Ellipsis:
                axis = x.dim() - sum(widths[i:])
            elif isinstance(part, slice) and (self._varies(part.start) or self._varies(part.stop)):
                step = 1 if part.step is None else part.step
                if step <= 0:
                    raise ValueError(f"The step of a slice must be greater than zero, got {step}.")
                x = self._range(x, axis, part.start, self._length(part), step)
                parts[i] = slice(None)
            elif widths[i] and self._varies(part) and part.dim() == 0:
                x, parts[i] = self._window(x, axis, part.reshape(1)), 0
            elif not value and (indices := self._masks.indices(part, x.shape[axis:])):
                selections[i] = indices
            axis += widths[i]
        if selections or x is not base:
            key = tuple(each for i, part in enumerate(parts) for each in selections.get(i, [part]))
        return OVERRIDES.get(function, operator.call)(function, x, key, *value)

    def _narrow(
        self, function: Callable[..., Any], input: Tensor, dim: int, start: Any, length: Any
    ) -> Any:
        if not self._varies(start):
            return function(input, dim, start, length)
        start = torch.where(start < -input.shape[dim], input.shape[dim], start)
        start = torch.where(start < 0, start + input.shape[dim], start)
        return self._range(input, dim % input.dim(), start, int(length), 1)

    def _select(self, function: Callable[..., Any], input: Tensor, dim: int, index: Any) -> Any:
        if not self._varies(index):
            return function(input, dim, index)
        return function(self._window(input, dim % input.dim(), index.reshape(1)), dim, 0)

    def _range(self, x: Tensor, axis: int, start: Tensor, length: int, step: int) -> Tensor:
        start = self._to_fake(start).reshape(()).long()
        # In Python, `x[-2:2]` does not wrap round. It would be shorter, so it is out of range.
        start = torch.where((start < 0) & (start + length >= 0), x.shape[axis], start)
        return self._window(x, axis, start + torch.arange(0, length, step))

    def _window(self, x: Tensor, axis: int, indices: Tensor) -> Tensor:
        key: tuple[Any, ...] = (*[slice(None)] * axis, indices.to(torch.int64, copy=True))
        self._windows.append(_Window(x, key, x[key], self._recorder.memory.version(x)))
        return self._windows[-1].copy

    def _varies(self, index: Any) -> bool:
        if not isinstance(index, Tensor) or index.is_floating_point():
            return False
        if depends_on_data(*index.shape) or index.numel() != 1 or _torch.is_wrapper(index):
            return False
        return bool(self._recorder.node(self._to_fake(index)).meta["varies"])

    def _length(self, bounds: slice) -> int:
        for bound in filter(self._varies, (bounds.start, bounds.stop)):
            # Python cuts a slice short at the end, as a static compilation then does.
            self._recorder.require_no_symbols(self._recorder.node(self._to_fake(bound)))
        if self._varies(bounds.start) and self._varies(bounds.stop):
            terms: dict[Hashable, Any] = collections.defaultdict(int)
            for bound, sign in ((bounds.stop, 1), (bounds.start, -1)):
                self._add_terms(self._recorder.node(self._to_fake(bound)), sign, terms)
            length = terms.pop(None, 0)
            if length > 0 and not any(terms.values()):
                return int(length)
        raise Error(
            "The length of this slice depends on a tensor's value.",
            self._recorder.origin().source,
            "Write it as x[i : i + n] with a positive Python int n, or select with a mask.",
        )

    def _add_terms(self, value: Any, factor: Any, terms: dict[Hashable, Any]) -> None:
        """Add `factor` times `value` to a sum of unknowns, in which None stands for 1."""
        pending = [(value, factor)]
        while pending:
            value, factor = pending.pop()
            if isinstance(value, fx.Node) and not value.meta["varies"]:
                value = self._recorder.constant_value(value).item()
            if not isinstance(value, fx.Node):
                terms[None] += factor * value
                continue
            op, args = getattr(value.target, "overloadpacket", None), call_of(value)[1]
            if op in _SIGNS:
                pending += [(args[0], factor), (args[1], factor * _SIGNS[op] * args[2])]
            elif op is aten.mul and isinstance(args[1], int):
                pending.append((args[0], factor * args[1]))
            elif op in _KEEP_VALUE:
                pending.append((args[0], factor))
            else:
                terms[_spelling(value, _DEPTH)] += factor


def _spelling(node: fx.Node, depth: int) -> str:
    """Equal for two nodes that compute the same, as `starts[0]` written twice does."""
    if depth == 0 or node.op != "call_function" or "rng_stream" in node.meta:
        return node.name
    _, inputs = call_of(node)
    return f"{node.target}{map_tensors(lambda n: _spelling(n, depth - 1), inputs, fx.Node)}"


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    if isinstance(part, np.ndarray) and part.dtype == bool:
        return part.ndim
    is_mask = isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8)
    return part.dim() if is_mask else 1
