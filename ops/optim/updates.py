"""Optimizer updates as pure functions. The same code steps eagerly and is traced into the graph.

A rule is `rule(weight, grad, state, **hyper)`, and returns the new weight and the new state.
Traced, the hyperparameters are 0-d float64 tensors, so only flags may steer Python's control
flow. Weights, gradients and state arrive in float32 or wider; `apply` rounds them back.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from poptorch_like.ops.ir.graph import Shape, TensorType
from poptorch_like.ops.registry import compute_type

State = dict[str, Tensor]
Number = Any
"""A float when stepping eagerly, and a 0-d tensor when traced."""
Sparse = Literal["linear", "rows", "required"] | None
"""How a rule takes a sparse gradient: see `Recipe.sparse`."""


class Moment(NamedTuple):
    """One tensor of a parameter's optimizer state."""

    initial: float | str = 0.0
    """Its value at the start, or the name of the hyperparameter that has that value."""
    dtype: torch.dtype | None = None
    """None means the parameter's, but at least float32."""
    scalar: bool = False
    shape: Callable[[Shape], Shape | None] | None = None
    """From the parameter's shape to its own if they differ, or to None if it is not needed."""

    def dtype_for(self, weight_dtype: torch.dtype) -> torch.dtype:
        return self.dtype or compute_type(weight_dtype)

    def type_for(self, weight: TensorType) -> TensorType | None:
        shape = () if self.scalar else self.shape(weight.shape) if self.shape else weight.shape
        return None if shape is None else TensorType(self.dtype_for(weight.dtype), shape)


STEP = Moment(dtype=torch.float32, scalar=True)


class Update(NamedTuple):
    """All that is fixed about one parameter group's update. A change of it needs a recompile."""

    rule: Callable[..., tuple[Tensor, State]]
    state: tuple[tuple[str, Moment], ...]
    flags: tuple[tuple[str, Any], ...]
    hyperparameters: tuple[str, ...]
    shared: tuple[str, ...] = ()
    before: "Update | None" = None
    sparse: Sparse = None

    def state_types(self, weight: TensorType) -> dict[str, TensorType]:
        """The tensors of state that a weight of this type has."""
        types = {key: moment.type_for(weight) for key, moment in self.state}
        return {key: each for key, each in types.items() if each is not None}

    def apply(
        self, weight: Tensor, grad: Tensor, state: State, hyperparameters: Mapping[str, Number]
    ) -> tuple[Tensor, State]:
        """Run the rule in full precision, and round the results to their storage types."""
        wide = compute_type(weight.dtype)
        widened = {key: value.to(compute_type(value.dtype)) for key, value in state.items()}
        hyper = {**dict(self.flags), **hyperparameters}
        new, moved = self.rule(weight.to(wide), grad.to(wide), widened, **hyper)
        return new.to(weight.dtype), {k: moved.get(k, v).to(v.dtype) for k, v in state.items()}


def clip_factor(grads_norm: Tensor, max_norm: Number) -> Tensor:
    """What scales gradients of this joint norm down to `max_norm`, as `clip_grad_norm_` does."""
    return (max_norm / (grads_norm + 1e-6)).clamp(max=1.0)


def descent(grad: Tensor, weight: Tensor, decay: Number | None, maximize: bool) -> Tensor:
    """The gradient of what is minimized, with the weight's decay in it."""
    grad = -grad if maximize else grad
    return grad if decay is None else grad + decay * weight


def unchanged(weight: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
    """Stands for the rule of an optimizer that has none, and so steps by itself."""
    return weight, {}


def sgd(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    maximize: bool,
    nesterov: bool,
    weight_decay: Number = None,
    momentum: Number = None,
    dampening: Number = None,
) -> tuple[Tensor, State]:
    """With a `step` in the state, the first update is not dampened, as in torch."""
    grad = descent(grad, weight, weight_decay, maximize)
    velocity = grad if dampening is None else (1 - dampening) * grad
    if momentum is None:
        return weight - lr * velocity, {}
    velocity = momentum * state["momentum_buffer"] + velocity
    moved = {}
    if "step" in state:
        velocity = torch.where(state["step"] == 0, grad, velocity)
        moved["step"] = state["step"] + 1
    direction = grad + momentum * velocity if nesterov else velocity
    return weight - lr * direction, moved | {"momentum_buffer": velocity}


def adam_moments(
    grad: Tensor, state: State, beta1: Number, beta2: Number, averaged: bool = True
) -> State:
    """Adam's two moments and its count of steps, after `grad`."""
    mean = beta1 * state["exp_avg"] + ((1 - beta1) * grad if averaged else grad)
    square = beta2 * state["exp_avg_sq"] + (1 - beta2) * (grad * grad)
    return {"step": state["step"] + 1, "exp_avg": mean, "exp_avg_sq": square}


def adam_direction(
    grad: Tensor,
    state: State,
    beta1: Number,
    beta2: Number,
    eps: Number,
    bias_correction: bool,
    averaged: bool = True,
) -> tuple[Tensor, State]:
    """Adam's moments after `grad`, and the step that they point in."""
    moved = adam_moments(grad, state, beta1, beta2, averaged)
    mean, square = moved["exp_avg"], moved["exp_avg_sq"]
    if "max_exp_avg_sq" in state:
        square = moved["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
    if not bias_correction:
        return mean / (square.sqrt() + eps), moved
    step = moved["step"].double()
    gain, spread = 1 / (1 - beta1**step), (1 - beta2**step).rsqrt()
    return mean * gain / (square.sqrt() * spread + eps), moved


def adam(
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
    bias_correction: bool,
    weight_decay: Number = None,
) -> tuple[Tensor, State]:
    """Adam, or AdamW if the decay is `decoupled`."""
    grad = descent(grad, weight, None if decoupled else weight_decay, maximize)
    direction, moved = adam_direction(grad, state, beta1, beta2, eps, bias_correction)
    if decoupled and weight_decay is not None:
        weight = weight * (1 - lr * weight_decay)
    return weight - lr * direction, moved


def lamb(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    weight_decay: Number,
    max_weight_norm: Number,
    bias_correction: bool,
) -> tuple[Tensor, State]:
    """AdamW's step, scaled for each tensor to the length of that tensor."""
    direction, moved = adam_direction(grad, state, beta1, beta2, eps, bias_correction)
    direction = direction + weight_decay * weight
    weight_norm = weight.square().sum().sqrt().clamp(max=max_weight_norm)
    length = direction.square().sum().sqrt()
    ratio = torch.where((weight_norm == 0) | (length == 0), 1.0, weight_norm / length)
    return weight - lr * ratio * direction, moved


def rmsprop(
    weight: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number,
    alpha: Number,
    eps: Number,
    maximize: bool,
    tf_variant: bool,
    weight_decay: Number = None,
    momentum: Number = None,
) -> tuple[Tensor, State]:
    """Centered if the state has `grad_avg`. TensorFlow's variant moves `eps` and `lr` inward."""
    grad = descent(grad, weight, weight_decay, maximize)
    spread = alpha * state["square_avg"] + (1 - alpha) * (grad * grad)
    moved = {"step": state["step"] + 1, "square_avg": spread}
    if "grad_avg" in state:
        moved["grad_avg"] = alpha * state["grad_avg"] + (1 - alpha) * grad
        spread = spread - moved["grad_avg"] * moved["grad_avg"]
    change = lr * grad / (spread + eps).sqrt() if tf_variant else grad / (spread.sqrt() + eps)
    if momentum is not None:
        change = moved["momentum_buffer"] = momentum * state["momentum_buffer"] + change
    return weight - (change if tf_variant else lr * change), moved
