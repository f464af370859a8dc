"""Helpers for users' tests."""

from typing import Any

import torch


def allclose(ref: Any, other: Any) -> bool:
    """`torch.allclose`, through nested tuples and lists."""
    if isinstance(ref, torch.Tensor):
        return isinstance(other, torch.Tensor) and torch.allclose(other, ref)
    if not isinstance(ref, tuple | list):
        raise AssertionError(f"allclose compares tensors, tuples and lists, got {type(ref)}")
    matches = isinstance(other, tuple | list) and len(ref) == len(other)
    return matches and all(map(allclose, ref, other))
