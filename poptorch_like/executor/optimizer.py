"""An executor's view of the user's optimizer: its structure, hyperparameters and state."""

import abc
import functools
import inspect
import logging
import math
from collections.abc import Callable, Container, Iterable, Mapping
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from poptorch_like import _torch, optim
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.python.guards import Guards
from poptorch_like.compiler.lower.update import OptimizerPlan, refuse_two_scalers
from poptorch_like.executor.guards import contents_guards
from poptorch_like.executor.own_step import OwnStep, accumulation_hooks, why_not_compiled
from poptorch_like.ops.optim import clipping, updates
from poptorch_like.ops.optim.scaling import INITIAL_SCALE, initial_state
from poptorch_like.optim import wide_moments
from poptorch_like.optim.masters import MasterWeights
from poptorch_like.optim.mixed import follow_amp, mixed_step_of
from poptorch_like.optim.recipes import (
    Recipe,
    has_rule,
    innermost,
    plain_step,
    reader_for,
    state_for,
)
from poptorch_like.optim.scaler import STATE_KEY, LossScaler
from poptorch_like.optim.several import OptimizerList, members_of
from poptorch_like.options.errors import Error
from poptorch_like.options.group import require
from poptorch_like.options.log import logger, warn
from poptorch_like.options.settings import Settings
from poptorch_like.runtime.state.lazy_sync import without_sync

_IMMUTABLE = (int, float, str, torch.dtype, NoneType, LossScaler)
_NOT_SETTINGS = {
    *("state", "param_groups", "defaults", "variable_attrs", "optim"),
    *("step", "zero_grad", "add_param_group"),
    *("params", "param_names"),
}
_ALWAYS_READ = {"loss_scaling", "max_grad_norm"}


class UpdateExtras(abc.ABC):
    """What an update does beside the optimizer's rule: clip gradients, and average weights.

    These settings belong to the executor, so they outlast `setOptimizer`.
    """

    def __init__(self) -> None:
        self._clipping: str | None = None
        self._extra_hyperparameters: dict[str, float] = {}
        self._averages: dict[str, Tensor] = {}

    @abc.abstractmethod
    def _outdate(self) -> None:
        """Make the next call read the settings again."""

    def clip_with(self, kind: str, threshold: float) -> None:
        """Clip the gradients of later steps. A new threshold is free; a new kind recompiles."""
        clipping.check(kind, threshold)
        if kind != self._clipping:
            self._clipping = kind
            self._outdate()
        self._set_hyperparameter(names.CLIP_THRESHOLD, threshold)

    def average_weights(self, smoothing: float, start: Mapping[str, Tensor] | None = None) -> None:
        """Keep `e = smoothing * e + (1 - smoothing) * w` of each weight, after each update.

        An average that is not in `start` goes on as it is, or begins at its weight's value.
        """
        if not 0 <= smoothing <= 1:
            raise ValueError(f"smoothing must lie between 0 and 1, got {smoothing}.")
        for name, value in (start or {}).items():
            self._average_of(name, value).copy_(value.detach())
        self._set_hyperparameter(names.SMOOTHING, smoothing)

    def averages(self) -> dict[str, Tensor]:
        """A float32 copy of each average, by its weight's name. The next step makes new ones."""
        return {name: average.clone() for name, average in self._averages.items()}

    def _average_of(self, name: str, weight: Tensor) -> Tensor:
        if name not in self._averages or self._averages[name].shape != weight.shape:
            with torch.inference_mode(False):
                self._averages[name] = weight.detach().to(torch.float32, copy=True)
        return self._averages[name]

    def _advance_average(self, name: str, weight: Tensor) -> None:
        """What the update program does to an average, for a weight that the host has updated."""
        old, new = self._average_of(name, weight), weight.float()
        share = 1 - self._extra_hyperparameters[names.SMOOTHING]
        old.copy_(old.where(old == new, old.lerp(new, share)))

    def _set_hyperparameter(self, slot: str, number: float) -> None:
        if self._extra_hyperparameters.get(slot) != number:
            self._extra_hyperparameters[slot] = float(number)
            self._outdate()


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def _has_half_accumulators(optimizer: torch.optim.Optimizer) -> bool:
    return vars(optimizer).get("accum_type") == torch.float16


class LinkedOptimizer(UpdateExtras):
    """The optimizer of one executor, or its list of them, as a plan and the state to bind."""

    def __init__(self, model: nn.Module, optimizer: Any, relaxed: bool) -> None:
        super().__init__()
        self._model = model
        self._weights: Mapping[str, Tensor] = {}
        """Those of the latest plan."""
        self._own_step: OwnStep | None = None
        self._unstarted = UnstartedState()
        self._notes = OptimizerNotes(relaxed)
        self._reading: tuple[list[Any], Mapping[str, float]] = ([], {})
        self._guard: Guards | None = None
        """While it holds and the stamp is the same, the reading holds too."""
        self._stamp: object = None
        self._compilable: object = None
        """All that `why_own_step` depends on, as it was when that last found no reason."""
        self.scaler: LossScaler | None = None
        """The scaler in use, unless the scale is a hyperparameter."""
        self._automatic = LossScaler()
        self._link(optimizer)

    def replace(self, optimizer: Any) -> None:
        """Go on with `optimizer`. One of the same kind takes over the state that it lacks."""
        if optimizer is not self._given:
            old, rules = self.optimizer, self._rules()
            self._link(optimizer)
            new = self.optimizer
            if self._rules() == rules and not isinstance(new, OptimizerList):
                weights = (own for _, own in self._masters().pairs(new))
                take_over_moments(new, old, weights)
            take_over_scale(new, old)
            if mixed_step_of(old) and not mixed_step_of(new):
                warn(
                    "The new optimizer did not go through amp.initialize, so training goes on "
                    "without amp's loss scale and master weights. Change the old one's "
                    "param_groups instead."
                )
        if has_rule(self._given):
            self._notes.report_new_attributes(self.optimizer)

    def parameters(self) -> list[Tensor]:
        """The optimizer's parameters, with the model's own in the place of each master."""
        for mixed in filter(None, map(mixed_step_of, members_of(self.optimizer))):
            mixed.complete_masters()  # A parameter may have been unfrozen.
        return [weight for weight, _ in self._masters().pairs(self.optimizer)]

    def owns(self, item: object) -> bool:
        """Whether `item` is this executor's scaler, or one of its optimizers."""
        return any(item is own for own in (self.scaler, *map(innermost, members_of(self._given))))

    def refuse_second_scaler(self, automatic: bool) -> None:
        own = own_scaler(self.optimizer)
        refuse_two_scalers(automatic, own.rule if own else None)

    def forces_running_mean(self) -> bool:
        """PopTorch's rule: half accumulators do, unless they are SGD's velocity too."""
        is_combined = vars(self.optimizer).get("use_combined_accum", False)
        return _has_half_accumulators(self.optimizer) and not is_combined

    def _outdate(self) -> None:
        self._guard = self._compilable = None

    def _masters(self) -> MasterWeights:
        mixed = mixed_step_of(self.optimizer)
        return mixed.masters if mixed else MasterWeights()

    def read(self) -> tuple[list[Any], Mapping[str, float]]:
        """The present structure, to compare with an earlier one, and the hyperparameter slots."""
        stamp = _torch.hooks_made(), getattr(type(self.optimizer), "step", None)
        if self._guard is not None and stamp == self._stamp and self._guard.holds():
            return self._reading
        before, self._guard, self._stamp = self._reading, None, stamp
        self._reading = self._read_groups()
        # What has just changed, as under a scheduler, will change again: a guard would not pay.
        if self._reading == before and not self._own_step:
            groups = self.optimizer.param_groups
            holders = [vars(self.optimizer), vars(self._given), *groups]
            # A learning rate that is a tensor, say, can change without being assigned.
            if all(_is_immutable(tuple(settings_of(holder).values())) for holder in holders):
                parts = (part for group in groups for part in (group, group["params"]))
                self._guard = Guards(contents_guards([*holders[:2], groups, *parts]))
        return self._reading

    def _read_groups(self) -> tuple[list[Any], Mapping[str, float]]:
        optimizer = self.optimizer
        scaler = own_scaler(optimizer)
        scale = 1.0 if scaler else float(vars(optimizer).get("loss_scaling", 1.0))
        is_own = self._needs_own_step()
        # Only the steps of torch's own classes are sure to leave this attribute to us.
        is_torchs = getattr(plain_step(self._given), "__module__", "").startswith("torch.optim.")
        attributes = vars(optimizer) if is_torchs or not is_own else {}
        limit = float(attributes.get("max_grad_norm", math.inf))
        if not (limit >= 0 and 0 < scale < math.inf):
            raise Error(
                f"max_grad_norm is {limit} and loss_scaling is {scale}, but both must be positive "
                "numbers, and the scale finite."
            )
        structure: list[Any] = [id(optimizer.state), limit < math.inf, scale != 1]
        structure += (
            scaler,
            self._clipping,
            *self._extra_hyperparameters,
            _has_half_accumulators(optimizer),
            is_own and self._hooked(),
        )
        hyper = {
            names.LOSS_SCALE: scale,
            names.MAX_GRAD_NORM: limit,
        } | self._extra_hyperparameters
        for index, group in enumerate(optimizer.param_groups):
            recipe = self._read(group)
            structure.append((recipe.update, id(group.get("step")), *map(id, group["params"])))
            earlier = recipe.before.numbers if recipe.before else {}
            for key, number in {**earlier, **recipe.numbers}.items():
                hyper[names.hyper(index, key)] = number
        return structure, hyper

    def plan(self, weights: Mapping[str, Tensor]) -> OptimizerPlan:
        self._weights = weights
        self._outdate()
        name_of, model_of = self._names(weights), self._masters().model_of

        def trained(group: Mapping[str, Any]) -> tuple[str, ...]:
            members = (p for p in group["params"] if model_of.get(p, p).requires_grad)
            return tuple(dict.fromkeys(name_of[id(p)] for p in members))

        groups = tuple((self._read(g).update, trained(g)) for g in self.optimizer.param_groups)
        hyper, scaler = self.read()[1], own_scaler(self.optimizer)
        averaged = weights if names.SMOOTHING in hyper else ()
        plan = OptimizerPlan(
            groups,
            clips=hyper[names.MAX_GRAD_NORM] < math.inf,
            scales_loss=hyper[names.LOSS_SCALE] != 1,
            scaler=scaler.rule if scaler else None,
            clipping=self._clipping,
            half_accumulators=_has_half_accumulators(self.optimizer),
            masters=tuple(name_of[id(master)] for master in model_of if id(master) in name_of),
            averaged=tuple(name for name in averaged if not name.startswith("<")),
            own_step=bool(self.why_own_step()),
            hooked=self._hooked(),
        )
        self._own_step = None
        if plan.own_step:
            self._own_step = OwnStep(self._given, plan, weights, self._masters())
        return plan

    def why_own_step(self) -> str | None:
        """Why the update is left to the optimizer's `step()`, or None if it is compiled."""
        if reason := why_not_compiled(self._given):
            return reason
        return next((f"{name} has a post-accumulate-grad hook" for name in self._hooked()), None)

    def _needs_own_step(self) -> bool:
        """Under a scheduler every call asks this, so the usual answer is remembered."""
        steps = vars(self._given).get("step"), vars(self.optimizer).get("step")
        listed = [[*map(id, group["params"])] for group in self.optimizer.param_groups]
        facts = (self._stamp, steps, listed)
        if facts != self._compilable:
            self._compilable = None if self.why_own_step() else facts
        return self._compilable is None

    def _hooked(self) -> tuple[str, ...]:
        with without_sync():
            trainable = ((k, weight) for k, weight in self._weights.items() if weight.requires_grad)
            return tuple(name for name, weight in trainable if accumulation_hooks(weight))

    def require_compiled(self, action: str) -> None:
        """Refuse an `action` that needs the whole update as a program."""
        if reason := self.why_own_step():
            raise Error(
                f"Cannot {action}: {reason}, so the update is Python's, and no file can hold it.",
                fix="Checkpoint with the model's and the optimizer's state_dict(), and use "
                "enableExecutableCaching. register_update_rule compiles an optimizer of your own.",
            )

    def run_hooks(self, settings: Settings, slots: Mapping[str, Tensor]) -> None:
        """The host step that runs the weights' post-accumulate-grad hooks."""
        assert self._own_step is not None
        scale = self.scaler.scale if self.scaler else self._reading[1][names.LOSS_SCALE]
        self._own_step.run_hooks(slots, settings, scale)

    def step(self, settings: Settings, slots: Mapping[str, Tensor]) -> None:
        """The host step that calls the optimizer, and then does what follows an update."""
        assert self._own_step is not None
        if self._own_step.step(slots):
            for name in self._own_step.plan.averaged:
                self._advance_average(name, self._own_step.precise(name))
        self._own_step.fill_anchors(slots, settings)

    def bound_state(self) -> dict[Any, Any]:
        """The part of `optimizer.state` to which programs may be bound."""
        state: dict[Any, Any] = self.optimizer.state
        return {STATE_KEY: state.get(STATE_KEY, {})} if self._own_step else state

    def before_run(self) -> None:
        if mixed := mixed_step_of(self.optimizer):
            mixed.masters.follow_model()

    def note_run(self) -> None:
        if mixed := mixed_step_of(self.optimizer):
            mixed.masters.note_step()
        self._unstarted.publish(self.optimizer)
        if self.scaler:
            self.scaler.warn_if_low()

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
        if not any(names.gradient(name) in slots for name in plan.trained):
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
            self.scaler.state = automatic_scale(self.optimizer)
        if self.scaler:
            found |= {names.scaler(key): value for key, value in self.scaler.state.items()}
        found |= group_steps(self.optimizer, slots)
        return found | weight_moments(self.optimizer, plan, precise, slots, self._unstarted)

    def _link(self, given: Any) -> None:
        # What refuses a bad optimizer comes first, while the old one is still in place.
        given = _checked(given)
        optimizer: torch.optim.Optimizer = innermost(given)
        read = functools.partial(reader_for(given)[1], given) if has_rule(given) else _without_rule
        for group in optimizer.param_groups:
            read(group)
        for member in members_of(given):
            follow_amp(self._model, innermost(member))
        self.scaler = own_scaler(optimizer)
        self.optimizer, self._given = optimizer, given
        self._read: Callable[[Mapping[str, Any]], Recipe] = read
        self._outdate()
        # Schedulers warn if they step before `step` was called, which a compiled update never does.
        _torch.note_step(optimizer, given)
        if has_rule(given):
            self._notes.on_link(optimizer)

    def _rules(self) -> set[Any]:
        """Equal for optimizers whose states mean the same."""
        if not has_rule(self._given):
            return {type(self.optimizer)}
        recipes = (self._read(group) for group in self.optimizer.param_groups)
        return {(recipe.rule, recipe.flags.get("decoupled")) for recipe in recipes}


def _checked(given: Any) -> Any:
    """`given`, or one optimizer that stands for the list of them."""
    members = list(given) if isinstance(given, list | tuple) else [given]
    require(bool(members), "The list of optimizers is empty")
    for member in members:
        name = type(member).__name__
        require(
            all(hasattr(member, part) for part in ("param_groups", "state", "step")),
            f"Unsupported optimizer type {name}: pass a torch.optim.Optimizer, or a list of them",
        )
        if isinstance(member, torch.optim.SparseAdam):
            raise Error(f"{name} needs sparse gradients, and ours are dense.", fix="Use Adam.")
        try:
            if hasattr(type(member), "step"):
                inspect.signature(type(member).step).bind(member)
        except TypeError as error:
            raise Error(
                f"{name}.step() needs arguments ({error}), but a training step passes none: it "
                "cannot run the model again for a closure.",
                fix="Use an optimizer that steps from the gradients alone, or an eager loop.",
            ) from None
    return members[0] if len(members) == 1 else OptimizerList(members)


def _without_rule(group: Mapping[str, Any]) -> Recipe:
    return Recipe(updates.unchanged, {})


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


class UnstartedState:
    """Keeps a weight's state out of the optimizer until its first gradient, as an eager step does.

    This concerns the weights that get a gradient only in a branch of `cond`.
    """

    def __init__(self) -> None:
        self._waiting: dict[Tensor, dict[str, Any]] = {}
        self._flags: dict[Tensor, Tensor] = {}
        """For each weight, the scalar that its first update sets."""

    def entry(self, optimizer: Optimizer, weight: Tensor) -> tuple[dict[str, Any], Tensor]:
        """The dict that holds the weight's state for now, and its flag."""
        has_started = bool(optimizer.state.get(weight))
        with torch.inference_mode(False):
            flag = self._flags.setdefault(weight, torch.tensor(False)).fill_(has_started)
        if not has_started:
            return self._waiting.setdefault(weight, {}), flag
        self._waiting.pop(weight, None)
        return optimizer.state[weight], flag

    def publish(self, optimizer: Optimizer) -> None:
        """Move the state of the weights that have been updated into the optimizer."""
        for weight in [weight for weight in self._waiting if self._flags[weight]]:
            optimizer.state[weight] = self._waiting.pop(weight)


def weight_moments(
    optimizer: Optimizer,
    plan: OptimizerPlan,
    weights: Mapping[str, Tensor],
    slots: Container[str],
    unstarted: UnstartedState,
) -> dict[str, Tensor]:
    """By slot, the state of each weight that is updated. `weights` are the optimizer's own."""
    found: dict[str, Tensor] = {}
    if not plan.own_step:
        wide_moments.restore(optimizer)
    for update, members in plan.groups:
        for name in members:
            wanted = {names.moment(name, key): key for key, _ in update.state}
            if not any(slot in slots for slot in wanted):
                continue
            if (flag := names.moment(name, names.STARTED)) in slots:
                state, found[flag] = unstarted.entry(optimizer, weights[name])
            else:
                state = optimizer.state[weights[name]]
            state_for(state, weights[name], update)
            found |= {slot: state[key] for slot, key in wanted.items()}
    if plan.own_step:
        wide_moments.narrow(optimizer)
    elif type(optimizer).load_state_dict is Optimizer.load_state_dict:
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


def settings_of(holder: Mapping[str, Any]) -> dict[str, Any]:
    """Those entries of a group, or attributes of an optimizer, that may steer the update."""
    return {k: v for k, v in holder.items() if k not in _NOT_SETTINGS and k[:1] != "_"}


def _attributes(optimizer: Optimizer) -> set[tuple[str, str]]:
    found = {("optimizer", key) for key in settings_of(vars(optimizer)).keys() - _ALWAYS_READ}
    for index, group in enumerate(optimizer.param_groups):
        own = settings_of(group).keys() - optimizer.defaults.keys()
        found |= {(f"group {index}", key) for key in own}
    return found


class OptimizerNotes:
    """Tells the user which attributes of an optimizer a compiled step ignores.

    An attribute that an optimizer has when its class is first seen is taken to be its own.
    """

    def __init__(self, relaxed: bool) -> None:
        self._level = logging.DEBUG if relaxed else logging.WARNING
        self._class: type | None = None
        self._seen: set[tuple[str, str]] = set()

    def on_link(self, optimizer: Optimizer) -> None:
        if type(optimizer) is not self._class:
            self._class = type(optimizer)
            self._seen |= _attributes(optimizer)
        for index, group in enumerate(optimizer.param_groups):
            for name in sorted(group.keys() & getattr(optimizer, "_WIDE", {}).keys()):
                self._report(optimizer, f"group {index}", name)

    def report_new_attributes(self, optimizer: Optimizer) -> None:
        for owner, name in sorted(_attributes(optimizer) - self._seen):
            self._report(optimizer, owner, name)

    def _report(self, optimizer: Optimizer, owner: str, name: str) -> None:
        self._seen.add((owner, name))
        cls = type(optimizer).__name__
        logger.log(self._level, "Ignoring unexpected %s attribute in %s: %s", owner, cls, [name])
