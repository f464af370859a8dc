"""Layer-wise adaptive rate control, ahead of another optimizer."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from poptorch_like.apex.optimizers.base import dense_gradients
from poptorch_like.ops.optim import apex_updates, clipping
from poptorch_like.optim.eager import max_grad_norm_of
from poptorch_like.optim.recipes import Group, Recipe, reader_for, register_update_rule


class LARC(torch.optim.Optimizer):
    """Scales each tensor's gradient by its own rate, and applies the weight decay itself.

    With `clip`, that rate is at most the learning rate. State and groups are those of `optim`.
    """

    LARC: ClassVar[type]

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        trust_coefficient: float = 0.02,
        clip: bool = True,
        eps: float = 1e-8,
    ) -> None:
        if isinstance(optimizer, LARC) or not hasattr(optimizer, "param_groups"):
            raise TypeError(
                f"LARC wraps one plain optimizer, got {type(optimizer).__name__}. "
                "Write, say, LARC(torch.optim.SGD(model.parameters(), lr=0.1))."
            )
        self.optim, self.trust_coefficient = optimizer, trust_coefficient
        self.clip, self.eps = clip, eps

    def __getattr__(self, name: str) -> Any:
        """`state`, `param_groups`, `defaults` and the hook tables."""
        if name == "optim" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optim, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("state", "param_groups", "defaults"):
            setattr(self.optim, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.optim, self.trust_coefficient, self.clip, self.eps)

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Rewrite the gradients, then step `optim` without its weight decay."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._adapt_gradients()
        # What has been done to the gradients already, and must not be done twice.
        done = [(group, "weight_decay", 0.0) for group in self.param_groups]
        done.append((vars(self.optim), "max_grad_norm", math.inf))
        kept = [(holder, key, holder[key], off) for holder, key, off in done if key in holder]
        try:
            for holder, key, _, off in kept:
                holder[key] = off
            self.optim.step()
        finally:
            for holder, key, value, _ in kept:
                holder[key] = value
        return loss

    @torch.no_grad()
    def _adapt_gradients(self) -> None:
        grads = dense_gradients(self)
        # A poptorch optimizer's clipping comes first, as in the compiled step.
        if math.isfinite(limit := max_grad_norm_of(self.optim)):
            clipped = clipping.clip("norm", list(grads.values()), list(grads), limit)
            for grad, new in zip(grads.values(), clipped, strict=True):
                grad.copy_(new)
        for group in self.param_groups:
            recipe = _adaptation(self, group)
            for weight in filter(grads.__contains__, group["params"]):
                grads[weight].copy_(
                    recipe.update.apply(weight, grads[weight], {}, recipe.numbers)[0]
                )


def _adaptation(larc: LARC, group: Group) -> Recipe:
    hyper = {
        "lr": float(group["lr"]),
        "trust": float(larc.trust_coefficient),
        "trust_eps": float(larc.eps),
        "trust_decay": float(group.get("weight_decay", 0)),
    }
    return Recipe(apex_updates.larc, hyper, flags={"clip": bool(larc.clip)})


@register_update_rule(LARC)
def _read(larc: LARC, group: Group) -> Recipe:
    _, read = reader_for(larc.optim)
    undecayed = read(larc.optim, {**group, "weight_decay": 0})
    return undecayed._replace(before=_adaptation(larc, group))
