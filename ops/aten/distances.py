"""Distances between the rows of matrices."""

import math

import torch
from torch import Tensor

from poptorch_like.ops.registry import aten, decomposes


def _slope(difference: Tensor, distance: Tensor, p: float) -> Tensor:
    """The gradient of a p-norm by the vector that it measures. It is zero at a kink."""
    size, distance = difference.abs(), distance.unsqueeze(-1)
    if p == 0:
        return torch.zeros_like(difference)
    if p == math.inf:
        return difference.sign() * (size == distance)
    if p == 2:
        return torch.where(distance == 0, 0, difference / distance)
    return torch.where(size == 0, 0, difference.sign() * (size / distance) ** (p - 1))


@decomposes(aten._cdist_forward.default)
def cdist(a: Tensor, b: Tensor, p: float, _mode: int | None) -> Tensor:
    difference = a.unsqueeze(-2) - b.unsqueeze(-3)
    if difference.shape[-1] == 0:
        return difference.sum(-1)
    return torch.linalg.vector_norm(difference, p, dim=-1)


@decomposes(aten._cdist_backward.default)
def cdist_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distance: Tensor) -> Tensor:
    if grad.numel() == 0:
        return torch.zeros_like(a)
    return (grad.unsqueeze(-1) * _slope(a.unsqueeze(-2) - b.unsqueeze(-3), distance, p)).sum(-2)


@decomposes(aten._pdist_forward.default)
def pdist(x: Tensor, p: float) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return cdist(x[first, None], x[second, None], p, None).flatten()


@decomposes(aten._pdist_backward.default)
def pdist_backward(grad: Tensor, x: Tensor, p: float, distance: Tensor) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    pull = grad.unsqueeze(-1) * _slope(x[first] - x[second], distance, p)
    return torch.zeros_like(x).index_add(0, first, pull).index_add(0, second, -pull)
