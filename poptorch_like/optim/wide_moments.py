"""Carries the float32 moments of half parameters through torch's `load_state_dict`.

That rounds each moment to its parameter's dtype, but leaves other entries of the state alone.
So one more entry lists the same tensors, which costs no memory.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.registry import HALF_TYPES

_KEY = "float32_moments"


def keep(optimizer: torch.optim.Optimizer) -> None:
    state: dict[Any, Any] = optimizer.state
    wide = {name: own[key] for name, own, key in _moments(optimizer)}
    # A needless change would make the optimizer's other executors bind again.
    if [*map(id, wide.values())] != [*map(id, state.get(_KEY, {}).values())]:
        state[_KEY] = wide


def restore(optimizer: torch.optim.Optimizer) -> None:
    """Undo the rounding of each moment that has not changed since it was loaded."""
    state: dict[Any, Any] = optimizer.state
    kept = state.get(_KEY, {})
    for name, own, key in _moments(optimizer):
        if name in kept and own[key].dtype in HALF_TYPES and kept[name] is not own[key]:
            with torch.inference_mode(False):
                wide = kept[name].to(own[key].device, copy=True)
            if wide.to(own[key].dtype).equal(own[key]):
                own[key] = wide


def _moments(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, dict[str, Any], str]]:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    for index, weight in enumerate(weights):
        own = optimizer.state.get(weight, {}) if weight.dtype in HALF_TYPES else {}
        for key, value in own.items():
            if isinstance(value, Tensor):
                yield f"{index}/{key}", own, key
