"""The update program: unscale, check, clip, apply the optimizer, and commit all or nothing."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from poptorch_like.compiler import names
from poptorch_like.compiler.lower.lowerer import Lowerer
from poptorch_like.compiler.lower.rows import AddedRows, DistinctRows, MaskedRows, Rows, coalesced
from poptorch_like.ops.aten import rng
from poptorch_like.ops.ir import Builder, Graph, Origin, TensorType, Value
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.ir.variables import Variables
from poptorch_like.ops.optim import clipping, scaling, updates
from poptorch_like.ops.optim.rounding import round_stochastically
from poptorch_like.ops.registry import HALF_TYPES, compute_type
from poptorch_like.options.enums import MeanReductionStrategy, ReductionType
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Settings


@dataclass(frozen=True)
class OptimizerPlan:
    """All about an optimizer that shapes the programs. Its hyperparameters are inputs."""

    groups: tuple[tuple[updates.Update, tuple[str, ...]], ...] = ()
    """Each parameter group's update, and the names of its trainable parameters."""
    clips: bool = False
    """Whether the optimizer has a `max_grad_norm`."""
    scales_loss: bool = False
    """Whether its `loss_scaling` is a number other than 1."""
    scaler: scaling.ScaleRule | None = None
    """The rule of the scaler that it brings along."""
    clipping: str | None = None
    """The kind of clipping that follows `max_grad_norm`."""
    half_accumulators: bool = False
    masters: tuple[str, ...] = ()
    """The half parameters that follow a float32 master."""
    averaged: tuple[str, ...] = ()
    """The weights of which a moving average is kept."""
    own_step: bool = False
    """Whether the host calls the optimizer's `step()`, in place of the groups' updates."""
    hooked: tuple[str, ...] = ()
    """The weights whose post-accumulate-grad hooks the host runs. They imply `own_step`."""

    @property
    def trained(self) -> list[str]:
        """The weights whose gradients are needed."""
        members = (name for _, members in self.groups for name in members)
        return list(dict.fromkeys((*members, *self.hooked)))

    @functools.cached_property
    def sparse(self) -> dict[str, updates.Sparse]:
        """The weights that may get a sparse gradient, and how their rules take one."""

        def way(update: updates.Update) -> updates.Sparse:
            # A step of the user's around a rule may work on gradients in ways that need dense ones.
            is_wrapped = self.own_step and update.rule is not updates.unchanged
            is_dense = update.before or (is_wrapped and update.sparse != "required")
            return None if is_dense else update.sparse

        ways = [(name, way(update)) for update, members in self.groups for name in members]
        dense = {name for name, each in ways if each is None}
        return {name: each for name, each in ways if name not in dense}


class GradientSlots(NamedTuple):
    """The types of the slots that the micro-batches fill, each by the name of its weight."""

    dense: Mapping[str, TensorType]
    uses: Mapping[str, TensorType]
    """For the weights that get a gradient only in a branch of `cond`."""
    lookups: Mapping[str, TensorType]
    """For the dense gradients that stand for sparse ones."""
    sparse_rows: Mapping[str, TensorType]


def scale_rule(plan: OptimizerPlan, settings: Settings) -> scaling.ScaleRule | None:
    """The rule of the step's one scaler, if the scale is state and not a hyperparameter."""
    automatic = settings.training and settings.precision.automatic_loss_scaling
    refuse_two_scalers(automatic, plan.scaler)
    return scaling.ScaleRule() if automatic else plan.scaler


def refuse_two_scalers(automatic: bool, own: scaling.ScaleRule | None) -> None:
    if automatic and own:
        raise Error(
            "Two loss scalers on one model: setAutomaticLossScaling(True), and the one that the "
            "optimizer has from amp.initialize or as its loss_scaling.",
            fix="Keep one: remove the call to setAutomaticLossScaling.",
        )


def loss_scale(g: Builder, plan: OptimizerPlan, settings: Settings) -> Value:
    if scale_rule(plan, settings):
        return g.input(names.scaler("scale"), torch.float64)
    if plan.scales_loss:
        return g.input(names.LOSS_SCALE, torch.float64)
    return g.scalar(1, torch.float64)


def keeps_running_mean(plan: OptimizerPlan, settings: Settings) -> bool:
    """Whether gradients accumulate as a running mean. A sum would overflow a half accumulator."""
    running = settings.mean_strategy == MeanReductionStrategy.Running or plan.half_accumulators
    return running and settings.reduction == ReductionType.Mean


def update_program(
    plan: OptimizerPlan,
    settings: Settings,
    weights: Mapping[str, TensorType],
    gradients: GradientSlots,
    written: Sequence[str],
    uses_rng: bool,
    variables: Variables | None,
) -> Graph:
    """The program that advances every weight, moment and counter, or after a fault none.

    After an overflow only the scaler, the random state and what forward wrote have moved.
    `written` names the weights that forward changed.
    For an optimizer's own step, the program stops at the gradients and hands them to the host.
    """
    update = _Update(plan, settings, weights, written, variables)
    grads = update.unscaled(gradients)
    for name, count in gradients.uses.items():
        update.check_if_used(name, grads[name], count)
    rule = scale_rule(plan, settings)
    if rule and rule.dynamic:
        update.check_for_overflow(grads, rule)
    if settings.records_gradient_norm or plan.clips or plan.clipping == "norm":
        update.record_norm(grads)
    if plan.clips:
        grads = update.clipped(grads, "norm", names.MAX_GRAD_NORM)
    if plan.clipping:
        grads = update.clipped(grads, plan.clipping, names.CLIP_THRESHOLD)
    if plan.own_step:
        update.hand_over(grads)
        for name in written:
            update.keep_written(name)
        return update.finish(uses_rng)
    grads = update.transformed(grads)
    for index, (group, members) in enumerate(plan.groups):
        shared = {key: update.shared(key, grads, index) for key in group.shared}
        for name in (name for name in members if name in grads):
            update.step(name, grads[name], group, index, shared)
    for name in (name for name in written if name not in grads):
        update.keep_written(name)
    for name in plan.averaged:
        update.average(name)
    return update.finish(uses_rng)


class _Update:
    """Builds the update program. The nodes for a weight have the origin of its module."""

    def __init__(
        self,
        plan: OptimizerPlan,
        settings: Settings,
        weights: Mapping[str, TensorType],
        written: Sequence[str],
        variables: Variables | None,
    ) -> None:
        self._plan, self._settings, self._weights, self._written = plan, settings, weights, written
        self._lowerer = Lowerer(variables)
        self._g = g = self._lowerer.g
        self._outputs: dict[str, Value] = {}
        self._stepped: dict[str, Value] = {}
        self._healthy = g.input(names.FAULT, torch.int32).eq(0)
        self._finite = g.scalar(True, torch.bool)
        self._applies = self._healthy
        self._has_gradient: dict[str, Value] = {}
        """For each weight that gets a gradient only in some updates, whether this is one."""
        self._rows: dict[str, Rows] = defaultdict(Rows)
        """The part of each weight that its gradient covers."""
        self._rounds_stochastically = False

    def unscaled(self, gradients: GradientSlots) -> dict[str, Value]:
        """The accumulated gradients, averaged and at their true size."""
        g, plan, settings = self._g, self._plan, self._settings
        summed = settings.reduction == ReductionType.Mean and not keeps_running_mean(plan, settings)
        factor = g.scalar(1 / settings.micro_batches if summed else 1, torch.float64)
        factor = factor / loss_scale(g, plan, settings)
        grads = {k: g.input(names.gradient(k), *type_) for k, type_ in gradients.dense.items()}
        for name, type_ in gradients.lookups.items():
            self._set_origin(name)
            self._rows[name] = MaskedRows(g.input(names.lookups(name), *type_))
        grads |= {k: self._sparse(k, type_) for k, type_ in gradients.sparse_rows.items()}
        return self._times(grads, factor)

    def _sparse(self, name: str, rows_type: TensorType) -> Value:
        """The rows of a sparse gradient, at the size that an accumulator would have."""
        g, plan, settings = self._g, self._plan, self._settings
        self._set_origin(name)

        def joined(slot: str, *type_: Any) -> Value:
            slots = (names.of_micro_batch(slot, i) for i in range(settings.micro_batches))
            return g.concat([g.input(each, *type_) for each in slots], 0)

        indices = joined(names.sparse_indices(name), torch.int64, rows_type.shape[:1])
        rows = g.cast(joined(names.sparse_rows(name), *rows_type), compute_type(rows_type.dtype))
        dtype, (length, _) = self._weights[name]
        needs_sums = plan.clips or plan.clipping or settings.records_gradient_norm
        if plan.sparse[name] == "linear" and dtype not in HALF_TYPES and not needs_sums:
            self._rows[name] = AddedRows(indices, length)
        else:
            indices, rows = coalesced(self._lowerer, indices, rows, length)
            self._set_origin(name)
            self._rows[name] = DistinctRows(indices, length)
        return rows / settings.micro_batches if keeps_running_mean(plan, settings) else rows

    def check_if_used(self, name: str, grad: Value, count_type: TensorType) -> None:
        """Gate the weight's update by whether a micro-batch took a branch that uses it."""
        g = self._g
        self._set_origin(name)
        count = g.input(names.uses(name), *count_type)
        # A use that autograd's graph hides, as in a reentrant checkpoint, shows in the values.
        is_nonzero = g.reshape(g.any(~grad.eq(0), range(grad.rank)), ())
        self._has_gradient[name] = ~count.eq(0) | is_nonzero

    def hand_over(self, grads: Mapping[str, Value]) -> None:
        """Write what the host needs for the optimizer's own step."""
        self._outputs[NEXT + names.APPLIES] = self._applies
        for name, grad in grads.items():
            self._outputs[NEXT + names.final_gradient(name)] = grad
            if (indices := self._rows[name].indices()) is not None:
                self._outputs[NEXT + names.final_indices(name)] = indices
        for name, flag in self._has_gradient.items():
            self._outputs[NEXT + names.has_gradient(name)] = flag

    def check_for_overflow(self, grads: Mapping[str, Value], rule: scaling.ScaleRule) -> None:
        """Gate what follows by one verdict on all gradients, and tell it to the scaler."""
        g = self._g
        # Zero times a number is NaN just if that is not finite, and no sum of zeros overflows.
        overflow = g.apply("IsNaN", self._total(grads, lambda x: x * 0))
        self._finite = ~overflow
        self._applies = self._healthy & self._finite
        state = {key: g.input(names.scaler(key), dtype) for key, dtype in scaling.STATE.items()}
        moved = self._lowerer.call(
            rule, lambda x: rule.advance(x, x["overflow"]), state | {"overflow": overflow}
        )
        for key, value in moved.items():
            self._commit(names.scaler(key), value, self._healthy)

    def record_norm(self, grads: Mapping[str, Value]) -> None:
        self._commit(names.GRADIENT_NORM, self._norm(grads), self._healthy)

    def clipped(self, grads: Mapping[str, Value], kind: str, slot: str) -> dict[str, Value]:
        g, call = self._g, self._lowerer.call
        threshold = g.input(slot, torch.float64)
        if kind == "norm":
            inputs = {"grads_norm": self._norm(grads), "max_norm": threshold}
            return self._times(grads, call(kind, lambda x: updates.clip_factor(**x), inputs))
        clipped = {}
        for name, grad in grads.items():
            self._set_origin(name)
            inputs = {"grad": grad, "weight": self._precise(name), "threshold": threshold}
            clipped[name] = call(kind, lambda x: clipping.clip_alone(kind, **x), inputs)
        return clipped

    def transformed(self, grads: Mapping[str, Value]) -> dict[str, Value]:
        """The gradients after each group's `before` rule."""
        results = dict(grads)
        for group, (update, members) in enumerate(self._plan.groups):
            for name in members:
                if update.before and name in grads:
                    self._set_origin(name)
                    results[name], _ = self._apply(update.before, group, name, grads[name], {})
        return results

    def shared(self, key: str, grads: Mapping[str, Value], group: int) -> Value:
        """A scalar that the whole group's rules are given, as `Recipe.shared` names it."""
        g, slot = self._g, names.group_step(group)
        if key == "grads_norm":
            return self._norm(grads)
        g.origin = Origin()
        count = g.input(slot, torch.int64) + 1
        self._commit(slot, count, self._applies)
        return g.cast(count, torch.float64)

    def step(
        self, name: str, grad: Value, update: updates.Update, group: int, shared: dict[str, Value]
    ) -> None:
        self._set_origin(name)
        new, state = self._apply(update, group, name, grad, shared)
        self._set_origin(name)
        applies, is_due, rows = self._applies, self._finite, self._rows[name]
        if (has_gradient := self._has_gradient.get(name)) is not None:
            applies, is_due = applies & has_gradient, is_due & has_gradient
            new = self._g.where(has_gradient, new, self._precise(name))
            if update.state:
                state[names.STARTED] = self._g.scalar(True, torch.bool)
        if name in self._plan.masters:
            state[names.MASTER] = new
        for key, value in state.items():
            self._commit(names.moment(name, key), value, applies, name)
        # FusedAdam keeps its own master, under this key.
        rounded = self._rounded(name, new, name in self._plan.masters or "master_weight" in state)
        self._stepped[name] = rows.put(
            self._source(name), new if name in self._plan.masters else rounded
        )
        if name not in self._written:
            self._commit(names.weight(name), rounded, applies, name)
            return
        stored = self._stored(name)
        rounded = rows.put(stored, self._g.where(is_due, rounded, rows.take(stored)))
        for replica in range(self._settings.replication_factor):
            self._commit(names.of_replica(names.weight(name), replica), rounded, self._healthy)

    def keep_written(self, name: str) -> None:
        self._set_origin(name)
        for replica in range(self._settings.replication_factor):
            slot = names.of_replica(names.working(name), replica)
            working = self._g.input(slot, *self._weights[name])
            self._commit(names.of_replica(names.weight(name), replica), working, self._healthy)

    def average(self, name: str) -> None:
        g, slot = self._g, names.moment(name, names.AVERAGE)
        g.origin = Origin()
        smoothing = g.input(names.SMOOTHING, torch.float64)
        keep, take = (g.cast(share, torch.float32) for share in (smoothing, 1 - smoothing))
        self._set_origin(name)
        weight = self._stepped[name] if name in self._stepped else self._source(name)
        if weight.numel:
            old = g.input(slot, torch.float32, weight.shape)
            new = g.cast(weight, torch.float32)
            # Blending would let a constant drift, and turn an infinite one into NaN.
            self._commit(slot, g.where(old.eq(new), old, old * keep + new * take), self._applies)

    def finish(self, uses_rng: bool) -> Graph:
        g = self._g
        g.origin = Origin()
        if uses_rng or self._rounds_stochastically:
            self._commit(names.RANDOM, rng.random_state(g) + g.iota(2), self._healthy)
        return g.finish(self._outputs)

    def _set_origin(self, name: str) -> None:
        scope = None if self._settings.module_namescope else ""
        self._g.origin = Origin(module=name.rpartition(".")[0], scope=scope)

    def _commit(self, slot: str, value: Value, gate: Value, name: str | None = None) -> None:
        """With the `name` of a weight, `value` is the part that this weight's gradient covers."""
        old, rows = self._state(slot, TensorType.of(value), name)
        self._outputs[NEXT + slot] = rows.put(old, self._g.where(gate, value, rows.take(old)))

    def _state(self, slot: str, part: TensorType, name: str | None) -> tuple[Value, Rows]:
        """The whole of a slot of which the update works on such a part, and which part that is."""
        if name is None or name not in self._plan.sparse or not part.shape:
            return self._g.input(slot, *part), Rows()
        return self._g.input(slot, part.dtype, self._weights[name].shape), self._rows[name]

    def _stored(self, name: str) -> Value:
        source = names.working(name) if name in self._written else names.weight(name)
        return self._g.input(source, *self._weights[name])

    def _source(self, name: str) -> Value:
        """The weight's master if it has one, else the weight."""
        if name not in self._plan.masters:
            return self._stored(name)
        slot = names.moment(name, names.MASTER)
        return self._g.input(slot, torch.float32, self._weights[name].shape)

    def _precise(self, name: str) -> Value:
        """What the gradient covers of `_source`, in float32 or wider."""
        part = self._rows[name].take(self._source(name))
        return self._g.cast(part, compute_type(part.dtype))

    def _rounded(self, name: str, value: Value, has_master: bool) -> Value:
        dtype = self._weights[name].dtype
        loses_bits = dtype in HALF_TYPES and not has_master
        if not (loses_bits and self._settings.precision.stochastic_rounding):
            return self._g.cast(value, dtype)
        self._rounds_stochastically = True
        return round_stochastically(self._g, value, dtype, zlib.crc32(name.encode()))

    def _times(self, grads: Mapping[str, Value], factor: Value) -> dict[str, Value]:
        g, scaled = self._g, {}
        for name, grad in grads.items():
            dtype, g.origin = compute_type(grad.dtype), Origin()
            narrowed = g.cast(factor, dtype)
            self._set_origin(name)
            scaled[name] = g.cast(grad, dtype) * narrowed
        return scaled

    def _norm(self, grads: Mapping[str, Value]) -> Value:
        return self._g.apply("Sqrt", self._total(grads, lambda x: x * x))

    def _total(self, grads: Mapping[str, Value], term: Callable[[Value], Value]) -> Value:
        """The sum of `term` over every element of every gradient."""
        g, parts = self._g, []
        for name, grad in grads.items():
            self._set_origin(name)
            parts.append(g.reshape(g.sum(term(grad), range(grad.rank)), ()))
        g.origin = Origin()
        return sum((g.cast(part, torch.float64) for part in parts), g.scalar(0, torch.float64))

    def _apply(
        self,
        update: updates.Update,
        group: int,
        name: str,
        grad: Value,
        shared: Mapping[str, Value],
    ) -> tuple[Value, dict[str, Value]]:
        weight = self._precise(name)
        inputs = {"weight": weight, "grad": grad} | {f"hyper {k}": v for k, v in shared.items()}
        for key in update.hyperparameters:
            inputs[f"hyper {key}"] = self._g.input(names.hyper(group, key), torch.float64)
        state_types = update.state_types(TensorType.of(weight))
        for key, state_type in state_types.items():
            whole, rows = self._state(names.moment(name, key), state_type, name)
            inputs[f"state {key}"] = rows.take(whole)

        def run(x: dict[str, torch.Tensor]) -> Any:
            state = {key: x[f"state {key}"] for key in state_types}
            hyperparameters = {k: x[f"hyper {k}"] for k in (*update.hyperparameters, *shared)}
            return update.apply(x["weight"], x["grad"], state, hyperparameters)

        new_weight, new_state = self._lowerer.call(update, run, inputs)
        return new_weight, new_state
