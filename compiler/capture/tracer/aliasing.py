"""Describes how real tensors lie in memory, so that their fake tensors can lie alike."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from poptorch_like import _torch


class Alias(NamedTuple):
    """One of several tensors whose memory overlaps."""

    slot: str
    group: int
    """Equal for the tensors that overlap."""
    offset: int
    """In elements, from the start of the group's memory."""
    size: int
    """The elements in the group's memory."""


def special_strides(tensor: Tensor) -> tuple[int, ...] | None:
    """The tensor's strides, unless operators treat it as they would a new one of its shape."""
    # With one channel or one pixel, a tensor in channels-last format is contiguous too.
    if tensor.is_contiguous() and (tensor.dim() < 4 or tensor.stride(1) != 1):
        return None
    usual = torch.empty(tensor.shape, device="meta").stride()
    return None if tensor.stride() == usual or not tensor.numel() else tensor.stride()


def byte_range(tensor: Tensor) -> range:
    """The addresses from the tensor's first element to its last."""
    with _torch.no_function_modes():
        if not tensor.numel():
            return range(0)
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps)
        start = _torch.address(tensor)
        return range(start, start + span * tensor.itemsize)


def overlap(a: Tensor, b: Tensor) -> bool:
    first, second = byte_range(a), byte_range(b)
    return first.start < second.stop and second.start < first.stop


def find_aliases(tensors: Mapping[str, Tensor]) -> tuple[Alias, ...]:
    """Those of these tensors, by slot, that overlap another one of their dtype."""
    by_dtype: dict[torch.dtype, list[tuple[range, str]]] = defaultdict(list)
    with _torch.no_function_modes():
        for slot, tensor in tensors.items():
            if (addresses := byte_range(tensor)).start:
                by_dtype[tensor.dtype].append((addresses, slot))
    groups: list[dict[str, tuple[int, int]]] = []
    for dtype, members in by_dtype.items():
        start = stop = 0
        for addresses, slot in sorted(members, key=lambda member: member[0].start):
            if addresses.start >= stop:
                groups.append({})
                start = addresses.start
            stop = max(stop, addresses.stop)
            ends = addresses.start - start, addresses.stop - start
            groups[-1][slot] = ends[0] // dtype.itemsize, ends[1] // dtype.itemsize
    # Sorted by name, so that equal arrangements at other addresses give equal results.
    shared = sorted((group for group in groups if len(group) > 1), key=min)
    return tuple(
        Alias(slot, number, group[slot][0], max(stop for _, stop in group.values()))
        for number, group in enumerate(shared)
        for slot in sorted(group)
    )
