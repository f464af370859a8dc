"""The update program: unscale, clip, apply the optimizer, and commit all or nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from poptorch_like.compiler import names
from poptorch_like.compiler.lower import Lowerer
from poptorch_like.ops import generator, updates
from poptorch_like.ops.ir import Graph, Origin, TensorType, Value
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.registry import compute_type
from poptorch_like.options.enums import MeanReductionStrategy, ReductionType
from poptorch_like.options.settings import Settings


@dataclass(frozen=True)
class OptimizerPlan:
    """All about an optimizer that shapes the programs. Its numbers are inputs."""

    groups: tuple[tuple[updates.Update, tuple[str, ...]], ...] = ()
    """Each parameter group's update, and the names of its trainable parameters."""
    clips: bool = False
    scales_loss: bool = False


def keeps_running_mean(settings: Settings) -> bool:
    mean = settings.reduction == ReductionType.Mean
    return mean and settings.mean_strategy == MeanReductionStrategy.Running


def update_program(
    plan: OptimizerPlan,
    settings: Settings,
    weights: Mapping[str, TensorType],
    gradients: Mapping[str, TensorType],
    written: Sequence[str],
    draws: bool,
) -> Graph:
    """Afterwards every weight, moment and counter has moved on; after a fault, none has.

    `gradients` has the accumulators of the weights that got one, and `written` names the
    weights that forward changed.
    """
    lowerer = Lowerer()
    g = lowerer.g
    outputs: dict[str, Value] = {}

    def commit(slot: str, value: Value) -> None:
        healthy = g.input(names.FAULT, torch.int32).eq(0)
        outputs[NEXT + slot] = g.where(healthy, value, g.input(slot, value.dtype, value.shape))

    def commit_weight(name: str, value: Value) -> None:
        for replica in range(settings.replication_factor if name in written else 1):
            commit(names.of_replica(names.weight(name), replica), value)

    grads = _true_gradients(lowerer, plan, settings, gradients)
    for index, (update, members) in enumerate(plan.groups):
        for name in (name for name in members if name in grads):
            g.origin = Origin(module=name.rpartition(".")[0])
            source = names.working(name) if name in written else names.weight(name)
            weight, state = _step(
                lowerer, update, index, name, g.input(source, *weights[name]), grads[name]
            )
            for key, value in state.items():
                commit(names.moment(name, key), value)
            commit_weight(name, weight)
    g.origin = Origin()
    for name in (name for name in written if name not in grads):
        for replica in range(settings.replication_factor):
            working = g.input(names.of_replica(names.working(name), replica), *weights[name])
            commit(names.of_replica(names.weight(name), replica), working)
    if draws:
        commit(names.RANDOM, generator.random_state(g) + g.iota(2))
    return g.finish(outputs)


def _true_gradients(
    lowerer: Lowerer, plan: OptimizerPlan, settings: Settings, gradients: Mapping[str, TensorType]
) -> dict[str, Value]:
    """The accumulated gradients, averaged, unscaled and clipped."""
    g = lowerer.g
    summed = settings.reduction == ReductionType.Mean and not keeps_running_mean(settings)
    factor = g.scalar(1 / settings.micro_batches if summed else 1, torch.float64)
    if plan.scales_loss:
        factor = factor / g.input(names.LOSS_SCALE, torch.float64)
    grads = {
        name: g.cast(g.input(names.gradient(name), *kind), compute_type(kind.dtype))
        for name, kind in gradients.items()
    }
    if plan.clips and grads:
        squares = (g.reshape(g.sum(x * x, range(x.rank)), ()) for x in grads.values())
        total = sum(
            (g.cast(square, torch.float64) for square in squares), g.scalar(0, torch.float64)
        )
        inputs = {
            "grads_norm": g.apply("Sqrt", total) * factor,
            "max_norm": g.input(names.MAX_GRAD_NORM, torch.float64),
        }
        factor = factor * lowerer.call("clip", lambda x: updates.clip_factor(**x), inputs)
    return {name: grad * g.cast(factor, grad.dtype) for name, grad in grads.items()}


def _step(
    lowerer: Lowerer, update: updates.Update, group: int, name: str, weight: Value, grad: Value
) -> tuple[Value, dict[str, Value]]:
    g = lowerer.g
    inputs = {"weight": weight, "grad": grad}
    for key in update.numbers:
        inputs[f"number {key}"] = g.input(names.hyper(group, key), torch.float64)
    for key, moment in update.state:
        shape = () if moment.scalar else weight.shape
        inputs[f"state {key}"] = g.input(
            names.moment(name, key), moment.dtype_for(weight.dtype), shape
        )

    def run(x: dict[str, torch.Tensor]) -> Any:
        state = {key: x[f"state {key}"] for key, _ in update.state}
        numbers = {key: x[f"number {key}"] for key in update.numbers}
        return update.apply(x["weight"], x["grad"], state, numbers)

    new_weight, new_state = lowerer.call(update, run, inputs)
    return new_weight, new_state
