"""`FusedLAMB`, and its form for half parameters."""

from typing import Any

import torch

from poptorch_like.apex.optimizers.base import FusedOptimizer
from poptorch_like.ops.optim import apex_updates
from poptorch_like.optim.recipes import Group, Moment, Recipe, hyperparameters, register_update_rule


class FusedLAMB(FusedOptimizer):
    """Apex's LAMB, which is not PopTorch's. `max_grad_norm` clips all groups together."""

    adam_w_mode: bool
    use_nvlamb: bool

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        if not max_grad_norm > 0:
            raise ValueError(
                f"max_grad_norm must be above 0, got {max_grad_norm}. math.inf turns clipping off."
            )
        hyper = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"bias_correction": bias_correction, "grad_averaging": grad_averaging}
        super().__init__(
            params,
            hyper | flags | {"max_grad_norm": max_grad_norm},
            amsgrad,
            adam_w_mode=adam_w_mode,
            set_grad_none=set_grad_none,
            use_nvlamb=use_nvlamb,
        )


@register_update_rule(FusedLAMB)
def _read(optimizer: FusedLAMB, group: Group) -> Recipe:
    hyper = hyperparameters(group, "lr", "eps", "weight_decay", "betas")
    hyper["max_grad_norm"] = float(optimizer.defaults["max_grad_norm"])
    state = {"exp_avg": Moment(), "exp_avg_sq": Moment()}
    flags = {
        "bias_correction": bool(group["bias_correction"]),
        "grad_averaging": bool(group["grad_averaging"]),
        "decoupled": bool(optimizer.adam_w_mode),
        "use_nvlamb": bool(optimizer.use_nvlamb),
    }
    return Recipe(apex_updates.lamb, hyper, state, flags, shared=("step", "grads_norm"))


class FusedMixedPrecisionLamb(FusedLAMB):
    """`FusedLAMB` that counts on from `step`, with float32 masters in its state.

    A group has them if one of its parameters is of `reduced_precision_dtype`.
    """

    reduced_precision_dtype: torch.dtype | None

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        rule = (lr, bias_correction, betas, eps, weight_decay, amsgrad, adam_w_mode, grad_averaging)
        super().__init__(params, *rule, max_grad_norm=max_grad_norm, use_nvlamb=use_nvlamb)
        self.reduced_precision_dtype = reduced_precision_dtype
        self._attributes += ("reduced_precision_dtype",)
        for group in (self.defaults, *self.param_groups):
            group.setdefault("step", step)


@register_update_rule(FusedMixedPrecisionLamb)
def _read_mixed(optimizer: FusedMixedPrecisionLamb, group: Group) -> Recipe:
    recipe = _read(optimizer, group)
    if all(weight.dtype != optimizer.reduced_precision_dtype for weight in group["params"]):
        return recipe
    state = {**recipe.state, "master_weight": Moment()}
    return recipe._replace(rule=apex_updates.lamb_on_master, state=state)
