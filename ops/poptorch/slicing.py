"""Ops on parts of a tensor: slices whose start is data, and matmuls computed in parts."""

import functools

import torch
from torch import Tensor

from poptorch_like.ops.poptorch.arguments import misuse, note_portability, require_tensors
from poptorch_like.ops.registry import HALF_TYPES
from poptorch_like.options.enums import MatMulSerializationMode
from poptorch_like.options.group import checked, require


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    """`tensor[start : start + size : step]` on `dim`, for a `start` that is known at run time."""
    return tensor.index_select(dim, _positions("dynamic_slice", tensor, dim, start, size, step))


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """A copy of `input` in which `src` replaces `size` entries of `dim`, from `start`."""
    positions = _positions("dynamic_update", input, dim, start, size, 1)
    require_tensors("dynamic_update", src)
    if src.ndim != input.ndim:
        raise misuse(
            "dynamic_update's input and src must have the same dimensionality: "
            f"got {input.ndim} and {src.ndim}."
        )
    if src.dtype != input.dtype:
        raise misuse(
            "dynamic_update's input and src must have the same dtype: "
            f"got {input.dtype} and {src.dtype}."
        )
    shape = list(input.shape)
    shape[dim] = size
    if list(src.shape) != shape:
        raise misuse(f"dynamic_update's src must have the shape {shape}, got {list(src.shape)}.")
    return input.index_copy(dim, positions, src)


def _positions(name: str, tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    require_tensors(name, tensor, start)
    if start.numel() != 1 or start.is_floating_point():
        raise misuse(f"{name}'s start must hold one integer, got {start.dtype}{list(start.shape)}.")
    if not all(isinstance(number, int) for number in (dim, size, step)):
        raise misuse(f"{name}'s dim, size and step must be ints.", "Only start may be a tensor.")
    length = tensor.size(dim)
    if not 0 < size <= length:
        raise misuse(f"{name}'s size must be greater than zero and at most {length}, got {size}.")
    if step < 1:
        raise misuse(f"{name}'s step must be at least 1, got {step}.")
    if length % size:
        note_portability(
            f"{name}'s size {size} must be a factor of the slicing dimension, {length}.",
            "Pad the tensor to a multiple of the size.",
        )
    return start.reshape(()).long() + torch.arange(0, size, step, device=tensor.device)


def serializedMatMul(
    lhs: Tensor,
    rhs: Tensor,
    mode: MatMulSerializationMode,
    factor: int = 0,
    keep_precision: bool = False,
) -> Tensor:
    """`lhs @ rhs` as `factor` smaller matmuls. `keep_precision` adds half parts in float32."""
    checked("serializedMatMul's lhs", lhs, Tensor)
    checked("serializedMatMul's rhs", rhs, Tensor)
    checked("serializedMatMul's mode", mode, MatMulSerializationMode)
    checked("serializedMatMul's keep_precision", keep_precision, bool)
    require(checked("serializedMatMul's factor", factor, int) >= 0, "factor cannot be negative")
    if mode == MatMulSerializationMode.Disabled or factor <= 1:
        return lhs @ rhs
    if lhs.ndim == 1:
        product = serializedMatMul(lhs[None], rhs, mode, factor, keep_precision)
        return product.squeeze(-1 if rhs.ndim == 1 else -2)
    if rhs.ndim == 1:
        return serializedMatMul(lhs, rhs[:, None], mode, factor, keep_precision).squeeze(-1)

    def split(x: Tensor, dim: int) -> tuple[Tensor, ...]:
        if x.size(dim) % factor:
            raise misuse(
                f"serializedMatMul cannot split the {x.size(dim)} {mode.name} into {factor} parts.",
                "Choose a factor that divides them.",
            )
        return x.chunk(factor, dim)

    if mode == MatMulSerializationMode.InputChannels:
        return torch.cat([part @ rhs for part in split(lhs, -2)], -2)
    if mode == MatMulSerializationMode.OutputChannels:
        return torch.cat([lhs @ part for part in split(rhs, -1)], -1)
    parts = [a @ b for a, b in zip(split(lhs, -1), split(rhs, -2), strict=True)]
    dtype = parts[0].dtype
    if keep_precision and dtype in HALF_TYPES:
        parts = [part.float() for part in parts]
    return functools.reduce(torch.add, parts).to(dtype)
