"""The update rules of Apex's fused optimizers and LARC, in the form of those in `updates`.

`step` counts the parameter group's updates from 1. It is a 0-d float64 tensor, also eagerly.
"""

from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.optim import updates
from poptorch_like.ops.optim.updates import Number, State

NO_NORM_YET = -1.0
"""NovoGrad's running norm before a tensor's first gradient."""


def norm(x: Tensor) -> Tensor:
    return x.square().sum().sqrt()


def adam(
    weight: Tensor, grad: Tensor, state: State, *, step: Tensor, **hyper: Any
) -> tuple[Tensor, State]:
    """Adam or AdamW, on `master_weight` if the state has one."""
    if "master_weight" in state:
        weight = _master_of(weight, state["master_weight"])
    new, moved = updates.adam(weight, grad, state | {"step": step - 1}, maximize=False, **hyper)
    return new, moved | {"master_weight": new}


def _master_of(weight: Tensor, master: Tensor) -> Tensor:
    """`master` where it rounds to the weight. Elsewhere the weight is new, or has been loaded."""
    as_half, as_bfloat = (master.to(t).to(weight.dtype) for t in (torch.float16, torch.bfloat16))
    return torch.where((as_half == weight) | (as_bfloat == weight), master, weight)


def lamb(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    step: Tensor,
    grads_norm: Tensor,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    weight_decay: Number,
    max_grad_norm: Number,
    bias_correction: bool,
    grad_averaging: bool,
    decoupled: bool,
    use_nvlamb: bool,
) -> tuple[Tensor, State]:
    """Adam's step on clipped gradients. With weight decay, it is scaled to the weight's norm."""
    grad = grad / (grads_norm / max_grad_norm).clamp(min=1.0)
    decay = weight_decay * weight
    grad, state = grad if decoupled else grad + decay, state | {"step": step - 1}
    direction, moved = updates.adam_direction(
        grad, state, beta1, beta2, eps, bias_correction, grad_averaging
    )
    direction = direction + decay if decoupled else direction
    weight_norm, length = norm(weight), norm(direction)
    adapts = (weight_norm != 0) & (length != 0)
    adapts = adapts if use_nvlamb else adapts & (weight_decay != 0)
    return weight - lr * torch.where(adapts, weight_norm / length, 1.0) * direction, moved


def lamb_on_master(
    weight: Tensor, grad: Tensor, state: State, **hyper: Any
) -> tuple[Tensor, State]:
    """`lamb` on the state's `master_weight`."""
    new, moved = lamb(_master_of(weight, state["master_weight"]), grad, state, **hyper)
    return new, moved | {"master_weight": new}


def novograd(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    step: Tensor,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    weight_decay: Number,
    bias_correction: bool,
    grad_averaging: bool,
    reg_inside_moment: bool,
    max_norm: bool,
) -> tuple[Tensor, State]:
    """Adam with one second moment for a whole tensor: a running norm of its gradients."""
    now = grad.abs().amax() if max_norm and grad.numel() else norm(grad)
    past = torch.where(state["exp_avg_sq"] == NO_NORM_YET, now, state["exp_avg_sq"])
    if max_norm:
        running = beta2 * past + (1 - beta2) * now
    else:
        running = (beta2 * past * past + (1 - beta2) * now * now).sqrt()
    first, second = (1 - beta1**step, 1 - beta2**step) if bias_correction else (1.0, 1.0)
    divisor, decay = running / second**0.5 + eps, weight_decay * weight
    grad = grad / divisor + decay if reg_inside_moment else grad
    mean = beta1 * state["exp_avg"] + ((1 - beta1) * grad if grad_averaging else grad)
    direction = mean / first if reg_inside_moment else mean / (first * divisor) + decay
    return weight - lr * direction, {"exp_avg": mean, "exp_avg_sq": running}


def sgd_then_decay(
    weight: Tensor, grad: Tensor, state: State, *, lr: Number, weight_decay: Number, **hyper: Any
) -> tuple[Tensor, State]:
    """SGD whose velocity does not see the weight decay."""
    return updates.sgd(weight * (1 - lr * weight_decay), grad, state, lr=lr, **hyper)


def adagrad(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    eps: Number,
    weight_decay: Number,
    decoupled: bool,
) -> tuple[Tensor, State]:
    decay = weight_decay * weight
    grad = grad if decoupled else grad + decay
    total = state["sum"] + grad * grad
    direction = grad / (total.sqrt() + eps)
    return weight - lr * (direction + decay if decoupled else direction), {"sum": total}


def larc(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    trust: Number,
    trust_eps: Number,
    trust_decay: Number,
    clip: bool,
) -> tuple[Tensor, State]:
    """The decayed *gradient*, scaled to `trust` times the weight's length."""
    size, length = norm(weight), norm(grad)
    rate = trust * size / (length + trust_decay * size + trust_eps)
    rate = (rate / lr).clamp(max=1.0) if clip else rate
    return torch.where((size != 0) & (length != 0), rate * (grad + trust_decay * weight), grad), {}
