"""The update rules of the optimizers that only `torch.optim` has. See `updates` for their form."""

import math

import torch
from torch import Tensor

from poptorch_like.ops.optim.updates import Number, State, adam_moments, descent


def _decayed(
    weight: Tensor, grad: Tensor, lr: Number, decay: Number, decoupled: bool, maximize: bool
) -> tuple[Tensor, Tensor]:
    """The weight and the gradient, with the decay in one of them."""
    if decoupled and decay is not None:
        return weight * (1 - lr * decay), descent(grad, weight, None, maximize)
    return weight, descent(grad, weight, decay, maximize)


def _root_mean_square(x: Tensor) -> Tensor:
    return (x * x).sum().double().sqrt() / math.sqrt(max(x.numel(), 1))


def adagrad(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    lr_decay: Number,
    eps: Number,
    maximize: bool,
    weight_decay: Number = None,
) -> tuple[Tensor, State]:
    grad = descent(grad, weight, weight_decay, maximize)
    total = state["sum"] + grad * grad
    rate = lr / (1 + state["step"].double() * lr_decay)
    return weight - rate * grad / (total.sqrt() + eps), {"step": state["step"] + 1, "sum": total}


def sparse_adam(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    maximize: bool,
) -> tuple[Tensor, State]:
    """It is given the rows that have a gradient. Unlike Adam, it corrects the bias after `eps`."""
    moved = adam_moments(descent(grad, weight, None, maximize), state, beta1, beta2)
    rate = lr * (1 - beta2 ** moved["step"]).sqrt() / (1 - beta1 ** moved["step"])
    return weight - rate * moved["exp_avg"] / (moved["exp_avg_sq"].sqrt() + eps), moved


def adadelta(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    rho: Number,
    eps: Number,
    maximize: bool,
    weight_decay: Number = None,
) -> tuple[Tensor, State]:
    grad = descent(grad, weight, weight_decay, maximize)
    square = rho * state["square_avg"] + (1 - rho) * (grad * grad)
    delta = (state["acc_delta"] + eps).sqrt() / (square + eps).sqrt() * grad
    deltas = rho * state["acc_delta"] + (1 - rho) * (delta * delta)
    moved = {"step": state["step"] + 1, "square_avg": square, "acc_delta": deltas}
    return weight - lr * delta, moved


def adamax(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    maximize: bool,
    weight_decay: Number = None,
) -> tuple[Tensor, State]:
    grad, step = descent(grad, weight, weight_decay, maximize), state["step"] + 1
    mean = beta1 * state["exp_avg"] + (1 - beta1) * grad
    peak = torch.maximum(beta2 * state["exp_inf"], grad.abs() + eps)
    rate = lr / (1 - beta1 ** step.double())
    return weight - rate * mean / peak, {"step": step, "exp_avg": mean, "exp_inf": peak}


def nadam(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    momentum_decay: Number,
    maximize: bool,
    decoupled: bool,
    weight_decay: Number = None,
) -> tuple[Tensor, State]:
    weight, grad = _decayed(weight, grad, lr, weight_decay, decoupled, maximize)
    moved = adam_moments(grad, state, beta1, beta2)
    step = moved["step"].double()
    mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (t * momentum_decay)) for t in (step, step + 1))
    # torch goes on with the product as it is stored.
    moved["mu_product"] = state["mu_product"] * mu.to(state["mu_product"].dtype)
    product = moved["mu_product"].double()
    of_grad, of_mean = lr * (1 - mu) / (1 - product), lr * next_mu / (1 - product * next_mu)
    spread = moved["exp_avg_sq"].sqrt() * (1 - beta2**step).rsqrt() + eps
    return weight - (of_grad * grad + of_mean * moved["exp_avg"]) / spread, moved


def radam(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    maximize: bool,
    decoupled: bool,
    weight_decay: Number = None,
) -> tuple[Tensor, State]:
    """Momentum alone until the variance rests on enough samples, and then a damped Adam."""
    weight, grad = _decayed(weight, grad, lr, weight_decay, decoupled, maximize)
    moved = adam_moments(grad, state, beta1, beta2)
    step = moved["step"].double()
    filled, most = 1 - beta2**step, 2 / (1 - beta2) - 1
    samples = most - 2 * step * beta2**step / filled
    damping = (samples - 4) * (samples - 2) * most / ((most - 4) * (most - 2) * samples)
    adaptive = (damping * filled).sqrt() / (moved["exp_avg_sq"].sqrt() + eps)
    rate = lr / (1 - beta1**step)
    return weight - rate * moved["exp_avg"] * torch.where(samples > 5, adaptive, 1.0), moved


def asgd(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    lambd: Number,
    alpha: Number,
    t0: Number,
    maximize: bool,
    weight_decay: Number = None,
) -> tuple[Tensor, State]:
    """Each update takes the rate `eta` that the one before it has left. The first takes `lr`."""
    grad, step = descent(grad, weight, weight_decay, maximize), state["step"].double() + 1
    eta, mu = state["eta"], state["mu"]
    eta = torch.where(step == 1, lr, eta.double()).to(eta.dtype).double()
    weight = weight * (1 - lambd * eta) - eta * grad
    return weight, {
        "step": step,
        "eta": lr / (1 + lambd * lr * step) ** alpha,
        "mu": 1 / (step - t0).clamp(min=1),
        "ax": torch.where(mu == 1, weight, state["ax"] + mu * (weight - state["ax"])),
    }


def rprop(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    eta_minus: Number,
    eta_plus: Number,
    min_step_size: Number,
    max_step_size: Number,
    maximize: bool,
) -> tuple[Tensor, State]:
    """`lr` is only the size that each element's steps start from."""
    grad = descent(grad, weight, None, maximize)
    agreement = grad * state["prev"]
    size = torch.where(state["step"] == 0, lr, state["step_size"])
    size = torch.where(agreement < 0, size * eta_minus, size.where(agreement == 0, size * eta_plus))
    size, grad = size.clamp(min_step_size, max_step_size), torch.where(agreement < 0, 0.0, grad)
    return weight - grad.sign() * size, {"step": state["step"] + 1, "prev": grad, "step_size": size}


def adafactor(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    beta2_decay: Number,
    eps1: Number,
    eps2: Number,
    d: Number,
    maximize: bool,
    weight_decay: Number = None,
) -> tuple[Tensor, State]:
    """A matrix keeps only the means of its squared gradients along each row and each column."""
    step = state["step"].double() + 1
    rate = _root_mean_square(weight).clamp(min=eps2) * step.rsqrt().clamp(max=lr)
    weight, grad = _decayed(weight, grad, lr, weight_decay, True, maximize)
    squares, share = grad * grad, step**beta2_decay

    def averaged(key: str, sample: Tensor) -> Tensor:
        return (1 - share) * state[key] + share * sample

    if "variance" in state:
        variance = averaged("variance", squares)
        moved = {"variance": variance}
    else:
        rows = averaged("row_var", squares.mean(-1, keepdim=True))
        columns = averaged("col_var", squares.mean(-2, keepdim=True))
        variance = rows / rows.mean(-2, keepdim=True).clamp(min=eps1) * columns
        moved = {"row_var": rows, "col_var": columns}
    direction = grad * variance.clamp(min=eps1 * eps1).rsqrt()
    excess = (_root_mean_square(direction) / d).clamp(min=1)
    return weight - rate / excess * direction, moved | {"step": step}


def _orthogonalized(x: Tensor, coefficients: tuple[float, ...], steps: int, eps: Number) -> Tensor:
    """Newton-Schulz iterations that bring the singular values near 1.

    They magnify errors, so each result is rounded to bfloat16 just where torch's is.
    """
    if x.shape[0] > x.shape[1]:
        return _orthogonalized(x.T, coefficients, steps, eps).T
    (a, b, c), x = coefficients, x.bfloat16()
    x = x / x.norm().clamp(min=eps).bfloat16()
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def muon(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    momentum: Number,
    eps: Number,
    nesterov: bool,
    ns_coefficients: tuple[float, ...],
    ns_steps: int,
    matches_adamw: bool,
    weight_decay: Number = None,
) -> tuple[Tensor, State]:
    """The step is the momentum made orthogonal, with a rate that depends on the matrix's shape."""
    weight, grad = _decayed(weight, grad, lr, weight_decay, True, False)
    velocity = momentum * state["momentum_buffer"] + (1 - momentum) * grad
    direction = momentum * velocity + (1 - momentum) * grad if nesterov else velocity
    direction = _orthogonalized(direction, ns_coefficients, ns_steps, eps).to(weight.dtype)
    rows, columns = weight.shape
    gain = (
        0.2 * math.sqrt(max(rows, columns)) if matches_adamw else math.sqrt(max(1, rows / columns))
    )
    return weight - lr * gain * direction, {"momentum_buffer": velocity}
