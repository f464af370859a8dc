"""Keeps the float32 moments of half parameters whole when an optimizer's state is loaded.

torch's `load_state_dict` rounds each moment to its parameter's dtype. Our optimizers call `load`
instead. For torch's own, `_keep` lists the same tensors in one more entry of the state, which
costs no memory and which torch leaves alone, and `_restore` takes them from there.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch_like.ops.registry import HALF_TYPES
from poptorch_like.optim.recipes import parameters_of

_KEY = "float32_moments"


def load(
    optimizer: torch.optim.Optimizer,
    state: Mapping[Any, Any],
    groups: Sequence[Mapping[str, Any]],
) -> None:
    """Load a state dict's two parts. The optimizer takes the tensors, and each keeps its dtype."""
    torch.optim.Optimizer.load_state_dict(optimizer, {"state": {}, "param_groups": groups})
    rest = dict(state)
    for own, loaded in zip(optimizer.param_groups, groups, strict=True):
        for weight, index in zip(own["params"], loaded["params"], strict=True):
            for key, value in rest.pop(index, {}).items():
                is_moment = torch.is_tensor(value) and value.ndim
                optimizer.state[weight][key] = value.to(weight.device) if is_moment else value
    optimizer.state.update(rest)  # What belongs to no parameter, such as the loss scale.


@contextlib.contextmanager
def unrounded(optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[None]:
    """Inside, loaded moments have all their bits. Those that are made there keep theirs too."""
    for optimizer in optimizers:
        _restore(optimizer)
    yield
    for optimizer in optimizers:
        if type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
            _keep(optimizer)


def _keep(optimizer: torch.optim.Optimizer) -> None:
    state: dict[Any, Any] = optimizer.state
    wide = {name: own[key] for name, own, key in _moments(optimizer)}
    # A needless change would make the optimizer's other executors bind again.
    if [*map(id, wide.values())] != [*map(id, state.get(_KEY, {}).values())]:
        state[_KEY] = wide


def _restore(optimizer: torch.optim.Optimizer) -> None:
    """Undo the rounding of each moment that has not changed since it was loaded."""
    state: dict[Any, Any] = optimizer.state
    kept = state.get(_KEY, {})
    for name, own, key in _moments(optimizer):
        if name in kept and own[key].dtype in HALF_TYPES and kept[name] is not own[key]:
            with torch.inference_mode(False):
                wide = kept[name].to(own[key].device, copy=True)
            if wide.to(own[key].dtype).equal(own[key]):
                own[key] = wide


def narrow(optimizer: torch.optim.Optimizer) -> None:
    """Round the moments that `_keep` has listed to their parameters' dtypes, as torch needs."""
    state: dict[Any, Any] = optimizer.state
    kept = set(map(id, state.pop(_KEY, {}).values()))
    for weight, own in state.items() if kept else ():
        for key in [key for key, value in own.items() if id(value) in kept and key != "step"]:
            own[key] = own[key].to(weight.dtype)


def _moments(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, dict[str, Any], str]]:
    for index, weight in enumerate(parameters_of(optimizer)):
        own = optimizer.state.get(weight, {}) if weight.dtype in HALF_TYPES else {}
        for key, value in own.items():
            if isinstance(value, Tensor):
                yield f"{index}/{key}", own, key
