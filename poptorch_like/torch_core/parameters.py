"""Freezing, initialising and converting a model's parameters. Do these before wrapping it."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from poptorch_like import _torch
from poptorch_like.torch_core.layers import apply_leaf, bn_types

Initializer = Callable[[Tensor], object]
M = TypeVar("M", bound=nn.Module)


def one_param(m: nn.Module) -> nn.Parameter:
    for parameter in m.parameters():
        return parameter
    raise ValueError(f"{type(m).__name__} has no parameters.")


def has_params(m: nn.Module) -> bool:
    return next(m.parameters(), None) is not None


def trainable_params(m: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in m.parameters() if parameter.requires_grad]


def requires_grad(m: nn.Module, b: bool | None = None) -> bool | None:
    """The first parameter's flag, if there is one. With `b`, sets every parameter's instead."""
    if b is None:
        return next((parameter.requires_grad for parameter in m.parameters()), None)
    m.requires_grad_(b)
    return None


def set_bn_eval(m: nn.Module) -> None:
    """Put the frozen batch norms below `m` in eval mode."""
    for child in m.children():
        if isinstance(child, bn_types) and requires_grad(child) is False:
            child.eval()
        set_bn_eval(child)


def bn2float(module: M) -> M:
    """Every batch norm, back to float32."""
    for layer in module.modules():
        if isinstance(layer, _torch.BatchNorm):
            layer.float()
    return module


def model2half(model: M) -> M:
    """To float16, except for the batch norms. It casts no input and scales no loss."""
    return bn2float(model.half())


@torch.no_grad()
def init_default(m: M, func: Initializer | None = nn.init.kaiming_normal_) -> M:
    """`func` on the weight and zero in the bias, where there are such."""
    if func is not None:
        if isinstance(weight := getattr(m, "weight", None), Tensor):
            func(weight)
        if isinstance(bias := getattr(m, "bias", None), Tensor):
            bias.zero_()
    return m


def cond_init(m: nn.Module, init_func: Initializer | None) -> None:
    """`init_default`, unless `m` is a batch norm or frozen."""
    if not isinstance(m, bn_types) and requires_grad(m):
        init_default(m, init_func)


def apply_init(m: nn.Module, init_func: Initializer | None) -> None:
    apply_leaf(m, lambda layer: cond_init(layer, init_func))
