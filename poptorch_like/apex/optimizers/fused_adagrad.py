"""`FusedAdagrad`."""

from typing import Any

from poptorch_like.apex.optimizers.base import FusedOptimizer
from poptorch_like.ops.optim import apex_updates
from poptorch_like.optim.recipes import Group, Moment, Recipe, hyperparameters, register_update_rule


class FusedAdagrad(FusedOptimizer):
    """Adagrad. With `adagrad_w_mode`, the weight decay is decoupled."""

    adagrad_w_mode: bool

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            params, defaults, set_grad_none=set_grad_none, adagrad_w_mode=adagrad_w_mode
        )


@register_update_rule(FusedAdagrad)
def _read(optimizer: FusedAdagrad, group: Group) -> Recipe:
    hyper = hyperparameters(group, "lr", "eps", "weight_decay")
    flags = {"decoupled": bool(optimizer.adagrad_w_mode)}
    return Recipe(apex_updates.adagrad, hyper, {"sum": Moment()}, flags)
