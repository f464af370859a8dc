"""`FusedSGD`."""

from typing import Any

from poptorch_like.apex.optimizers.base import FusedOptimizer
from poptorch_like.ops.optim import apex_updates
from poptorch_like.optim.recipes import Group, Recipe, read_sgd, register_update_rule


class FusedSGD(FusedOptimizer):
    """torch's SGD, with `wd_after_momentum`. `materialize_master_grads` changes no result."""

    wd_after_momentum: bool

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("Nesterov momentum needs a momentum above 0, and no dampening.")
        velocity = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(
            params,
            {"lr": lr, "weight_decay": weight_decay} | velocity,
            wd_after_momentum=wd_after_momentum,
            materialize_master_grads=materialize_master_grads,
            set_grad_none=set_grad_none,
        )


@register_update_rule(FusedSGD)
def _read(optimizer: FusedSGD, group: Group) -> Recipe:
    recipe = read_sgd(optimizer, group, dampens_from_start=False)
    if not optimizer.wd_after_momentum:
        return recipe
    hyper = {**recipe.numbers, "weight_decay": float(group["weight_decay"])}
    return recipe._replace(rule=apex_updates.sgd_then_decay, numbers=hyper)
