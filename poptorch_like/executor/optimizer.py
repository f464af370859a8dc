"""An executor's view of the user's optimizer. Moments live in the optimizer's own `state`."""

import logging
import math
from collections.abc import Container, Mapping
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from poptorch_like import optim
from poptorch_like.compiler import names
from poptorch_like.compiler.update import OptimizerPlan
from poptorch_like.executor.watch import ItemWatch
from poptorch_like.optim.recipes import reader_for, state_for
from poptorch_like.options.errors import Error
from poptorch_like.options.log import logger, warn

_IMMUTABLE = (int, float, str, torch.dtype, NoneType)
_NOT_SETTINGS = {
    *("state", "param_groups", "defaults", "variable_attrs", "step"),
    *("params", "param_names"),
}
_ALWAYS_READ = {"loss_scaling", "max_grad_norm"}


def _settings(holder: Mapping[str, Any]) -> dict[str, Any]:
    """Those entries of a group, or attributes of an optimizer, that may steer the update."""
    return {k: v for k, v in holder.items() if k not in _NOT_SETTINGS and k[:1] != "_"}


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)


class LinkedOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, relaxed: bool) -> None:
        self._level = logging.DEBUG if relaxed else logging.WARNING
        self._reading: tuple[list[Any], Mapping[str, float]] = ([], {})
        self._watch: ItemWatch | None = None
        """While it holds, so does the reading."""
        self._link(optimizer)
        self._seen = self._attributes()

    def replace(self, optimizer: torch.optim.Optimizer) -> None:
        """Go on with `optimizer`. One of the same kind takes over the state that it lacks."""
        if optimizer is not self.optimizer:
            old, rules = self.optimizer, self._rules()
            self._link(optimizer)
            if self._rules() == rules:
                for weight in self.parameters():
                    if weight in old.state and not optimizer.state.get(weight):
                        optimizer.state[weight] = dict(old.state[weight])
            if type(optimizer) is not type(old):
                self._seen |= self._attributes()
        for owner, name in sorted(self._attributes() - self._seen):
            self._report_ignored(owner, name)
            self._seen.add((owner, name))

    def parameters(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def read(self) -> tuple[list[Any], Mapping[str, float]]:
        """The present structure, to compare with an earlier one, and the hyperparameter slots."""
        if self._watch is not None and self._watch.holds():
            return self._reading
        before, self._watch = self._reading, None
        self._reading = self._read_groups()
        # What has just changed, as under a scheduler, will change again: a watch would not pay.
        if self._reading == before:
            groups = self.optimizer.param_groups
            holders = [vars(self.optimizer), *groups]
            # A learning rate that is a tensor, say, can change without being assigned.
            if all(_is_immutable(tuple(_settings(holder).values())) for holder in holders):
                parts = (part for group in groups for part in (group, group["params"]))
                self._watch = ItemWatch([vars(self.optimizer), groups, *parts])
        return self._reading

    def _read_groups(self) -> tuple[list[Any], Mapping[str, float]]:
        optimizer = self.optimizer
        scale = float(vars(optimizer).get("loss_scaling", 1.0))
        limit = float(vars(optimizer).get("max_grad_norm", math.inf))
        if not (limit >= 0 and 0 < scale < math.inf):
            raise Error(
                f"max_grad_norm is {limit} and loss_scaling is {scale}, but both must be positive "
                "numbers, and the scale finite."
            )
        structure: list[Any] = [id(optimizer.state), limit < math.inf, scale != 1]
        numbers = {names.LOSS_SCALE: scale, names.MAX_GRAD_NORM: limit}
        for index, group in enumerate(optimizer.param_groups):
            recipe = self._read(optimizer, group)
            structure.append((recipe.update, *map(id, group["params"])))
            for key, number in recipe.numbers.items():
                numbers[names.hyper(index, key)] = number
        return structure, numbers

    def plan(self, weights: Mapping[str, Tensor]) -> OptimizerPlan:
        name_of = {id(weight): name for name, weight in weights.items()}
        groups = tuple(
            (
                self._read(self.optimizer, group).update,
                tuple(dict.fromkeys(name_of[id(p)] for p in group["params"] if p.requires_grad)),
            )
            for group in self.optimizer.param_groups
        )
        numbers = self.read()[1]
        clips, scales = numbers[names.MAX_GRAD_NORM] < math.inf, numbers[names.LOSS_SCALE] != 1
        return OptimizerPlan(groups, clips, scales)

    def moments(
        self, plan: OptimizerPlan, weights: Mapping[str, Tensor], slots: Container[str]
    ) -> dict[str, Tensor]:
        """The tensors for an executable's optimizer slots, made where they do not exist yet."""
        if isinstance(self.optimizer, optim.Optimizer):
            name_of = {id(weight): name for name, weight in weights.items()}
            listed = enumerate(self.parameters())
            self.optimizer._name_parameters({i: name_of[id(weight)] for i, weight in listed})
        trained = (name for _, members in plan.groups for name in members)
        if not any(names.gradient(name) in slots for name in trained):
            warn(
                "The loss reaches none of the optimizer's parameters, so training changes nothing. "
                "Make the optimizer from this model's parameters(), not from a copy's."
            )
        found: dict[str, Tensor] = {}
        for update, members in plan.groups:
            for name in members:
                wanted = {names.moment(name, key): key for key, _ in update.state}
                if any(slot in slots for slot in wanted):
                    state = state_for(self.optimizer, weights[name], update)
                    found |= {slot: state[key] for slot, key in wanted.items()}
        return found

    def _link(self, optimizer: torch.optim.Optimizer) -> None:
        base, read = reader_for(optimizer)
        for group in optimizer.param_groups:
            read(optimizer, group)  # Refuses a bad optimizer while the old one is still in place.
        self.optimizer, self._read = optimizer, read
        self._watch = None
        # Schedulers warn if they step before `step` was called, which it never is here.
        vars(optimizer)["_opt_called"] = True
        for index, group in enumerate(optimizer.param_groups):
            for name in sorted(group.keys() & getattr(optimizer, "_WIDE", {}).keys()):
                self._report_ignored(f"group {index}", name)
        if any(vars(optimizer).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post")):
            logger.warning("The optimizer's step hooks will not run: its step() is never called.")
        if type(optimizer) is not base:
            logger.warning(
                "%s is compiled as its base class %s: the compiled step does not run Python "
                "optimizer code directly. Give it its own rule with register_update_rule.",
                type(optimizer).__name__,
                base.__name__,
            )

    def _rules(self) -> set[Any]:
        recipes = (self._read(self.optimizer, group) for group in self.optimizer.param_groups)
        return {(recipe.rule, recipe.flags.get("decoupled")) for recipe in recipes}

    def _attributes(self) -> set[tuple[str, str]]:
        optimizer = self.optimizer
        found = {("optimizer", key) for key in _settings(vars(optimizer)).keys() - _ALWAYS_READ}
        for index, group in enumerate(optimizer.param_groups):
            own = _settings(group).keys() - optimizer.defaults.keys()
            found |= {(f"group {index}", key) for key in own}
        return found

    def _report_ignored(self, owner: str, name: str) -> None:
        kind = type(self.optimizer).__name__
        logger.log(self._level, "Ignoring unexpected %s attribute in %s: %s", owner, kind, [name])
