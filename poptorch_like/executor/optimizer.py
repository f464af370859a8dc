"""An executor's view of the user's optimizer. Moments live in the optimizer's own `state`."""

import functools
import logging
import math
from collections.abc import Container, Mapping
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from poptorch_like import optim
from poptorch_like.compiler import names
from poptorch_like.compiler.update import OptimizerPlan, refuse_two_scalers
from poptorch_like.executor.watch import ItemWatch
from poptorch_like.ops import clipping
from poptorch_like.ops.scaling import INITIAL_SCALE, initial_state
from poptorch_like.optim import wide_moments
from poptorch_like.optim.masters import MasterWeights
from poptorch_like.optim.mixed import mixed_step_of
from poptorch_like.optim.recipes import innermost, reader_for, state_for
from poptorch_like.optim.scaler import LINKS, STATE_KEY, LossScaler
from poptorch_like.options.errors import Error
from poptorch_like.options.log import logger, warn

_IMMUTABLE = (int, float, str, torch.dtype, NoneType, LossScaler)
_NOT_SETTINGS = {
    *("state", "param_groups", "defaults", "variable_attrs", "optim"),
    *("step", "zero_grad", "add_param_group"),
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


def _has_half_accumulators(optimizer: torch.optim.Optimizer) -> bool:
    return vars(optimizer).get("accum_type") == torch.float16


def _own_scaler(optimizer: torch.optim.Optimizer) -> LossScaler | None:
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


def _take_over_steps(optimizer: torch.optim.Optimizer, old: torch.optim.Optimizer) -> None:
    """A group that has no count yet goes on with that of its parameters' earlier group."""
    steps = {p: int(g["step"]) for g in old.param_groups if "step" in g for p in g["params"]}
    for group in optimizer.param_groups:
        if known := [steps[weight] for weight in group["params"] if weight in steps]:
            group.setdefault("step", max(known))


def _take_over_scale(state: dict[Any, Any], old: Mapping[Any, Any]) -> None:
    if STATE_KEY in old:
        state.setdefault(STATE_KEY, old[STATE_KEY])


class LinkedOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, relaxed: bool) -> None:
        self._level = logging.DEBUG if relaxed else logging.WARNING
        self._reading: tuple[list[Any], Mapping[str, float]] = ([], {})
        self._watch: ItemWatch | None = None
        """While it holds, so does the reading."""
        self._clipping: str | None = None
        self._extra_numbers: dict[str, float] = {}
        self._averages: dict[str, Tensor] = {}
        self.scaler: LossScaler | None = None
        """The scaler in use, unless the scale is a hyperparameter."""
        self._automatic = LossScaler()
        self._link(optimizer)
        self._seen = self._attributes()

    def replace(self, optimizer: torch.optim.Optimizer) -> None:
        """Go on with `optimizer`. One of the same kind takes over the state that it lacks."""
        if optimizer is not self._given:
            old, rules = self.optimizer, self._rules()
            self._link(optimizer)
            optimizer = self.optimizer
            if self._rules() == rules:
                _take_over_steps(optimizer, old)
                for _, weight in self._masters().pairs(optimizer):
                    if weight in old.state and not optimizer.state.get(weight):
                        optimizer.state[weight] = dict(old.state[weight])
            _take_over_scale(optimizer.state, old.state)
            if mixed_step_of(old) and not mixed_step_of(optimizer):
                warn(
                    "The new optimizer did not go through amp.initialize, so training goes on "
                    "without amp's loss scale and master weights. Change the old one's "
                    "param_groups instead."
                )
            if type(optimizer) is not type(old):
                self._seen |= self._attributes()
        for owner, name in sorted(self._attributes() - self._seen):
            self._report_ignored(owner, name)
            self._seen.add((owner, name))

    def parameters(self) -> list[Tensor]:
        """The optimizer's parameters, with the model's own in the place of each master."""
        if mixed := mixed_step_of(self.optimizer):
            mixed.complete_masters()  # A parameter may have been unfrozen.
        return [weight for weight, _ in self._masters().pairs(self.optimizer)]

    def refuse_second_scaler(self, automatic: bool) -> None:
        own = _own_scaler(self.optimizer)
        refuse_two_scalers(automatic, own.rule if own else None)

    def clip_with(self, kind: str, threshold: float) -> None:
        """Clip the gradients of later steps. A new threshold is free; a new kind recompiles."""
        clipping.check(kind, threshold)
        if kind != self._clipping:
            self._clipping, self._watch = kind, None
        self._set_number(names.CLIP_THRESHOLD, threshold)

    def average_weights(self, smoothing: float, start: Mapping[str, Tensor] | None = None) -> None:
        """Keep `e = smoothing * e + (1 - smoothing) * w` of each weight, after each update.

        An average that is not in `start` goes on as it is, or begins at its weight's value.
        """
        if not 0 <= smoothing <= 1:
            raise ValueError(f"smoothing must lie between 0 and 1, got {smoothing}.")
        for name, value in (start or {}).items():
            self._average_of(name, value).copy_(value.detach())
        self._set_number(names.SMOOTHING, smoothing)

    def averages(self) -> dict[str, Tensor]:
        """A float32 copy of each average, by its weight's name. The next step makes new ones."""
        return {name: average.clone() for name, average in self._averages.items()}

    def _average_of(self, name: str, weight: Tensor) -> Tensor:
        if name not in self._averages or self._averages[name].shape != weight.shape:
            with torch.inference_mode(False):
                self._averages[name] = weight.detach().to(torch.float32, copy=True)
        return self._averages[name]

    def _set_number(self, slot: str, number: float) -> None:
        if self._extra_numbers.get(slot) != number:
            self._extra_numbers[slot], self._watch = float(number), None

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
            if all(_is_immutable(tuple(_settings(holder).values())) for holder in holders):
                parts = (part for group in groups for part in (group, group["params"]))
                self._watch = ItemWatch([*holders[:2], groups, *parts])
        return self._reading

    def _read_groups(self) -> tuple[list[Any], Mapping[str, float]]:
        optimizer = self.optimizer
        scaler = _own_scaler(optimizer)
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

        groups = tuple(
            (
                self._read(group).update,
                trained(group),
            )
            for group in self.optimizer.param_groups
        )
        numbers, scaler = self.read()[1], _own_scaler(self.optimizer)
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
        self.scaler = _own_scaler(self.optimizer)
        if self.scaler is None and names.scaler("scale") in slots:
            self.scaler = self._automatic_scaler()
        if self.scaler:
            found |= {names.scaler(key): value for key, value in self.scaler.state.items()}
        for index, group in enumerate(self.optimizer.param_groups):
            if names.group_step(index) in slots:
                with torch.inference_mode(False):
                    group["step"] = torch.as_tensor(group.get("step", 0), dtype=torch.int64)
                found[names.group_step(index)] = group["step"]
        wide_moments.restore(self.optimizer)
        for update, members in plan.groups:
            for name in members:
                wanted = {names.moment(name, key): key for key, _ in update.state}
                if any(slot in slots for slot in wanted):
                    state = state_for(self.optimizer, precise[name], update)
                    found |= {slot: state[key] for slot, key in wanted.items()}
        if type(self.optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
            wide_moments.keep(self.optimizer)
        return found

    def _automatic_scaler(self) -> LossScaler:
        """Its state lives in the optimizer's, and starts at `loss_scaling` if that was given."""
        optimizer: Any = self.optimizer
        scale = float(vars(optimizer).get("loss_scaling", 1.0))
        attributes = vars(optimizer).get("variable_attrs")
        is_given = scale != 1 or (attributes and not attributes.isConstant("loss_scaling"))
        state = optimizer.state[STATE_KEY]
        for key, value in initial_state(scale if is_given else INITIAL_SCALE).items():
            state.setdefault(key, value)
        self._automatic.state = state
        return self._automatic

    def _link(self, given: torch.optim.Optimizer) -> None:
        _, read = reader_for(given)
        optimizer: torch.optim.Optimizer = innermost(given)
        base, _ = reader_for(optimizer)
        scaler = _own_scaler(optimizer)
        for group in optimizer.param_groups:
            read(given, group)  # Refuses a bad optimizer while the old one is still in place.
        self.optimizer, self._given, self._read = optimizer, given, functools.partial(read, given)
        self.scaler = scaler
        LINKS.add(self)
        self._watch = None
        # Schedulers warn if they step before `step` was called, which it never is here.
        vars(optimizer)["_opt_called"] = vars(given)["_opt_called"] = True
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
        recipes = (self._read(group) for group in self.optimizer.param_groups)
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
