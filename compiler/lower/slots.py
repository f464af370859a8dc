"""Describes the slots that a step's programs read and write: their roles, types and weights."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from poptorch_like.compiler import names
from poptorch_like.compiler.executable import Role, Slot, SlotKind
from poptorch_like.compiler.lower.update import OptimizerPlan
from poptorch_like.ops.ir import Graph, TensorType
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.optim import scaling
from poptorch_like.options.settings import Settings


def state_slots(
    programs: Mapping[str, Graph],
    weights: Mapping[str, TensorType],
    written: Sequence[str],
    plan: OptimizerPlan,
    settings: Settings,
) -> dict[str, Slot]:
    """A slot for each port of the programs. One that is no known state is scratch."""
    declared = {name: (role, kind, of) for name, role, kind, of in _declared(weights, plan)}
    slots = {}
    for graph in programs.values():
        for port, value in (*graph.inputs.items(), *graph.outputs.items()):
            name = port.removeprefix(NEXT)
            role, kind, weight = declared.get(name, (Role.SCRATCH, SlotKind.OTHER, None))
            slots[name] = Slot(role, TensorType.of(value), kind=kind, weight=weight)
    for name, replica in itertools.product(written, range(1, settings.replication_factor)):
        weight, working = names.weight(name), names.working(name)
        if weight in slots:
            own = Slot(Role.PRIVATE, slots[weight].type, copy_of=weight)
            slots[names.of_replica(weight, replica)] = own
            slots[names.of_replica(working, replica)] = slots[working]
    if plan.own_step and settings.parallel.processes > 1:
        # No program uses these, but as slots they start from process 0's values.
        for key, members in ((names.MASTER, plan.masters), (names.AVERAGE, plan.averaged)):
            for name in members:
                role, kind, _ = declared[slot := names.moment(name, key)]
                wide = TensorType(torch.float32, weights[name].shape)
                slots[slot] = Slot(role, wide, kind=kind, weight=name)
    slots[names.FAULT] = Slot(Role.SCRATCH, TensorType(torch.int32, ()))
    slots[names.POSITION] = Slot(Role.SCRATCH, TensorType(torch.int64, ()), settings.micro_batches)
    return slots


def _declared(
    weights: Iterable[str], plan: OptimizerPlan
) -> Iterator[tuple[str, Role, SlotKind, str | None]]:
    """The name, role, kind and weight of each slot of state that a step may have."""
    other = SlotKind.OTHER
    for name in weights:
        yield names.weight(name), Role.WEIGHT, other, name
        yield names.gradient(name), Role.SCRATCH, SlotKind.GRADIENT, name
        yield names.uses(name), Role.SCRATCH, SlotKind.GRADIENT, None
        yield names.lookups(name), Role.SCRATCH, SlotKind.GRADIENT, None
        yield names.sparse_rows(name), Role.SCRATCH, SlotKind.SPARSE_GRADIENT, name
        yield names.moment(name, names.STARTED), Role.MOMENT, other, name
        yield names.moment(name, names.MASTER), Role.MOMENT, SlotKind.MASTER, name
        yield names.moment(name, names.AVERAGE), Role.MOMENT, other, name
    hyperparameters = [names.LOSS_SCALE, names.MAX_GRAD_NORM, names.CLIP_THRESHOLD, names.SMOOTHING]
    counters = [names.scaler(key) for key in scaling.STATE]
    for group, (update, members) in enumerate(plan.groups):
        rules = filter(None, (update, update.before))
        hyperparameters += [names.hyper(group, k) for rule in rules for k in rule.hyperparameters]
        counters.append(names.group_step(group))
        for name, (key, _) in itertools.product(members, update.state):
            yield names.moment(name, key), Role.MOMENT, other, name
    yield from ((name, Role.HYPER, other, None) for name in hyperparameters)
    yield from ((name, Role.MOMENT, other, None) for name in counters)
    yield from ((name, Role.PRIVATE, other, None) for name in (names.RANDOM, names.GRADIENT_NORM))
