"""The names of a step's tensors, and the outputs that keep those which anchors ask for."""

import difflib
import functools
from collections.abc import Callable, Mapping

import torch

from poptorch_like.compiler import names
from poptorch_like.compiler.capture.model import Capture
from poptorch_like.compiler.capture.tracer.graph import outputs_of
from poptorch_like.compiler.executable import Anchored, Role, Slot
from poptorch_like.compiler.lower import schedule
from poptorch_like.compiler.lower.update import OptimizerPlan, loss_scale
from poptorch_like.ops.ir import Builder, Graph, Origin, TensorType, Value
from poptorch_like.ops.ir.graph import NEXT
from poptorch_like.ops.optim import updates
from poptorch_like.options.enums import OutputMode
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Anchor, Settings

Read = Callable[[str, TensorType], Value]


class Anchors:
    """Adds outputs to a micro-batch's program, then to the update, and then lays them out."""

    def __init__(self, captured: Capture, plan: OptimizerPlan, settings: Settings) -> None:
        self._captured, self._plan, self._settings = captured, plan, settings
        self.names: list[str] = []
        """All that can be anchored, once `in_micro_batch` has run."""
        self._slots = {names.anchor(i): anchor for i, anchor in enumerate(settings.anchors)}
        self._types: dict[str, TensorType] = {}
        self.updated: dict[str, str] = {}
        """By slot that the update fills, the name of the weight that it holds."""

    def in_micro_batch(self, g: Builder, read: Read, outputs: dict[str, Value]) -> None:
        """`outputs` has the trace's, with gradients that are not accumulated yet."""
        wanted = (name for each in self._slots.values() for name in names.spellings(each.long_name))
        sources = {k: names.activation(k) for k in wanted if names.activation(k) in outputs}
        traced = {name: outputs.pop(source) for name, source in sources.items()}
        trained = [name for name in self._captured.weights if names.gradient(name) in outputs]
        traced |= {names.GRADIENT + name: outputs[names.gradient(name)] for name in trained}
        sources |= {names.GRADIENT + name: names.gradient(name) for name in trained}
        given, scalars = self._inputs(), self._scalars(g, trained)
        updated = {names.UPDATED + name: name for name in trained}
        known = (*given, *scalars, *self._captured.activations, *traced, *updated)
        self.names, produced = list(dict.fromkeys(known)), outputs_of(self._captured.module)
        g.origin = Origin()
        for slot, anchor in self._slots.items():
            name = self._resolved(anchor)
            if name in updated:
                self.updated[slot] = updated[name]
            elif name in traced:
                outputs[slot] = traced[name]
                self._types[slot] = produced[sources[name]].meta["type"]
            elif name in given:
                source, self._types[slot] = given[name]
                outputs[slot] = read(source, self._types[slot].as_reals)
            else:
                outputs[slot] = scalars[name]()
                self._types[slot] = TensorType.of(outputs[slot])

    def in_update(self, update: Graph) -> Graph:
        """Afterwards a slot holds each anchored weight's latest values, the oldest first."""
        if not self.updated:
            return update
        g = Builder()
        outputs = g.inline(
            update, {k: g.input(k, v.dtype, v.shape) for k, v in update.inputs.items()}
        )
        g.origin = Origin()
        for slot, name in self.updated.items():
            dtype, shape = self._captured.weights[name]
            count = self._history(self._slots[slot])
            self._types[slot] = TensorType(dtype, (count, *shape))
            # After the optimizer's own step, the host fills the slot.
            if 0 not in shape and not self._plan.own_step:
                kept = g.slice(g.input(slot, *self._types[slot].as_reals), 0, 1, count - 1)
                new = g.unsqueeze(outputs[NEXT + names.weight(name)], 0)
                outputs[NEXT + slot] = g.concat([kept, new], 0)
        return g.finish(outputs)

    def lay_out(self, slots: dict[str, Slot], rows: dict[str, list[int]]) -> Mapping[str, Anchored]:
        """The anchors by short name. Their slots and rows are added to those given."""
        found, settings = {}, self._settings
        for slot, anchor in self._slots.items():
            order, result = schedule.output_layout(
                slot, anchor.output_mode, anchor.output_period, settings
            )
            if slot in self.updated:
                slots[slot] = Slot(Role.OUTPUT, self._types[slot])
                dropped = settings.device_iterations - self._history(anchor)
                latest = {row: i // settings.micro_batches - dropped for i, row in enumerate(order)}
                found[anchor.short_name] = Anchored(result, tuple(latest.values()))
            else:
                slots[slot] = Slot(Role.OUTPUT, self._types[slot], max(order) + 1)
                rows[slot] = order
                found[anchor.short_name] = Anchored(result)
        return found

    def _history(self, anchor: Anchor) -> int:
        return 1 if anchor.output_mode == OutputMode.Final else self._settings.device_iterations

    def _inputs(self) -> dict[str, tuple[str, TensorType]]:
        """The slot and the type of each input and weight."""
        found = {
            f"input/{i}" if i else "input": (names.input_(i), tensor_type)
            for i, tensor_type in enumerate(self._captured.inputs)
        }
        weights = self._captured.weights.items()
        return found | {name: (names.weight(name), tensor_type) for name, tensor_type in weights}

    def _scalars(self, g: Builder, trained: list[str]) -> dict[str, Callable[[], Value]]:
        """The loss scale, and the two factors by which PopTorch describes a step of SGD."""

        def scale() -> Value:
            return loss_scale(g, self._plan, self._settings)

        def rate(group: int) -> Value:
            return g.input(names.hyper(group, "lr"), torch.float64)

        def scaled_rate(group: int) -> Value:
            return rate(group) / scale()

        def shrinkage(group: int, decays: bool) -> Value:
            slot = names.hyper(group, "weight_decay")
            return 1 - rate(group) * (g.input(slot, torch.float64) if decays else 0)

        found: dict[str, Callable[[], Value]] = {"finalLossScale": scale} if trained else {}
        has_gradient = set(trained)
        for group, (update, members) in enumerate(self._plan.groups):
            scaled = functools.partial(scaled_rate, group)
            shrunk = functools.partial(shrinkage, group, "weight_decay" in update.hyperparameters)
            for name in (x for x in members if x in has_gradient and update.rule is updates.sgd):
                found[f"scaledLearningRate0___specific___{name}"] = scaled
                found[f"weightDecayScaleFactor0___specific___{name}"] = shrunk
        return {k: functools.partial(_as_float, g, make) for k, make in found.items()}

    def _resolved(self, anchor: Anchor) -> str:
        spellings = names.spellings(anchor.long_name)
        if name := next((name for name in spellings if name in self.names), None):
            return name
        problem = (
            f"anchorTensor({anchor.short_name!r}) names an unknown tensor {anchor.long_name!r}."
        )
        plain = {
            name.removeprefix(names.GRADIENT).removeprefix(names.UPDATED) for name in spellings
        }
        if not plain.isdisjoint(self.names):
            raise Error(
                problem,
                fix="Only a trained parameter is updated. A gradient exists, in training, for that "
                "and for an activation that leads to the loss and is not overwritten in place.",
            )
        near = difflib.get_close_matches(spellings[-1], self.names, cutoff=0.5)
        guess = f"Did you mean {' or '.join(map(repr, near))}? " if near else ""
        raise Error(problem, fix=f"{guess}Compiled without it, getTensorNames() lists the names.")


def _as_float(g: Builder, make: Callable[[], Value]) -> Value:
    return g.cast(make(), torch.float32)
