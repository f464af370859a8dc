"""`FusedNovoGrad`."""

from typing import Any

from poptorch_like.apex.optimizers.base import FusedOptimizer
from poptorch_like.ops.optim import apex_updates
from poptorch_like.optim.recipes import Group, Moment, Recipe, hyperparameters, register_update_rule


class FusedNovoGrad(FusedOptimizer):
    """NovoGrad. Each parameter's running gradient norm is its `exp_avg_sq`."""

    reg_inside_moment: bool

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        _is_max_norm(norm_type)
        hyper = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"bias_correction": bias_correction, "grad_averaging": grad_averaging}
        super().__init__(
            params,
            hyper | flags | {"norm_type": norm_type, "init_zero": init_zero},
            amsgrad,
            reg_inside_moment=reg_inside_moment,
            set_grad_none=set_grad_none,
        )


def _is_max_norm(norm_type: int) -> bool:
    if norm_type not in (0, 2):
        raise RuntimeError(f"norm_type must be 2 (L2 norm) or 0 (max norm), got {norm_type!r}.")
    return norm_type == 0


@register_update_rule(FusedNovoGrad)
def _read(optimizer: FusedNovoGrad, group: Group) -> Recipe:
    hyper = hyperparameters(group, "lr", "eps", "weight_decay", "betas")
    initial = 0.0 if group["init_zero"] else apex_updates.NO_NORM_YET
    state = {"exp_avg": Moment(), "exp_avg_sq": Moment(initial, scalar=True)}
    flags = {
        "bias_correction": bool(group["bias_correction"]),
        "grad_averaging": bool(group["grad_averaging"]),
        "reg_inside_moment": bool(optimizer.reg_inside_moment),
        "max_norm": _is_max_norm(group["norm_type"]),
    }
    return Recipe(apex_updates.novograd, hyper, state, flags, shared=("step",))
