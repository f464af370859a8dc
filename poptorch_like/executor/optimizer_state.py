"""Finds or makes, in `optimizer.state`, the tensors that an update's slots are bound to."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from poptorch_like.compiler import names
from poptorch_like.ops.optim.scaling import INITIAL_SCALE, initial_state
from poptorch_like.optim.recipes import Recipe, state_for
from poptorch_like.optim.scaler import STATE_KEY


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


class Moments:
    """The state of each weight, by slot.

    A weight that gets a gradient only in a branch of `cond` has its state kept out of the optimizer
    until its first update, as in an eager loop.
    """

    def __init__(self) -> None:
        self._waiting: dict[Tensor, tuple[Optimizer, dict[str, Any]]] = {}
        self._flags: dict[Tensor, Tensor] = {}
        """For each such weight, the scalar that its first update sets."""

    def of(
        self, optimizer: Optimizer, recipe: Recipe, name: str, weight: Tensor, slots: Container[str]
    ) -> dict[str, Tensor]:
        """Those of a weight as the optimizer holds it, if `slots` has any of them."""
        if not any(names.moment(name, key) in slots for key in recipe.state):
            return {}
        found: dict[str, Tensor] = {}
        if names.moment(name, names.STARTED) in slots:
            state, found[names.STARTED] = self._entry(optimizer, weight)
        else:
            state = optimizer.state[weight]
        found |= state_for(state, weight, recipe)
        return {names.moment(name, key): tensor for key, tensor in found.items()}

    def publish(self) -> None:
        """Move the state of the weights that have had their first update into their optimizers."""
        for weight in [weight for weight in self._waiting if self._flags[weight]]:
            optimizer, state = self._waiting.pop(weight)
            optimizer.state[weight] = state

    def _entry(self, optimizer: Optimizer, weight: Tensor) -> tuple[dict[str, Any], Tensor]:
        """The dict that holds the weight's state for now, and its flag."""
        has_started = bool(optimizer.state.get(weight))
        with torch.inference_mode(False):
            flag = self._flags.setdefault(weight, torch.tensor(False)).fill_(has_started)
        owner, state = self._waiting.pop(weight, (None, {}))
        if has_started:
            return optimizer.state[weight], flag
        self._waiting[weight] = optimizer, state if owner is optimizer else {}
        return self._waiting[weight][1], flag


def take_over_moments(new: Optimizer, old: Optimizer) -> None:
    """What `new` has no state for goes on with that of `old`, a group's count of steps too."""
    steps = {p: int(g["step"]) for g in old.param_groups if "step" in g for p in g["params"]}
    for group in new.param_groups:
        if known := [steps[weight] for weight in group["params"] if weight in steps]:
            group.setdefault("step", max(known))
        for weight in group["params"]:
            # Adagrad has state from the start, so its count tells whether it is in use.
            own = new.state.get(weight)
            if weight in old.state and not (own and own.get("step", True)):
                new.state[weight] = dict(old.state[weight])


def take_over_scale(new: Any, old: Any) -> None:
    if STATE_KEY in old.state:
        new.state.setdefault(STATE_KEY, old.state[STATE_KEY])
