"""`FusedAdam`."""

from typing import Any

from poptorch_like.apex.optimizers.base import FusedOptimizer
from poptorch_like.ops.optim import apex_updates
from poptorch_like.optim.recipes import Group, Moment, Recipe, hyperparameters, register_update_rule


class FusedAdam(FusedOptimizer):
    """AdamW, or Adam without `adam_w_mode`. `capturable` changes no result."""

    adam_w_mode: bool
    master_weights: bool

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if master_weights and not capturable:
            raise RuntimeError("master_weights=True needs capturable=True.")
        hyper = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            params,
            hyper | {"bias_correction": bias_correction},
            amsgrad,
            adam_w_mode=adam_w_mode,
            set_grad_none=set_grad_none,
            capturable=capturable,
            master_weights=master_weights,
        )


@register_update_rule(FusedAdam)
def _read(optimizer: FusedAdam, group: Group) -> Recipe:
    hyper = hyperparameters(group, "lr", "eps", "weight_decay", "betas")
    state = {"exp_avg": Moment(), "exp_avg_sq": Moment()}
    state |= {"master_weight": Moment()} if optimizer.master_weights else {}
    flags = {
        "bias_correction": bool(group["bias_correction"]),
        "decoupled": bool(optimizer.adam_w_mode),
    }
    return Recipe(apex_updates.adam, hyper, state, flags, shared=("step",))
