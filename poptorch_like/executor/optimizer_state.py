"""Finds or makes, in `optimizer.state`, the tensors that an update's slots are bound to."""

import weakref
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from poptorch_like.compiler import names
from poptorch_like.compiler.executable import Slot
from poptorch_like.ops.optim.scaling import INITIAL_SCALE, initial_state
from poptorch_like.optim.recipes import Recipe, state_for
from poptorch_like.optim.scaler import STATE_KEY
from poptorch_like.runtime import shards
from poptorch_like.runtime.state.zeros import Zeros

_gathering: weakref.WeakSet[Optimizer] = weakref.WeakSet()
"""The optimizers that may hold shards, and whose `state_dict` has the whole tensors."""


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
                group["step"] = torch.as_tensor(
                    group.get("step", 0), dtype=torch.int64, device="cpu"
                )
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
        self,
        optimizer: Optimizer,
        recipe: Recipe,
        name: str,
        weight: Tensor,
        slots: Mapping[str, Slot],
        zeros: Zeros,
    ) -> dict[str, Tensor]:
        """Those of a weight as the optimizer holds it, if `slots` has any of them."""
        slot_of = {key: names.moment(name, key) for key in (*recipe.state, names.STARTED)}
        sharded = {
            k: names.shard(slot) for k, slot in slot_of.items() if names.shard(slot) in slots
        }
        slot_of |= sharded
        if not any(slot_of[key] in slots for key in recipe.state):
            return {}
        found: dict[str, Tensor] = {}
        if slot_of[names.STARTED] in slots:
            state, found[names.STARTED] = self._entry(optimizer, weight)
        else:
            state = optimizer.state[weight]
        kept = {key: state[key] for key in sharded if shards.shard_of(state.get(key))}
        rest = {key: moment for key, moment in recipe.state.items() if key not in kept}
        make_whole(state, rest)
        found |= kept | state_for(state, weight, recipe._replace(state=rest), zeros)
        for key in sharded.keys() - kept.keys():
            found[key] = state[key] = shards.new_shard(found[key], *slots[sharded[key]].type)
            _gather_for_state_dict(optimizer)
        return {slot_of[key]: tensor for key, tensor in found.items()}

    def publish(self) -> None:
        """Move the state of the weights that have had their first update into their optimizers."""
        for weight in [weight for weight in self._waiting if self._flags[weight]]:
            optimizer, state = self._waiting.pop(weight)
            optimizer.state[weight] = state

    def _entry(self, optimizer: Optimizer, weight: Tensor) -> tuple[dict[str, Any], Tensor]:
        """The dict that holds the weight's state for now, and its flag."""
        has_started = bool(optimizer.state.get(weight))
        with torch.inference_mode(False):
            flag = self._flags.setdefault(weight, torch.tensor(False, device="cpu")).fill_(
                has_started
            )
        owner, state = self._waiting.pop(weight, (None, {}))
        if has_started:
            return optimizer.state[weight], flag
        self._waiting[weight] = optimizer, state if owner is optimizer else {}
        return self._waiting[weight][1], flag


def make_whole(state: dict[str, Any], keys: Iterable[str]) -> None:
    """Put the whole tensor in the place of each shard among these entries of a weight's state."""
    state |= {key: shards.whole_of(state[key]) for key in keys if shards.shard_of(state.get(key))}


def _gather_for_state_dict(optimizer: Optimizer) -> None:
    if optimizer not in _gathering:
        _gathering.add(optimizer)
        optimizer.register_state_dict_post_hook(_with_whole_state, prepend=True)


def _with_whole_state(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    entries = state_dict["state"]
    held = {id(x): x for entry in entries.values() for x in entry.values() if shards.shard_of(x)}
    wholes = {key: shards.whole_of(shard) for key, shard in held.items()}
    state = {k: {key: wholes.get(id(x), x) for key, x in own.items()} for k, own in entries.items()}
    return state_dict | {"state": state}


def take_over_moments(new: Optimizer, old: Optimizer) -> None:
    """What `new` has no state for goes on with that of `old`, a group's count of steps too."""
    if old in _gathering:
        _gather_for_state_dict(new)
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
