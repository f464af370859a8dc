"""Apex's norms, on torch's own. `memory_efficient` is accepted and changes no result."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from poptorch_like.ops.registry import compute_type

Shape = int | Sequence[int]


def _size(shape: Shape) -> torch.Size:
    return torch.Size(shape if isinstance(shape, Sequence) else (shape,))


def _normalize(
    norm: Callable[..., Tensor],
    x: Tensor,
    shape: Shape,
    affine: Sequence[Tensor | None],
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    """`norm` in float32 or wider, whatever its operands are, and rounded once to `dtype`."""
    if not x.is_floating_point():
        raise TypeError(f"A norm needs a floating-point input, got {x.dtype}. Use input.float().")
    wide = compute_type(torch.promote_types(x.dtype, dtype))
    terms = (None if term is None else term.to(wide) for term in affine)
    return norm(x.to(wide), _size(shape), *terms, eps=eps).to(dtype)


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _normalize(functional.layer_norm, input, normalized_shape, (), eps, input.dtype)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    affine = weight, bias
    return _normalize(functional.layer_norm, input, normalized_shape, affine, eps, input.dtype)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _normalize(functional.rms_norm, input, normalized_shape, (), eps, input.dtype)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return _normalize(functional.rms_norm, input, normalized_shape, [weight], eps, input.dtype)


class _FusedNorm(nn.Module):
    weight: Tensor

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = _size(normalized_shape), eps
        self.elementwise_affine, self.memory_efficient = elementwise_affine, memory_efficient
        for name in self._initial_values():
            term = nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, term)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            for name, value in self._initial_values().items():
                nn.init.constant_(getattr(self, name), value)

    def extra_repr(self) -> str:
        shape = tuple(self.normalized_shape)
        return f"{shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"

    def _initial_values(self) -> dict[str, float]:
        return {"weight": 1.0}

    def _result_type(self, x: Tensor) -> torch.dtype:
        return x.dtype


class FusedLayerNorm(_FusedNorm):
    """`nn.LayerNorm`, with float32 statistics and an output of the input's dtype."""

    bias: Tensor

    def forward(self, input: Tensor) -> Tensor:
        affine, dtype = (self.weight, self.bias), self._result_type(input)
        return _normalize(
            functional.layer_norm, input, self.normalized_shape, affine, self.eps, dtype
        )

    def _initial_values(self) -> dict[str, float]:
        return {"weight": 1.0, "bias": 0.0}


class FusedRMSNorm(_FusedNorm):
    """`nn.RMSNorm`, with float32 statistics and an output of the input's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        dtype = self._result_type(input)
        return _normalize(
            functional.rms_norm, input, self.normalized_shape, [self.weight], self.eps, dtype
        )


class _MixedNorm(_FusedNorm):
    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        elementwise_affine: bool | None = None,
    ) -> None:
        if elementwise_affine is not None:
            message = f"{type(self).__name__} is always affine: leave out elementwise_affine."
            if not elementwise_affine:
                raise RuntimeError(message)
            warnings.warn(message, stacklevel=2)
        super().__init__(normalized_shape, eps, True, memory_efficient)

    def _result_type(self, x: Tensor) -> torch.dtype:
        return self.weight.dtype


class MixedFusedLayerNorm(_MixedNorm, FusedLayerNorm):
    """`FusedLayerNorm`, with an output of the weight's dtype."""


class MixedFusedRMSNorm(_MixedNorm, FusedRMSNorm):
    """`FusedRMSNorm`, with an output of the weight's dtype."""
