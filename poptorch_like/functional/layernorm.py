"""Other forms of `nn.LayerNorm`, with its weights."""

import enum
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from poptorch_like.apex.normalization import FusedLayerNorm
from poptorch_like.functional.checks import NoEffectWarning
from poptorch_like.functional.optimizers import Optimizers
from poptorch_like.functional.surgery import check_operable, operate
from poptorch_like.ops.autocast.casting import casting_disabled, casting_is_active
from poptorch_like.options.log import warn

Norm = TypeVar("Norm", bound=nn.Module)


class Precision(enum.StrEnum):
    FP32 = "fp32"
    AMP_FP16 = "amp_fp16"
    AMP_BF16 = "amp_bf16"


class LPLayerNorm(nn.LayerNorm):
    """Runs in `low_dtype` under a casting policy, and in `torch.autocast`'s dtype under that."""

    low_dtype = torch.float16

    def forward(self, input: Tensor) -> Tensor:
        device = input.device.type
        in_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        if not in_autocast and not casting_is_active():
            return super().forward(input)
        low = torch.get_autocast_dtype(device) if in_autocast else self.low_dtype
        with casting_disabled(), torch.autocast(device, enabled=False):
            weight, bias = (None if p is None else p.to(low) for p in (self.weight, self.bias))
            return functional.layer_norm(
                input.to(low), self.normalized_shape, weight, bias, self.eps
            )


def apply_fused_layernorm(model: nn.Module, optimizers: Optimizers = None) -> None:
    """Replace each `LayerNorm` by Apex's `FusedLayerNorm`."""

    def convert(old: nn.LayerNorm, _index: int) -> nn.Module:
        return _rebuilt(FusedLayerNorm, old)

    operate(model, {nn.LayerNorm: convert}, optimizers, wanted="LayerNorm")


def apply_low_precision_layernorm(
    model: nn.Module,
    *either: Any,
    precision: Precision | str | None = None,
    optimizers: Optimizers = None,
) -> nn.Module:
    """Let each `LayerNorm` run in `precision`, by default `"amp_fp16"`, while casting is active.

    By position, `precision` and `optimizers` may come in either order, as in Composer's releases.
    """
    precisions = [x for x in (precision, *either) if isinstance(x, str)]
    others = [x for x in (optimizers, *either) if x is not None and not isinstance(x, str)]
    if len(precisions) > 1 or len(others) > 1 or not isinstance(precision, str | None):
        raise TypeError("Pass one precision, as a string or a Precision, and optimizers once.")
    name = precisions[0] if precisions else Precision.AMP_FP16
    if name not in list(Precision):
        raise ValueError(f"precision must be one of {', '.join(Precision)}, got {name!r}.")
    check_operable(model)
    if name == Precision.FP32:
        warn("Nothing was changed: under fp32 no layer is cast.", NoEffectWarning)
        return model
    low = torch.float16 if name == Precision.AMP_FP16 else torch.bfloat16

    def convert(old: nn.LayerNorm, _index: int) -> nn.Module | None:
        if isinstance(old, LPLayerNorm) and old.low_dtype == low:
            return None
        new = old if isinstance(old, LPLayerNorm) else _rebuilt(LPLayerNorm, old)
        new.low_dtype = low
        return new

    operate(model, {nn.LayerNorm: convert}, others[0] if others else None, wanted="LayerNorm")
    return model


def _rebuilt(cls: type[Norm], old: nn.LayerNorm) -> Norm:
    new = cls(old.normalized_shape, old.eps, old.elementwise_affine)
    new.weight, new.bias = old.weight, old.bias
    return new
