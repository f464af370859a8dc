"""An executor's view of the user's optimizer: its structure and numbers, read at each call."""

import functools
import math
from collections.abc import Container, Mapping
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from poptorch_like import optim
from poptorch_like.compiler import names
from poptorch_like.compiler.update import OptimizerPlan, refuse_two_scalers
from poptorch_like.executor import optimizer_state
from poptorch_like.executor.optimizer_notes import OptimizerNotes, settings_of
from poptorch_like.executor.optimizer_state import own_scaler
from poptorch_like.executor.update_extras import UpdateExtras
from poptorch_like.executor.watch import ItemWatch
from poptorch_like.optim.masters import MasterWeights
from poptorch_like.optim.mixed import mixed_step_of
from poptorch_like.optim.recipes import innermost, reader_for
from poptorch_like.optim.scaler import LINKS, LossScaler
from poptorch_like.options.errors import Error
from poptorch_like.options.log import warn

_IMMUTABLE = (int, float, str, torch.dtype, NoneType, LossScaler)


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def _has_half_accumulators(optimizer: torch.optim.Optimizer) -> bool:
    return vars(optimizer).get("accum_type") == torch.float16


class LinkedOptimizer(UpdateExtras):
    def __init__(self, optimizer: torch.optim.Optimizer, relaxed: bool) -> None:
        super().__init__()
        self._notes = OptimizerNotes(relaxed)
        self._reading: tuple[list[Any], Mapping[str, float]] = ([], {})
        self._watch: ItemWatch | None = None
        """While it holds, so does the reading."""
        self.scaler: LossScaler | None = None
        """The scaler in use, unless the scale is a hyperparameter."""
        self._automatic = LossScaler()
        self._link(optimizer)

    def replace(self, optimizer: torch.optim.Optimizer) -> None:
        """Go on with `optimizer`. One of the same kind takes over the state that it lacks."""
        if optimizer is not self._given:
            old, rules = self.optimizer, self._rules()
            self._link(optimizer)
            new = self.optimizer
            if self._rules() == rules:
                weights = (own for _, own in self._masters().pairs(new))
                optimizer_state.take_over_moments(new, old, weights)
            optimizer_state.take_over_scale(new, old)
            if mixed_step_of(old) and not mixed_step_of(new):
                warn(
                    "The new optimizer did not go through amp.initialize, so training goes on "
                    "without amp's loss scale and master weights. Change the old one's "
                    "param_groups instead."
                )
        self._notes.report_new_attributes(self.optimizer)

    def parameters(self) -> list[Tensor]:
        """The optimizer's parameters, with the model's own in the place of each master."""
        if mixed := mixed_step_of(self.optimizer):
            mixed.complete_masters()  # A parameter may have been unfrozen.
        return [weight for weight, _ in self._masters().pairs(self.optimizer)]

    def refuse_second_scaler(self, automatic: bool) -> None:
        own = own_scaler(self.optimizer)
        refuse_two_scalers(automatic, own.rule if own else None)

    def forces_running_mean(self) -> bool:
        """PopTorch's rule: half accumulators do, unless they are SGD's velocity too."""
        is_combined = vars(self.optimizer).get("use_combined_accum", False)
        return _has_half_accumulators(self.optimizer) and not is_combined

    def _outdate(self) -> None:
        self._watch = None

    def _masters(self) -> MasterWeights:
        mixed = mixed_step_of(self.optimizer)
        return mixed.masters if mixed else MasterWeights()

    def read(self) -> tuple[list[Any], Mapping[str, float]]:
        """The present structure, to compare with an earlier one, and the hyperparameter slots."""
        if self._watch is not None and self._watch.holds():
            return self._reading
        before, self._watch = self._reading, None
        self._reading = self._read_groups()
        # What has just changed, as under a scheduler, will change again: a watch would not pay.
        if self._reading == before:
            groups = self.optimizer.param_groups
            holders = [vars(self.optimizer), vars(self._given), *groups]
            # A learning rate that is a tensor, say, can change without being assigned.
            if all(_is_immutable(tuple(settings_of(holder).values())) for holder in holders):
                parts = (part for group in groups for part in (group, group["params"]))
                self._watch = ItemWatch([*holders[:2], groups, *parts])
        return self._reading

    def _read_groups(self) -> tuple[list[Any], Mapping[str, float]]:
        optimizer = self.optimizer
        scaler = own_scaler(optimizer)
        scale = 1.0 if scaler else float(vars(optimizer).get("loss_scaling", 1.0))
        limit = float(vars(optimizer).get("max_grad_norm", math.inf))
        if not (limit >= 0 and 0 < scale < math.inf):
            raise Error(
                f"max_grad_norm is {limit} and loss_scaling is {scale}, but both must be positive "
                "numbers, and the scale finite."
            )
        structure: list[Any] = [id(optimizer.state), limit < math.inf, scale != 1]
        structure += scaler, self._clipping, *self._extra_numbers, _has_half_accumulators(optimizer)
        numbers = {names.LOSS_SCALE: scale, names.MAX_GRAD_NORM: limit} | self._extra_numbers
        for index, group in enumerate(optimizer.param_groups):
            recipe = self._read(group)
            structure.append((recipe.update, id(group.get("step")), *map(id, group["params"])))
            earlier = recipe.before.numbers if recipe.before else {}
            for key, number in {**earlier, **recipe.numbers}.items():
                numbers[names.hyper(index, key)] = number
        return structure, numbers

    def plan(self, weights: Mapping[str, Tensor]) -> OptimizerPlan:
        name_of, model_of = self._names(weights), self._masters().model_of

        def trained(group: Mapping[str, Any]) -> tuple[str, ...]:
            members = (p for p in group["params"] if model_of.get(p, p).requires_grad)
            return tuple(dict.fromkeys(name_of[id(p)] for p in members))

        groups = tuple((self._read(g).update, trained(g)) for g in self.optimizer.param_groups)
        numbers, scaler = self.read()[1], own_scaler(self.optimizer)
        averaged = weights if names.SMOOTHING in numbers else ()
        return OptimizerPlan(
            groups,
            clips=numbers[names.MAX_GRAD_NORM] < math.inf,
            scales_loss=numbers[names.LOSS_SCALE] != 1,
            scaler=scaler.rule if scaler else None,
            clipping=self._clipping,
            half_accumulators=_has_half_accumulators(self.optimizer),
            masters=tuple(name_of[id(master)] for master in model_of if id(master) in name_of),
            averaged=tuple(name for name in averaged if not name.startswith("<")),
        )

    def _names(self, weights: Mapping[str, Tensor]) -> dict[int, str]:
        """By the id of each parameter of the optimizer, its name or that of its model's one."""
        name_of = {id(weight): name for name, weight in weights.items()}
        return {id(own): name_of[id(p)] for p, own in self._masters().pairs(self.optimizer)}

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
        master_of = self._masters().master_of
        precise = {name: master_of.get(weight, weight) for name, weight in weights.items()}
        found = {names.moment(name, names.MASTER): precise[name] for name in plan.masters}
        for name in plan.averaged:
            found[names.moment(name, names.AVERAGE)] = self._average_of(name, precise[name])
        self.scaler = own_scaler(self.optimizer)
        if self.scaler is None and names.scaler("scale") in slots:
            self.scaler = self._automatic
            self.scaler.state = optimizer_state.automatic_scale(self.optimizer)
        if self.scaler:
            found |= {names.scaler(key): value for key, value in self.scaler.state.items()}
        found |= optimizer_state.group_steps(self.optimizer, slots)
        return found | optimizer_state.weight_moments(self.optimizer, plan, precise, slots)

    def _link(self, given: torch.optim.Optimizer) -> None:
        _, read = reader_for(given)
        optimizer: torch.optim.Optimizer = innermost(given)
        # These refuse a bad optimizer while the old one is still in place.
        reader_for(optimizer)
        scaler = own_scaler(optimizer)
        for group in optimizer.param_groups:
            read(given, group)
        self.optimizer, self._given, self._read = optimizer, given, functools.partial(read, given)
        self.scaler = scaler
        LINKS.add(self)
        self._outdate()
        # Schedulers warn if they step before `step` was called, which it never is here.
        vars(optimizer)["_opt_called"] = vars(given)["_opt_called"] = True
        self._notes.on_link(optimizer)

    def _rules(self) -> set[Any]:
        recipes = (self._read(group) for group in self.optimizer.param_groups)
        return {(recipe.rule, recipe.flags.get("decoupled")) for recipe in recipes}
