"""Apex's tools for doing mixed precision by hand."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from poptorch_like.apex.fp16_utils.optimizer import FP16_Optimizer
from poptorch_like.apex.half_models import cast_batch, convert, convert_module, is_affine_batch_norm
from poptorch_like.optim import scaler

__all__ = [
    "BN_convert_float",
    "DynamicLossScaler",
    "FP16Model",
    "FP16_Optimizer",
    "LossScaler",
    "clip_grad_norm",
    "convert_module",
    "convert_network",
    "master_params_to_model_params",
    "model_grads_to_master_grads",
    "network_to_half",
    "prep_param_lists",
    "to_python_float",
    "tofp16",
]

clip_grad_norm = nn.utils.clip_grad_norm_


def to_python_float(t: Any) -> Any:
    """The number in a tensor of one element, or the first item of a sequence."""
    return t.item() if hasattr(t, "item") else t[0]


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Convert all but the affine batch norms, in place."""
    convert(network, dtype, spare_batch_norm=True)
    return network


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Convert the affine batch norms to float32, in place."""
    for layer in filter(is_affine_batch_norm, module.modules()):
        layer.float()
    return module


class FP16Model(nn.Module):
    """`network` in float16, but for its affine batch norms, with its inputs cast to match."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.network(*cast_batch(args, torch.float16), **cast_batch(kwargs, torch.float16))


class _ToHalf(nn.Module):
    def forward(self, x: Any) -> Any:
        return cast_batch(x, torch.float16)


tofp16 = _ToHalf
"""A layer that casts its input to float16."""


def network_to_half(network: nn.Module) -> nn.Module:
    """As `FP16Model`, for one input. `network` is entry 1 of the result."""
    return nn.Sequential(_ToHalf(), convert_network(network, torch.float16))


def prep_param_lists(
    model: nn.Module, flat_master: bool = False
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The trainable parameters, and float32 copies of them: one each, or one flat one."""
    weights = [p for p in model.parameters() if p.requires_grad]
    copies = [p.detach().to(torch.float32, copy=True) for p in weights]
    if flat_master:
        copies = [torch.cat([copy.flatten() for copy in copies])]
    return weights, [nn.Parameter(copy) for copy in copies]


def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Overwrite the masters' gradients with the model's."""
    if flat_master:
        grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in model_params)
        master_params[0].grad = torch.cat([grad.float().flatten() for grad in grads])
        return
    for weight, master in zip(model_params, master_params, strict=True):
        master.grad = None if weight.grad is None else weight.grad.to(master.dtype, copy=True)


@torch.no_grad()
def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Overwrite the model's parameters with the masters, rounded."""
    if flat_master:
        master_params = master_params[0].split([p.numel() for p in model_params])
    for weight, master in zip(model_params, master_params, strict=True):
        weight.copy_(master.view_as(weight))


class _ApexNames(scaler.LossScaler):
    @property
    def loss_scale(self) -> float:
        return self.scale

    cur_scale = loss_scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return self.overflows(p.grad for p in params if p.grad is not None)

    def update_scale(self, overflow: bool) -> None:
        self.update(overflow)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        (loss.float() * self.scale).backward(retain_graph=retain_graph)


class LossScaler(_ApexNames):
    """A static scale."""

    def __init__(self, scale: float = 1) -> None:
        super().__init__(scale, dynamic=False)


class DynamicLossScaler(_ApexNames):
    """A scale that moves by `scale_factor`, between 1 and no ceiling."""

    def __init__(
        self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000
    ) -> None:
        super().__init__(
            init_scale,
            growth=scale_factor,
            backoff=1 / scale_factor,
            interval=scale_window,
            min_scale=1.0,
            max_scale=math.inf,
        )
