"""The loss scaler. Its state is tensors, which a compiled step updates in place."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.optim.scaling import INITIAL_SCALE, STATE, ScaleRule, initial_state
from poptorch_like.options.log import warn

STATE_KEY = "loss_scaler"
"""Where `optimizer.state` keeps the state of automatic scaling, so that checkpoints have it."""
_DEFAULT = ScaleRule()


class LossScaler:
    """A loss scale and its rule. Pass it as an optimizer's `loss_scaling` or amp's `loss_scale`.

    An overflow multiplies a dynamic scale by `backoff`, and `interval` clean steps by `growth`.
    """

    def __init__(
        self,
        scale: float = INITIAL_SCALE,
        *,
        dynamic: bool = True,
        growth: float = _DEFAULT.growth,
        backoff: float = _DEFAULT.backoff,
        interval: int = _DEFAULT.interval,
        min_scale: float = _DEFAULT.min_scale,
        max_scale: float = _DEFAULT.max_scale,
    ) -> None:
        if not (0 < scale < math.inf and 0 < min_scale <= max_scale):
            raise ValueError(
                "A loss scale must be positive and finite, and 0 < min_scale <= max_scale; got "
                f"{scale}, between {min_scale} and {max_scale}."
            )
        if not (growth >= 1 >= backoff > 0 and interval >= 1):
            raise ValueError("A loss scaler needs growth >= 1 >= backoff > 0, and interval >= 1.")
        self.rule = ScaleRule(dynamic, growth, backoff, interval, min_scale, max_scale)
        self.state = initial_state(min(scale, max_scale) if dynamic else scale)
        self._has_warned = scale < 1

    @property
    def scale(self) -> float:
        return float(self.state["scale"])

    def __float__(self) -> float:
        return self.scale

    def __repr__(self) -> str:
        return f"<{'dynamic' if self.rule.dynamic else 'static'} LossScaler at {self.scale:g}>"

    def overflows(self, grads: Iterable[Tensor]) -> bool:
        """Whether a step with these gradients must be skipped. A static scaler never skips."""
        values = (grad.coalesce().values() if grad.is_sparse else grad for grad in grads)
        return self.rule.dynamic and not all(value.isfinite().all() for value in values)

    def update(self, overflow: bool) -> None:
        """Apply the rule after one step."""
        if self.rule.dynamic:
            self._assign(self.rule.advance(self.state, torch.tensor(bool(overflow), device="cpu")))
            self.warn_if_low()

    def warn_if_low(self) -> None:
        if not self._has_warned and self.scale < 1:
            self._has_warned = True
            warn(
                "The loss scale fell below 1, so the forward pass is the likely source of the NaN "
                "or infinity. Check the data; Precision.enableFloatingPointExceptions finds the op."
            )

    def state_dict(self) -> dict[str, Tensor]:
        return {key: value.clone() for key, value in self.state.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Missing entries keep their value."""
        check_state(state)
        self._assign(state)

    def _assign(self, state: Mapping[str, Any]) -> None:
        for key, value in state.items():
            self.state[key].fill_(value)


def check_state(state: Mapping[str, Any]) -> None:
    is_known = state.keys() <= STATE.keys()
    are_numbers = all(isinstance(value, Real | Tensor) for value in state.values())
    if not (is_known and are_numbers and 0 < state.get("scale", 1) < math.inf):
        raise ValueError(
            "A loss scaler needs a positive, finite scale and numbers for counts, got "
            f"{dict(state)}. Load a state as state_dict() returned it."
        )


def until_clean(
    closure: Callable[[], Any], overflowed: Callable[[], bool], scalers: Sequence[LossScaler]
) -> Any:
    """Run an optimizer's closure again after each overflow, since its step cannot be skipped."""
    while True:
        before = [scaler.scale for scaler in scalers]
        loss = closure()
        if not overflowed():
            return loss
        if before == [scaler.scale for scaler in scalers]:
            raise RuntimeError(
                "The gradients overflow at every loss scale. Look for NaN or infinity in the "
                "closure's forward pass."
            )
