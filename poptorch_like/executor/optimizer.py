"""An executor's view of the user's optimizer: its structure, hyperparameters and state."""

import itertools
import math
from collections.abc import Iterator, Mapping
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from poptorch_like import _torch, optim
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.python.guards import Guards
from poptorch_like.compiler.executable import Slot
from poptorch_like.compiler.lower.update import OptimizerPlan, refuse_two_scalers
from poptorch_like.executor import leftover_step, optimizer_state
from poptorch_like.executor.guards import contents_guards
from poptorch_like.executor.model import FoundWeights
from poptorch_like.executor.optimizer_notes import OptimizerNotes, settings_of
from poptorch_like.executor.own_step import OwnStep, accumulation_hooks, why_not_compiled
from poptorch_like.executor.update_extras import UpdateExtras
from poptorch_like.ops.optim import updates
from poptorch_like.optim import wide_moments
from poptorch_like.optim.eager import max_grad_norm_of
from poptorch_like.optim.masters import MasterWeights
from poptorch_like.optim.mixed import follow_amp, mixed_step_of, own_scaler
from poptorch_like.optim.recipes import (
    Recipe,
    has_rule,
    innermost,
    parameters_of,
    plain_step,
    reader_for,
)
from poptorch_like.optim.scaler import STATE_KEY, LossScaler
from poptorch_like.optim.several import as_one, members_of
from poptorch_like.options.errors import Error
from poptorch_like.options.log import warn
from poptorch_like.options.settings import Settings
from poptorch_like.runtime.state.lazy_sync import without_sync
from poptorch_like.runtime.state.zeros import Zeros

_WITHOUT_RULE = Recipe(updates.unchanged, {}, sparse="rows")
"""For an optimizer that has no update rule. It gets sparse gradients as in an eager loop."""
_IMMUTABLE = (int, float, str, torch.dtype, NoneType, LossScaler)


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def _has_half_accumulators(optimizer: torch.optim.Optimizer) -> bool:
    return vars(optimizer).get("accum_type") == torch.float16


class _Member:
    """One of an executor's optimizers. It is refused here if its rule cannot read it."""

    def __init__(self, given: Any) -> None:
        self.given, self.optimizer = given, innermost(given)
        self._reader = reader_for(given)[1] if has_rule(given) else None
        self.rules()

    def read(self, group: Mapping[str, Any]) -> Recipe:
        return self._reader(self.given, group) if self._reader else _WITHOUT_RULE

    def rules(self) -> set[Any]:
        """Equal for optimizers whose states mean the same."""
        if self._reader is None:
            return {type(self.optimizer)}
        recipes = map(self.read, self.optimizer.param_groups)
        return {(recipe.rule, recipe.flags.get("decoupled")) for recipe in recipes}


class LinkedOptimizer(UpdateExtras):
    """The optimizer of one executor, or its list of them, as a plan and the state to bind."""

    def __init__(self, model: nn.Module, optimizer: Any, relaxed: bool) -> None:
        super().__init__()
        self._model = model
        self._weights: Mapping[str, Tensor] = {}
        """Those of the latest plan."""
        self._own_step: OwnStep | None = None
        self._moments = optimizer_state.Moments()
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
            old, earlier = self.optimizer, self._members
            self._link(optimizer)
            new = self.optimizer
            for heir, member in itertools.product(self._members, earlier):
                if heir.rules() == member.rules():
                    optimizer_state.take_over_moments(heir.optimizer, member.optimizer)
            optimizer_state.take_over_scale(new, old)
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
        for mixed in filter(None, map(mixed_step_of, self._optimizers)):
            mixed.complete_masters()  # A parameter may have been unfrozen.
        return [weight for weight, _ in self._masters().pairs(self.optimizer)]

    def as_given(self) -> Any:
        """The user's optimizer, or a list of them."""
        members = members_of(self._given)
        return members if len(members) > 1 else self._given

    def owns(self, item: object) -> bool:
        """Whether `item` is this executor's scaler, or one of its optimizers."""
        return any(item is own for own in (self.scaler, *self._optimizers))

    def refuse_second_scaler(self, automatic: bool) -> None:
        own = own_scaler(self.optimizer)
        refuse_two_scalers(automatic, own.rule if own else None)

    def forces_running_mean(self) -> bool:
        """PopTorch's rule: half accumulators do, unless they are SGD's velocity too."""
        is_combined = vars(self.optimizer).get("use_combined_accum", False)
        return _has_half_accumulators(self.optimizer) and not is_combined

    def _invalidate(self) -> None:
        self._guard = self._compilable = None

    def _masters(self) -> MasterWeights:
        mixed = mixed_step_of(self.optimizer)
        return mixed.masters if mixed else MasterWeights()

    def read(self) -> tuple[list[Any], Mapping[str, float]]:
        """The present structure, to compare with an earlier one, and the hyperparameter slots."""
        stamp = [_torch.hooks_made(), *(getattr(type(x), "step", None) for x in self._optimizers)]
        if self._guard is not None and stamp == self._stamp and self._guard.holds():
            return self._reading
        before, self._guard, self._stamp = self._reading, None, stamp
        self._reading = self._read_groups()
        # A reading that has just changed, as under a scheduler, will change again, so it gets no
        # guard. Nor does an optimizer that runs its own step: no guard sees that a hook is removed.
        if self._reading == before and self._compilable:
            groups = self.optimizer.param_groups
            attributes = [vars(layer) for layer in self._layers]
            holders = [*attributes, *groups]
            # A learning rate that is a tensor, say, can change without being assigned.
            if all(_is_immutable(tuple(settings_of(holder).values())) for holder in holders):
                parts = (part for group in groups for part in (group, group["params"]))
                lists = (optimizer.param_groups for optimizer in self._optimizers)
                self._guard = Guards(contents_guards([*attributes, *lists, *parts]))
        return self._reading

    def _read_groups(self) -> tuple[list[Any], Mapping[str, float]]:
        optimizer = self.optimizer
        scaler = own_scaler(optimizer)
        scale = 1.0 if scaler else float(vars(optimizer).get("loss_scaling", 1.0))
        is_own = self._needs_own_step()
        # Only the steps of torch's own classes are sure to leave this attribute to us.
        is_torchs = getattr(plain_step(self._given), "__module__", "").startswith("torch.optim.")
        limit = max_grad_norm_of(optimizer) if is_torchs or not is_own else math.inf
        if not (limit >= 0 and 0 < scale < math.inf):
            raise Error(
                f"max_grad_norm is {limit} and loss_scaling is {scale}, but both must be positive "
                "numbers, and the scale finite."
            )
        structure: list[Any] = [id(each.state) for each in self._optimizers]
        structure += (
            limit < math.inf,
            scale != 1,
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
        for index, (_, group, recipe) in enumerate(self._groups()):
            structure.append((recipe.update, id(group.get("step")), *map(id, group["params"])))
            earlier = recipe.before.numbers if recipe.before else {}
            for key, number in {**earlier, **recipe.numbers}.items():
                hyper[names.hyper(index, key)] = number
        return structure, hyper

    def _groups(self) -> Iterator[tuple[torch.optim.Optimizer, dict[str, Any], Recipe]]:
        """For each parameter group: its optimizer, the group itself, and its recipe."""
        for member in self._members:
            for group in member.optimizer.param_groups:
                yield member.optimizer, group, member.read(group)

    def plan(self, found: FoundWeights) -> OptimizerPlan:
        self._weights = weights = found.all
        self._invalidate()
        name_of, model_of = self._names(weights), self._masters().model_of

        def trained(group: Mapping[str, Any]) -> tuple[str, ...]:
            members = (p for p in group["params"] if model_of.get(p, p).requires_grad)
            return tuple(dict.fromkeys(name_of[id(p)] for p in members))

        groups = tuple((recipe.update, trained(group)) for _, group, recipe in self._groups())
        hyper, scaler = self.read()[1], own_scaler(self.optimizer)
        plan = OptimizerPlan(
            groups,
            clips=hyper[names.MAX_GRAD_NORM] < math.inf,
            scales_loss=hyper[names.LOSS_SCALE] != 1,
            scaler=scaler.rule if scaler else None,
            clipping=self._clipping,
            half_accumulators=_has_half_accumulators(self.optimizer),
            masters=tuple(name_of[id(master)] for master in model_of if id(master) in name_of),
            averaged=tuple(found.of_model) if names.SMOOTHING in hyper else (),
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
        steps = [(vars(x).get("step"), vars(x).get("max_grad_norm")) for x in self._layers]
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

    def bound_state(self) -> list[dict[Any, Any]]:
        """The part of each `optimizer.state` to which programs may be bound."""
        states: list[dict[Any, Any]] = [optimizer.state for optimizer in self._optimizers]
        return [{STATE_KEY: states[0].get(STATE_KEY, {})}] if self._own_step else states

    def before_run(self) -> None:
        if mixed := mixed_step_of(self.optimizer):
            mixed.masters.follow_model()

    def note_run(self) -> None:
        if mixed := mixed_step_of(self.optimizer):
            mixed.masters.note_step()
        self._moments.publish()
        while self._unwatched:
            leftover_step.watch(self._unwatched.pop())
        if self.scaler:
            self.scaler.warn_if_low()

    def _names(self, weights: Mapping[str, Tensor]) -> dict[int, str]:
        """By the id of each parameter of the optimizer, its name or that of its model's one."""
        name_of = {id(weight): name for name, weight in weights.items()}
        return {id(own): name_of[id(p)] for p, own in self._masters().pairs(self.optimizer)}

    def without_state(self, weights: Mapping[str, Tensor]) -> set[str]:
        """The names of those of these weights for which no optimizer has state yet."""
        started = {id(x) for each in self._optimizers for x, own in each.state.items() if own}
        master_of = self._masters().master_of
        return {name for name, x in weights.items() if id(master_of.get(x, x)) not in started}

    def moments(
        self,
        plan: OptimizerPlan,
        weights: Mapping[str, Tensor],
        slots: Mapping[str, Slot],
        zeros: Zeros,
    ) -> dict[str, Tensor]:
        """The tensors for an executable's optimizer slots, made where they do not exist yet."""
        name_of = self._names(weights)
        for optimizer in self._optimizers:
            if isinstance(optimizer, optim.Optimizer):
                listed = enumerate(parameters_of(optimizer))
                optimizer._name_parameters({i: name_of[id(weight)] for i, weight in listed})
        gradients = (
            slot(name) for name in plan.trained for slot in (names.gradient, names.sparse_rows)
        )
        if not any(slot in slots for slot in gradients):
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
        with wide_moments.unrounded(self._optimizers):
            for (owner, _, recipe), (_, members) in zip(self._groups(), plan.groups, strict=True):
                for name in members:
                    found |= self._moments.of(owner, recipe, name, precise[name], slots, zeros)
        for optimizer in self._optimizers if plan.own_step else ():
            for state in optimizer.state.values():
                optimizer_state.make_whole(state, state)
            wide_moments.narrow(optimizer)
        return found

    def _link(self, given: Any) -> None:
        # What refuses a bad optimizer comes first, while the old one is still in place.
        given = as_one(given)
        optimizer: torch.optim.Optimizer = innermost(given)
        members = [*map(_Member, members_of(given))]
        for member in members:
            follow_amp(self._model, member.optimizer)
        self.scaler = own_scaler(optimizer)
        self.optimizer, self._given, self._members = optimizer, given, members
        self._optimizers = [member.optimizer for member in members]
        """Those that hold groups and state: a list's members, without wrappers such as LARC."""
        self._unwatched = list(self._optimizers)
        self._layers = [*members_of(given), *self._optimizers]
        """The optimizers and their wrappers, since either may have settings or a `step`."""
        self._invalidate()
        # Schedulers warn if they step before `step` was called, which a compiled update never does.
        _torch.note_step(*self._layers)
        if has_rule(given):
            self._notes.on_link(optimizer)
