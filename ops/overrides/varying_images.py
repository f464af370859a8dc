"""Resizing and padding of images whose height or width is symbolic.

For fixed sizes the operators read tables of positions. Here the program computes the positions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from poptorch_like.ops.aten.padding import SOURCES
from poptorch_like.ops.aten.resizing import METHODS, Axis
from poptorch_like.ops.aten.taps import Taps
from poptorch_like.ops.registry import compute_type, overrides

_OPERATORS = {
    "nearest": "upsample_nearest",
    "nearest-exact": "_upsample_nearest_exact",
    **{mode: f"upsample_{mode}" for mode in ("linear", "bilinear", "trilinear", "bicubic")},
}
_FINEST_FACTOR = 1024
"""A multiple of its inverse times a size is exact in floating point."""
_FEW_WINDOWS = 16
"""Each window of adaptive pooling reads the whole axis, so more of them need a fixed size."""


def is_symbolic(*sizes: Any) -> bool:
    return any(type(n) is torch.SymInt for n in sizes)


def _for_each(value: Any, rank: int) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value] * rank


def _stored_like(y: Tensor, x: Tensor) -> Tensor:
    """`y` in the dtype and the memory format that torch gives it."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    is_last = x.ndim in formats and not x.is_contiguous() and x.stride(1) == 1
    memory_format = formats[x.ndim] if is_last else torch.contiguous_format
    return y.to(x.dtype).contiguous(memory_format=memory_format)


def _scaled(size: int, factor: Any) -> int | None:
    """`floor(size * factor)`, or None if it follows no formula of ours."""
    if type(factor) not in (int, float) or factor <= 0:
        return None
    numerator, denominator = factor.as_integer_ratio()
    count: int = size * numerator // denominator
    # torch drops a factor that leaves a small size as it is, or doubles it.
    is_dropped = denominator > 1 and factor > 1 and count in (size, 2 * size)
    return None if denominator > _FINEST_FACTOR or is_dropped else count


@overrides(functional.interpolate)
def interpolate(function: Callable[..., Tensor], x: Tensor, **options: Any) -> Tensor:
    sizes, rank, corners = x.shape[2:], x.ndim - 2, options["align_corners"]
    counts, factors = (_for_each(options[name], rank) for name in ("size", "scale_factor"))
    method = METHODS.get(f"{_OPERATORS.get(options['mode'])}{rank}d")
    is_covered = (
        is_symbolic(*x.shape, *counts)
        and x.is_floating_point()
        and len(counts) == len(factors) == rank
        and (options["size"] is None) != (options["scale_factor"] is None)
        and (options["size"] is None or not options["recompute_scale_factor"])
        and (corners is None or "nearest" not in options["mode"])
        and not options["antialias"]
    )
    if is_covered and options["size"] is None:
        counts = list(map(_scaled, sizes, factors))
    if not (is_covered and method and all(_is_count(n) for n in (*counts, *sizes))):
        return function(x, **options)
    y = x.to(compute_type(x.dtype))
    for dim, (size, count, factor) in enumerate(zip(sizes, counts, factors, strict=True), start=2):
        factor = None if options["recompute_scale_factor"] else factor
        if "nearest" in options["mode"] and factor in (2, 4, 8):
            y = y.repeat_interleave(int(factor), dim)
        else:
            y = _applied(method(Axis(size, count, y.dtype, bool(corners), factor)), y, dim)
    return _stored_like(y, x)


def _is_count(value: Any) -> bool:
    return type(value) in (int, torch.SymInt) and bool(value > 0)


def _applied(taps: Taps, x: Tensor, dim: int) -> Tensor:
    terms = [x.index_select(dim, positions) for positions in taps.positions.unbind(1)]
    if len(terms) == 1:
        return terms[0]
    weights = taps.weights.view(*taps.weights.shape, *[1] * (x.ndim - dim - 1)).unbind(1)
    # A tap without weight must not turn an infinity into NaN.
    terms = [term.where(w != 0, 0) * w for term, w in zip(terms, weights, strict=True)]
    return sum(terms[1:], terms[0])


def _adaptive_avg_pool(rank: int, pool: Callable[..., Tensor]) -> None:
    @overrides(pool)
    def averaged(function: Callable[..., Tensor], input: Tensor, output_size: Any) -> Tensor:
        counts = _for_each(output_size, rank)
        is_covered = (
            is_symbolic(*input.shape)
            and input.is_floating_point()
            and input.ndim - rank in (1, 2)
            and len(counts) == rank
            and all(n is None or (type(n) is int and 0 < n <= _FEW_WINDOWS) for n in counts)
            and input.numel() > 0
        )
        if not is_covered:
            return function(input, output_size)
        y = input.to(compute_type(input.dtype))
        for dim, count in enumerate(counts, start=input.ndim - rank):
            y = y if count is None else _window_means(y.movedim(dim, -1), count).movedim(-1, dim)
        return _stored_like(y, input)


def _window_means(x: Tensor, count: int) -> Tensor:
    if count == 1:
        return x.mean(-1, keepdim=True)
    size, results = x.shape[-1], torch.arange(count)[:, None]
    first, end = results * size // count, ((results + 1) * size + count - 1) // count
    is_inside = (first <= torch.arange(size)) & (torch.arange(size) < end)
    return x.unsqueeze(-2).where(is_inside, 0).sum(-1) / (end - first)[:, 0]


for _rank in (1, 2, 3):
    _adaptive_avg_pool(_rank, getattr(functional, f"adaptive_avg_pool{_rank}d"))


@overrides(functional.pad)
def pad(function: Callable[..., Tensor], x: Tensor, pad: Sequence[int], **options: Any) -> Tensor:
    rank, mode = len(pad) // 2, options["mode"]
    is_covered = (
        mode in SOURCES
        and is_symbolic(*x.shape)
        and not options["value"]
        and len(pad) in (2, 4, 6)
        and x.ndim - rank in (1, 2)
        and all(amount >= 0 for amount in pad)
        and (mode == "replicate" or all(n < x.shape[-1 - i // 2] for i, n in enumerate(pad)))
    )
    if not is_covered:
        return function(x, pad, **options)
    y = x
    for i in range(rank):
        dim, (before, after) = x.ndim - 1 - i, pad[2 * i : 2 * i + 2]
        positions = torch.arange(-before, x.shape[dim] + after)
        y = y.index_select(dim, SOURCES[mode](positions, x.shape[dim] - 1))
    return _stored_like(y, x)
