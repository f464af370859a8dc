"""Joins a capture, the optimizer and the batching options into an `Executable`."""

from collections.abc import Callable, Iterable, Mapping

import torch

from poptorch_like.compiler import names
from poptorch_like.compiler.capture.model import Capture
from poptorch_like.compiler.capture.tracer.graph import outputs_of
from poptorch_like.compiler.executable import (
    FORWARD,
    GRADIENT_HOOKS,
    OPTIMIZER_STEP,
    Executable,
    HostStep,
    Result,
    Role,
    Slot,
)
from poptorch_like.compiler.lower import schedule, sparse, traps
from poptorch_like.compiler.lower.anchors import Anchors
from poptorch_like.compiler.lower.counts import count_outputs, finish_at_capacity
from poptorch_like.compiler.lower.lowerer import Lowerer
from poptorch_like.compiler.lower.slots import state_slots
from poptorch_like.compiler.lower.update import (
    GradientSlots,
    OptimizerPlan,
    keeps_running_mean,
    loss_scale,
    scale_rule,
    update_program,
)
from poptorch_like.ops.autocast.casting import casting_disabled
from poptorch_like.ops.ir import Graph, Origin, TensorType, Value
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.registry import Check, Lowering, compute_type
from poptorch_like.options.enums import OutputMode
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Settings


@casting_disabled()
def build_executable(captured: Capture, plan: OptimizerPlan, settings: Settings) -> Executable:
    """The executable of a step: a program for one micro-batch, and one that commits the update."""
    produced = outputs_of(captured.module)
    written = [name for name in captured.weights if names.working(name) in produced]
    anchors = Anchors(captured, plan, settings)
    first, checks = _micro_batch_program(captured, written, plan, settings, anchors)
    slots_of = (names.gradient, names.uses, names.lookups, names.sparse_rows)
    gradients = GradientSlots(*(_output_types(first, each, captured.weights) for each in slots_of))
    uses_rng = names.RANDOM in first.inputs
    weights = {name: each.as_reals for name, each in captured.weights.items()}
    if refused := [name for name in plan.averaged if weights[name] != captured.weights[name]]:
        raise Error(
            f"A moving average of the complex weight {refused[0]} cannot be kept.",
            fix="Store it as real pairs, and call torch.view_as_complex in forward.",
        )
    update = update_program(
        plan, settings, weights, gradients, written, uses_rng, captured.variables
    )
    programs = {schedule.GRADIENT if settings.training else FORWARD: first}
    if update.outputs:
        programs[schedule.UPDATE] = anchors.in_update(update)

    slots = state_slots(programs, weights, written, plan, settings)
    rows: dict[str, list[int]] = {}
    inputs = [names.input_(i) for i in range(len(captured.inputs))]
    for slot, tensor_type in zip(inputs, captured.inputs, strict=True):
        slots[slot] = Slot(Role.INPUT, tensor_type, settings.micro_batches_per_call)
        rows[slot] = list(range(settings.micro_batches_per_call))

    def stream_rows(slot: str, written_rows: list[int]) -> None:
        rows[slot] = written_rows
        slots[slot] = Slot(Role.OUTPUT, slots[slot].type, max(written_rows) + 1)

    def stream(slot: str, mode: OutputMode, each_row: bool = False) -> Result:
        rows[slot], result = schedule.output_layout(slot, mode, settings.output_period, settings)
        dtype, shape = produced[slot].meta["type"]
        if NEXT + names.true_shape(slot) in first.outputs:
            stream_rows(names.true_shape(slot), rows[slot])
            # No program writes a tensor without elements.
            held = first.outputs.get(NEXT + slot)
            shape = (0,) * len(shape) if held is None else held.shape[: len(shape)]
        slots[slot] = Slot(Role.OUTPUT, TensorType(dtype, shape), max(rows[slot]) + 1)
        # What follows from sizes alone is the same in each micro-batch, as a constant is.
        differs = produced[slot].meta["varies"] and "symbols" not in produced[slot].meta
        return result if each_row or differs else Result(slot, 1)

    results = [stream(slot, settings.output_mode) for slot in captured.results]
    results += [stream(slot, OutputMode.All, each_row=True) for slot in captured.stored]
    written_inputs = {
        i: stream(names.written_input(i), OutputMode.All).slot
        for i in range(len(inputs))
        if names.written_input(i) in produced
    }
    for slot in (slot for each in captured.prints for slot in (each.slot, *each.conditions)):
        stream(slot, OutputMode.All)
    if names.COUNTS in slots:
        stream_rows(names.COUNTS, list(range(settings.micro_batches_per_call)))
    anchored = anchors.lay_out(slots, rows)
    host_steps = {name: host.step for name, host in captured.host_functions.items()}
    for host in captured.host_functions.values():
        tensor_types = (*(produced[slot].meta["type"] for slot in host.step.inputs), *host.results)
        for slot, tensor_type in zip(
            (*host.step.inputs, *host.step.outputs), tensor_types, strict=True
        ):
            slots[slot] = Slot(Role.SCRATCH, tensor_type)
    if plan.own_step:
        host_steps |= _own_steps(first, update, plan, anchors)
    per_replica = [slot(name) for name in written for slot in (names.weight, names.working)]
    sparse_slots = (names.sparse_indices, names.sparse_rows)
    apart = [slot(name) for name in gradients.sparse_rows for slot in sparse_slots]
    tasks = schedule.sequential(settings, rows, per_replica, {*programs, *host_steps}, apart)
    variables = captured.variables
    return Executable(
        programs,
        slots,
        tasks,
        inputs,
        results,
        written_inputs,
        checks,
        host_steps=host_steps,
        tensor_names=anchors.names,
        anchors=anchored,
        prints=captured.prints,
        variables=variables if variables and variables.symbol_count else None,
    )


def _output_types(
    program: Graph, slot_of: Callable[[str], str], weights: Iterable[str]
) -> dict[str, TensorType]:
    """For each weight whose slot the program writes, the type of that slot."""
    values = {name: program.outputs.get(NEXT + slot_of(name)) for name in weights}
    return {name: TensorType.of(value) for name, value in values.items() if value is not None}


def _own_steps(
    first: Graph, update: Graph, plan: OptimizerPlan, anchors: Anchors
) -> dict[str, HostStep]:
    """The host steps that finish an update which is left to the optimizer."""

    def written(program: Graph, slot_of: Callable[[str], str], weights: Iterable[str]) -> list[str]:
        return [*map(slot_of, _output_types(program, slot_of, weights))]

    grads = written(update, names.final_gradient, plan.trained)
    grads += written(update, names.final_indices, plan.trained)
    flags = written(update, names.has_gradient, plan.trained)
    steps = {OPTIMIZER_STEP: HostStep((names.APPLIES, *grads, *flags), tuple(anchors.updated))}
    if hooked := written(first, names.gradient, plan.hooked):
        read = (names.FAULT, names.POSITION, *hooked, *written(first, names.uses, plan.hooked))
        steps[GRADIENT_HOOKS] = HostStep(read, tuple(hooked))
    return steps


def _micro_batch_program(
    captured: Capture, written: list[str], plan: OptimizerPlan, settings: Settings, anchors: Anchors
) -> tuple[Graph, list[Check]]:
    lowerer = Lowerer(captured.variables)
    g = lowerer.g
    position = g.input(names.POSITION, torch.int64)
    working = {names.weight(name): names.working(name) for name in written}

    def read(slot: str, tensor_type: TensorType) -> Value:
        if slot == names.LOSS_SCALE:
            return loss_scale(g, plan, settings)
        if slot in working and settings.gradient_accumulation > 1:
            is_first = position < settings.replication_factor
            return g.where(
                is_first, g.input(slot, *tensor_type), g.input(working[slot], *tensor_type)
            )
        return g.input(slot, *tensor_type)

    produced = outputs_of(captured.module)
    wanted = produced, sparse.find_lookups(produced, plan)
    outputs, lookups = lowerer.lower(captured.module, read, wanted)
    anchors.in_micro_batch(g, read, outputs)
    gradients = {k: names.gradient(k) for k in captured.weights if names.gradient(k) in outputs}
    if settings.precision.exceptions:
        traps.trap_outputs(g, [outputs[slot] for slot in captured.results])
        if not ((rule := scale_rule(plan, settings)) and rule.dynamic):
            traps.trap_gradients(g, {name: outputs[slot] for name, slot in gradients.items()})
    for name, own in lookups.items():
        sparse.make_sparse(g, outputs, name, own, plan, settings, captured.variables)
    if settings.micro_batches > 1:
        slots_of = (names.gradient, names.uses, names.lookups)
        for slot in (x for each in slots_of for x in map(each, gradients) if x in outputs):
            outputs[slot] = _accumulated(g, slot, outputs[slot], plan, settings)
    if g.counts:
        results = {slot: produced[slot].meta["type"] for slot in captured.results}
        outputs |= count_outputs(g, captured.variables, results)
    if g.checks:
        outputs[names.FAULT] = _fault(g)
    kept = {NEXT + slot: value for slot, value in outputs.items() if value.numel}
    return finish_at_capacity(g, captured.variables, kept), list(g.checks.values())


def _accumulated(
    g: Lowering, slot: str, grad: Value, plan: OptimizerPlan, settings: Settings
) -> Value:
    """A step's first micro-batch overwrites the accumulator, so nothing has to clear it."""
    g.origin = grad.origin
    grad = g.cast(grad, compute_type(grad.dtype))
    stored = torch.float16 if plan.half_accumulators else grad.dtype
    position = g.input(names.POSITION, torch.int64)
    total = g.cast(g.input(slot, stored, grad.shape), grad.dtype)
    seen = g.cast(position, grad.dtype)
    running = keeps_running_mean(plan, settings)
    total = (seen * total + grad) / (seen + 1) if running else total + grad
    return g.cast(g.where(position.eq(0), grad, total), stored)


def first_failure(g: Lowering, checks: Mapping[int, Value]) -> Value:
    """The first number whose check has failed, or 0."""
    g.origin = Origin()
    code = g.scalar(0, torch.int32)
    for number, failed in reversed([*checks.items()]):
        while loop := g.loop_of(failed):
            failed = g.reshape(g.any(g.stacked(loop, failed), [0]), ())
        code = g.where(failed, number, code)
    return code


def _fault(g: Lowering) -> Value:
    """The number of the earliest check that has failed, in this micro-batch or before it."""
    code = first_failure(g, dict(enumerate(g.checks, start=1)))
    earlier = g.input(names.FAULT, torch.int32)
    return g.where(earlier.eq(0), code, earlier)
