"""Apex's private record of the latest `initialize`, in which programs read and set the scale."""

import sys
from typing import Any

from poptorch_like.apex.amp import frontend
from poptorch_like.optim.scaler import LossScaler

_amp_state = sys.modules[__name__]
"""In Apex, this module has an object of its own name. Programs import either."""


def _entry(key: str, kind: type) -> property:
    return property(
        lambda view: kind(view._scaler.state[key]),
        lambda view, value: view._scaler.load_state_dict({key: value}),
    )


class ScalerView:
    """A scaler under the names of Apex's. Assigning any other name is an error."""

    __slots__ = ("_scaler",)
    _loss_scale, _unskipped = _entry("scale", float), _entry("good_steps", int)

    def __init__(self, scaler: LossScaler) -> None:
        self._scaler = scaler

    def loss_scale(self) -> float:
        return self._scaler.scale

    @property
    def dynamic(self) -> bool:
        return self._scaler.rule.dynamic


def __getattr__(name: str) -> Any:
    if name == "loss_scalers":
        return [*map(ScalerView, frontend.latest_scalers)]
    if name in frontend.latest_choices:
        return frontend.latest_choices[name]
    raise AttributeError(
        f"amp._amp_state has no {name}. It has loss_scalers, and after amp.initialize, "
        "opt_properties and verbosity."
    )
