"""Reads the parameter groups of the optimizers that only `torch.optim` has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.ir.graph import Shape
from poptorch_like.ops.optim import torch_updates
from poptorch_like.ops.optim.updates import STEP, Moment, State
from poptorch_like.optim.recipes import Group, Recipe, hyperparameters, register_update_rule
from poptorch_like.options.group import require

_ADAM_STATE = {"step": STEP, "exp_avg": Moment(), "exp_avg_sq": Moment()}


def _recipe(
    rule: Callable[..., tuple[Tensor, State]],
    group: Group,
    keys: str,
    state: dict[str, Moment],
    **flags: Any,
) -> Recipe:
    """For a rule that takes `lr`, these further `keys`, and the usual two options."""
    numbers = hyperparameters(group, "lr", *keys.split(), unless_zero=("weight_decay",))
    return Recipe(rule, numbers, state, {"maximize": group["maximize"], **flags})


@register_update_rule(torch.optim.Adagrad)
def _read_adagrad(optimizer: Any, group: Group) -> Recipe:
    state = {"step": STEP, "sum": Moment(float(optimizer.defaults["initial_accumulator_value"]))}
    recipe = _recipe(torch_updates.adagrad, group, "lr_decay eps", state)
    return recipe if group["weight_decay"] else recipe._replace(sparse="rows")


@register_update_rule(torch.optim.SparseAdam)
def _read_sparse_adam(optimizer: object, group: Group) -> Recipe:
    # torch counts with a Python int. It can go on with this tensor, at the same precision.
    state = _ADAM_STATE | {"step": STEP._replace(dtype=torch.float64)}
    numbers, flags = hyperparameters(group, "lr", "betas", "eps"), {"maximize": group["maximize"]}
    return Recipe(torch_updates.sparse_adam, numbers, state, flags, sparse="required")


@register_update_rule(torch.optim.Adadelta)
def _read_adadelta(optimizer: object, group: Group) -> Recipe:
    state = {"step": STEP, "square_avg": Moment(), "acc_delta": Moment()}
    return _recipe(torch_updates.adadelta, group, "rho eps", state)


@register_update_rule(torch.optim.Adamax)
def _read_adamax(optimizer: object, group: Group) -> Recipe:
    state = {"step": STEP, "exp_avg": Moment(), "exp_inf": Moment()}
    return _recipe(torch_updates.adamax, group, "betas eps", state)


@register_update_rule(torch.optim.NAdam)
def _read_nadam(optimizer: object, group: Group) -> Recipe:
    state = _ADAM_STATE | {"mu_product": STEP._replace(initial=1.0)}
    keys, decoupled = "betas eps momentum_decay", group["decoupled_weight_decay"]
    return _recipe(torch_updates.nadam, group, keys, state, decoupled=decoupled)


@register_update_rule(torch.optim.RAdam)
def _read_radam(optimizer: object, group: Group) -> Recipe:
    decoupled = group["decoupled_weight_decay"]
    return _recipe(torch_updates.radam, group, "betas eps", _ADAM_STATE, decoupled=decoupled)


@register_update_rule(torch.optim.ASGD)
def _read_asgd(optimizer: object, group: Group) -> Recipe:
    eta, mu = STEP._replace(initial="lr"), STEP._replace(initial=1.0)
    state = {"step": STEP, "eta": eta, "mu": mu, "ax": Moment()}
    return _recipe(torch_updates.asgd, group, "lambd alpha t0", state)


@register_update_rule(torch.optim.Rprop)
def _read_rprop(optimizer: object, group: Group) -> Recipe:
    numbers = hyperparameters(group, "lr", "etas", "step_sizes")
    state = {"step": STEP, "prev": Moment(), "step_size": Moment("lr")}
    return Recipe(torch_updates.rprop, numbers, state, {"maximize": group["maximize"]})


def _refuse_complex(optimizer: object, group: Group) -> None:
    require(
        not any(weight.dtype.is_complex for weight in group["params"]),
        f"{type(optimizer).__name__} takes no complex parameters. Give those to Adam, say.",
    )


def _one_for_each_row(shape: Shape) -> Shape | None:
    return (*shape[:-1], 1) if len(shape) > 1 else None


def _one_for_each_column(shape: Shape) -> Shape | None:
    return (*shape[:-2], 1, shape[-1]) if len(shape) > 1 else None


def _unless_factored(shape: Shape) -> Shape | None:
    return None if len(shape) > 1 else shape


@register_update_rule(torch.optim.Adafactor)
def _read_adafactor(optimizer: object, group: Group) -> Recipe:
    _refuse_complex(optimizer, group)
    eps1, eps2 = group["eps"]
    if eps1 is None:  # torch's step uses the epsilon of the first parameter's dtype for all.
        eps1 = torch.finfo(next((p.dtype for p in group["params"]), torch.float32)).eps
    state = {
        "step": STEP,
        "row_var": Moment(shape=_one_for_each_row),
        "col_var": Moment(shape=_one_for_each_column),
        "variance": Moment(shape=_unless_factored),
    }
    settings = {**group, "eps": (eps1, eps2)}
    return _recipe(torch_updates.adafactor, settings, "beta2_decay eps d", state)


@register_update_rule(torch.optim.Muon)
def _read_muon(optimizer: object, group: Group) -> Recipe:
    _refuse_complex(optimizer, group)
    require(
        all(weight.ndim == 2 for weight in group["params"]),
        "Muon takes only matrices. Give the other parameters to another optimizer, such as AdamW, "
        "and pass the two in a list.",
    )
    require(
        group["adjust_lr_fn"] in (None, "original", "match_rms_adamw"),
        f"Muon's adjust_lr_fn is {group['adjust_lr_fn']!r}: use 'original' or 'match_rms_adamw'.",
    )
    flags = {
        "nesterov": group["nesterov"],
        "ns_coefficients": tuple(map(float, group["ns_coefficients"])),
        "ns_steps": group["ns_steps"],
        "matches_adamw": group["adjust_lr_fn"] == "match_rms_adamw",
    }
    numbers = hyperparameters(group, "lr", "momentum", "eps", unless_zero=("weight_decay",))
    return Recipe(torch_updates.muon, numbers, {"momentum_buffer": Moment()}, flags)
