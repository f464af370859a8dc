"""Lets the decomposition of a backward operator be derived from that of the forward one."""

from collections.abc import Callable

import torch
from torch import Tensor


def pullback(function: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The gradients of `inputs`, given that of `function(*inputs)`.

    The forward pass that this repeats is free, since equal nodes merge.
    """
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, grad, materialize_grads=True)
