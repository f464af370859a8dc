"""The loss scaler's rule. The same code updates it eagerly and is traced into the graph."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

STATE = {
    "scale": torch.float64,
    "good_steps": torch.int64,
    "steps": torch.int64,
    "skipped_steps": torch.int64,
    "scale_sum": torch.float64,
}
"""A scaler's 0-d tensors. The last three are only statistics."""
INITIAL_SCALE = 2.0**16


class ScaleRule(NamedTuple):
    """How a scale moves. One that is not `dynamic` stays, and its steps are never skipped."""

    dynamic: bool = True
    growth: float = 2.0
    backoff: float = 0.5
    interval: int = 2000
    min_scale: float = 2.0**-24
    max_scale: float = 2.0**24

    def advance(self, state: Mapping[str, Tensor], overflow: Tensor) -> dict[str, Tensor]:
        """The state after a step, given whether any of its gradients was infinite or NaN."""
        scale, good = state["scale"], state["good_steps"] + 1
        is_due = good >= self.interval
        grown = scale * self.growth
        grown = grown.clamp(max=self.max_scale) if self.max_scale < math.inf else grown
        shrunk = (scale * self.backoff).clamp(min=self.min_scale)
        return {
            "scale": torch.where(overflow, shrunk, torch.where(is_due, grown, scale)),
            "good_steps": torch.where(overflow | is_due, 0, good),
            "steps": state["steps"] + 1,
            "skipped_steps": state["skipped_steps"] + overflow,
            "scale_sum": state["scale_sum"] + scale,
        }


def initial_state(scale: float) -> dict[str, Tensor]:
    with torch.inference_mode(False):
        state = {key: torch.zeros((), dtype=dtype, device="cpu") for key, dtype in STATE.items()}
        state["scale"].fill_(scale)
    return state
