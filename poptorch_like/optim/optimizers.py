"""PopTorch's five optimizers. An argument left at None takes its default.

`loss_scaling`, a number or a `LossScaler`, multiplies the loss of a compiled step before the
backward pass and divides the gradients after it.
`max_grad_norm` clips the joint norm of the gradients. The `*accum_type` arguments are storage
dtypes.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from poptorch_like.optim import recipes
from poptorch_like.optim.base import Optimizer
from poptorch_like.optim.scaler import LossScaler
from poptorch_like.options.log import logger

_MOMENT_TYPES = dict.fromkeys(
    ("accum_type", "first_order_momentum_accum_type", "second_order_momentum_accum_type"),
    torch.float32,
)


def _passed(scope: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from its `locals()`."""
    named = {k: v for k, v in scope.items() if k not in ("self", "__class__", "torch_options")}
    return named | scope.get("torch_options", {})


class SGD(Optimizer, torch.optim.SGD):
    """Stochastic gradient descent. Unlike torch's, it dampens from the first step."""

    _WIDE: ClassVar = {
        "loss_scaling": 1.0,
        "use_combined_accum": False,
        "accum_type": torch.float32,
        "velocity_accum_type": torch.float32,
        "max_grad_norm": math.inf,
    }
    _GROUP_EXTRAS: ClassVar = {"velocity_scaling": 1.0}
    _VELOCITY_PREFIX = "Accl___"

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        loss_scaling: float | LossScaler | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        **torch_options: Any,
    ) -> None:
        super().__init__(**_passed(locals()))
        if velocity_scaling is not None and not use_combined_accum:
            logger.warning("velocity_scaling value ignored: it needs use_combined_accum=True.")

    def _ipu_numbers(self, group: Mapping[str, Any]) -> dict[str, float]:
        return super()._ipu_numbers(group) | {
            "scaledLearningRate0": group["lr"] / float(self.loss_scaling),
            "weightDecayScaleFactor0": 1 - group["lr"] * group["weight_decay"],
        }


class Adam(Optimizer, torch.optim.Adam):
    """Adam, with weight decay added to the gradient."""

    _WIDE: ClassVar = {"loss_scaling": 1.0, **_MOMENT_TYPES, "max_grad_norm": math.inf}

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        loss_scaling: float | LossScaler | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        **torch_options: Any,
    ) -> None:
        super().__init__(**_passed(locals()))


class AdamW(Optimizer, torch.optim.AdamW):
    """Adam with decoupled weight decay."""

    _WIDE: ClassVar = {**Adam._WIDE, "bias_correction": True}

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        loss_scaling: float | LossScaler | None = None,
        bias_correction: bool | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        **torch_options: Any,
    ) -> None:
        super().__init__(**_passed(locals()))


class RMSprop(Optimizer, torch.optim.RMSprop):
    """RMSprop, as in torch or, with `use_tf_variant`, as in TensorFlow."""

    _WIDE: ClassVar = {"loss_scaling": 1.0, **_MOMENT_TYPES, "use_tf_variant": False}

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        centered: bool | None = None,
        loss_scaling: float | LossScaler | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        use_tf_variant: bool | None = None,
        **torch_options: Any,
    ) -> None:
        super().__init__(**_passed(locals()))


class _LambGroups(torch.optim.Optimizer):
    """What LAMB's torch namesake would be."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        if min(lr, eps, weight_decay, *betas) < 0 or max(betas) >= 1:
            raise ValueError(
                "LAMB needs lr, eps and weight_decay of at least 0, and betas in [0, 1)"
            )
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )


class LAMB(Optimizer, _LambGroups):
    """AdamW's step, scaled for each tensor by its norm, which counts up to `max_weight_norm`."""

    _WIDE: ClassVar = {"loss_scaling": 1.0, **_MOMENT_TYPES, "bias_correction": True}
    _GROUP_EXTRAS: ClassVar = {"max_weight_norm": 65500.0}

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        loss_scaling: float | LossScaler | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
    ) -> None:
        super().__init__(**_passed(locals()))


recipes.register_update_rule(SGD)(functools.partial(recipes.read_sgd, dampens_from_start=True))
recipes.register_update_rule(Adam)(recipes.read_adam)
recipes.register_update_rule(AdamW)(recipes.read_adam)
recipes.register_update_rule(RMSprop)(recipes.read_rmsprop)
recipes.register_update_rule(LAMB)(recipes.read_lamb)
