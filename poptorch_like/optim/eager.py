"""The eager step of every optimizer that is defined by an update rule."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.optim.apex_updates import norm
from poptorch_like.ops.registry import as_reals, compute_type
from poptorch_like.optim.recipes import parameters_of, reader_for, state_for


def max_grad_norm_of(optimizer: Any) -> float:
    """The limit on the joint norm of its gradients. None means no limit, as in the constructors."""
    limit = vars(optimizer).get("max_grad_norm")
    return math.inf if limit is None else float(limit)


def gradients_of(optimizer: torch.optim.Optimizer) -> dict[Tensor, Tensor]:
    """The gradient of each parameter that has one."""
    return {weight: weight.grad for weight in parameters_of(optimizer) if weight.grad is not None}


@torch.no_grad()
def step_by_rule(optimizer: torch.optim.Optimizer, grads: Mapping[Tensor, Tensor]) -> None:
    """Update the parameters in `grads`, and their state, as the compiled step would."""
    _, read = reader_for(optimizer)
    groups = [(group, read(optimizer, group)) for group in optimizer.param_groups]
    grads = {weight: as_reals(grad) for weight, grad in grads.items()}
    for group, recipe in groups:
        if before := recipe.before:
            for weight in filter(grads.__contains__, group["params"]):
                reals = as_reals(weight)
                grads[weight], _ = before.update.apply(reals, grads[weight], {}, before.numbers)
    shared = {}
    if any("grads_norm" in recipe.shared for _, recipe in groups):
        shared["grads_norm"] = _joint_norm(grads.values())
    for group, recipe in groups:
        if "step" in recipe.shared:
            # In place, once a compiled step has made it a tensor and is bound to it.
            group.setdefault("step", 0)
            group["step"] += 1
            shared["step"] = torch.tensor(float(group["step"]), dtype=torch.float64)
        update = recipe.update
        hyperparameters = {**recipe.numbers, **{key: shared[key] for key in recipe.shared}}
        for weight in filter(grads.__contains__, group["params"]):
            state = state_for(optimizer.state[weight], weight, recipe)
            reals, state = as_reals(weight), {key: as_reals(x) for key, x in state.items()}
            new, moved = update.apply(reals, grads[weight], state, hyperparameters)
            for key, value in moved.items():
                state[key].copy_(value)
            weight.copy_(torch.view_as_complex(new) if weight.is_complex() else new)


def _joint_norm(grads: Iterable[Tensor]) -> Tensor:
    squares = (norm(grad.to(compute_type(grad.dtype))).double().square().cpu() for grad in grads)
    return sum(squares, torch.zeros((), dtype=torch.float64)).sqrt()
