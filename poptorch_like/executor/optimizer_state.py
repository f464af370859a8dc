"""What a compiled step keeps in the user's optimizer: moments, step counts and the loss scale."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from poptorch_like.compiler import names
from poptorch_like.compiler.update import OptimizerPlan
from poptorch_like.ops.scaling import INITIAL_SCALE, initial_state
from poptorch_like.optim import wide_moments
from poptorch_like.optim.mixed import mixed_step_of
from poptorch_like.optim.recipes import state_for
from poptorch_like.optim.scaler import STATE_KEY, LossScaler
from poptorch_like.options.errors import Error


def own_scaler(optimizer: Optimizer) -> LossScaler | None:
    """The scaler that the optimizer has from amp, or as its `loss_scaling`."""
    given, mixed = vars(optimizer).get("loss_scaling", 1.0), mixed_step_of(optimizer)
    if mixed is None:
        return given if isinstance(given, LossScaler) else None
    if len(mixed.scalers) > 1:
        raise Error(
            "A compiled step has one total loss, but amp was initialized with num_losses > 1.",
            fix="Leave num_losses at 1, and call amp.initialize once for each wrapped model.",
        )
    if given != 1 and given is not mixed.scalers[0]:
        raise Error(
            f"Two loss scalers on one model: amp's, and the optimizer's loss_scaling={given}.",
            fix="Remove loss_scaling, and pass it as amp.initialize(loss_scale=...).",
        )
    return mixed.scalers[0]


def automatic_scale(optimizer: Any) -> dict[str, Tensor]:
    """The state of automatic loss scaling, which starts at `loss_scaling` if that was given."""
    scale = float(vars(optimizer).get("loss_scaling", 1.0))
    attributes = vars(optimizer).get("variable_attrs")
    is_given = scale != 1 or (attributes and not attributes.isConstant("loss_scaling"))
    state: dict[str, Tensor] = optimizer.state[STATE_KEY]
    for key, value in initial_state(scale if is_given else INITIAL_SCALE).items():
        state.setdefault(key, value)
    return state


def group_steps(optimizer: Optimizer, slots: Container[str]) -> dict[str, Tensor]:
    """By slot, the count of updates of each group whose rule reads it."""
    found = {}
    for index, group in enumerate(optimizer.param_groups):
        if names.group_step(index) in slots:
            with torch.inference_mode(False):
                group["step"] = torch.as_tensor(group.get("step", 0), dtype=torch.int64)
            found[names.group_step(index)] = group["step"]
    return found


def weight_moments(
    optimizer: Optimizer, plan: OptimizerPlan, weights: Mapping[str, Tensor], slots: Container[str]
) -> dict[str, Tensor]:
    """By slot, the state of each weight that is updated. `weights` are the optimizer's own."""
    found: dict[str, Tensor] = {}
    wide_moments.restore(optimizer)
    for update, members in plan.groups:
        for name in members:
            wanted = {names.moment(name, key): key for key, _ in update.state}
            if any(slot in slots for slot in wanted):
                state = state_for(optimizer, weights[name], update)
                found |= {slot: state[key] for slot, key in wanted.items()}
    if type(optimizer).load_state_dict is Optimizer.load_state_dict:
        wide_moments.keep(optimizer)
    return found


def take_over_moments(new: Optimizer, old: Optimizer, weights: Iterable[Tensor]) -> None:
    """What `new` has no state for goes on with that of `old`, a group's count of steps too."""
    steps = {p: int(g["step"]) for g in old.param_groups if "step" in g for p in g["params"]}
    for group in new.param_groups:
        if known := [steps[weight] for weight in group["params"] if weight in steps]:
            group.setdefault("step", max(known))
    for weight in weights:
        if weight in old.state and not new.state.get(weight):
            new.state[weight] = dict(old.state[weight])


def take_over_scale(new: Any, old: Any) -> None:
    if STATE_KEY in old.state:
        new.state.setdefault(STATE_KEY, old.state[STATE_KEY])
