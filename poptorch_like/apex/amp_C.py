"""The functions of Apex's extension with which programs unscale and clip gradients.

They compute in float32 or wider, and set `noop_flag` to 1 if an input is not finite.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from poptorch_like.ops.registry import compute_type

Lists = Sequence[Sequence[Tensor]]


def _widened(x: Tensor) -> Tensor:
    return x.to(compute_type(x.dtype))


def _check(noop_flag: Tensor, x: Tensor) -> None:
    noop_flag.masked_fill_(~x.isfinite().all().to(noop_flag.device), 1)


@torch.no_grad()
def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: float | Tensor
) -> None:
    """`out = x * scale`, for lists of `x` and `out`."""
    for x, out in zip(*tensor_lists, strict=True):
        _check(noop_flag, x)
        out.copy_(_widened(x) * float(scale))


@torch.no_grad()
def multi_tensor_axpby(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, a: float, b: float, arg_to_check: int
) -> None:
    """`out = a * x + b * y`, for lists of these three. It checks `x` (0), `y` (1) or both (-1)."""
    for x, y, out in zip(*tensor_lists, strict=True):
        for checked in {0: [x], 1: [y], -1: [x, y]}[arg_to_check]:
            _check(noop_flag, checked)
        out.copy_(a * _widened(x) + b * _widened(y))


@torch.no_grad()
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """The norm of all of one list, of shape `[1]`, and each tensor's if `per_tensor` is set."""
    (tensors,) = tensor_lists
    norms = torch.stack([torch.linalg.vector_norm(_widened(x)).float() for x in tensors])
    _check(noop_flag, norms)
    return torch.linalg.vector_norm(norms).reshape(1), norms if per_tensor else norms[:0]
