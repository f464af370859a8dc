"""The tensors that an executor's programs are bound to, kept in step with the user's objects."""

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.argument_gradients import RunningCall
from poptorch_like.compiler.capture.python.guards import Guards
from poptorch_like.compiler.capture.tracer.aliasing import Alias, find_aliases, special_strides
from poptorch_like.compiler.capture.tracer.counts import CountPlan, forget_call
from poptorch_like.compiler.capture.tracer.recorder import TRACING
from poptorch_like.compiler.capture.tracer.subclasses import subclass_of
from poptorch_like.compiler.executable import (
    GRADIENT_HOOKS,
    OPTIMIZER_STEP,
    Executable,
    Role,
    Slot,
    SlotKind,
)
from poptorch_like.compiler.lower.update import OptimizerPlan
from poptorch_like.executor.guards import MemoryGuard, contents_guards
from poptorch_like.executor.host_calls import HostCalls
from poptorch_like.executor.model import WrappedModel
from poptorch_like.executor.optimizer import LinkedOptimizer
from poptorch_like.executor.rebound import ReboundBuffers
from poptorch_like.executor.replaced import restore_originals
from poptorch_like.executor.rng import RandomStream
from poptorch_like.ops.ir import TensorType
from poptorch_like.options.settings import Settings
from poptorch_like.runtime.binding import HostCall
from poptorch_like.runtime.state.prepack import PrepackCache
from poptorch_like.runtime.state.store import Replica
from poptorch_like.runtime.state.zeros import Zeros


class StateSnapshot(NamedTuple):
    """The model and the optimizer at one time."""

    weights: dict[str, Tensor]
    plan: OptimizerPlan
    layout: int
    """Equal for two snapshots if the same executable serves both."""
    aliases: tuple[Alias, ...]
    """The weights that share memory."""
    storages: frozenset[int]
    """The addresses of the weights' storages."""


def _traits(weight: Tensor) -> tuple[Hashable, ...]:
    """What a trace sees of a weight."""
    subclass = subclass_of(weight)
    with _torch.real_tensors():
        return TensorType.of(weight), weight.requires_grad, special_strides(weight), subclass


def _move_replicas(replicas: Mapping[str, Replica], buffer: Tensor, clone: Tensor) -> None:
    for replica in replicas.values():
        if replica.follows(buffer):
            replica.move_to(clone)


class LiveState:
    def __init__(self, model: WrappedModel, optimizer: LinkedOptimizer | None) -> None:
        self.model, self.optimizer = model, optimizer
        self.hyperparameters: Mapping[str, float] = {}
        """The hyperparameter slots, as of the last `snapshot`."""
        self.random = RandomStream()
        with torch.inference_mode(False):
            self.gradient_norm = torch.tensor(-1.0, dtype=torch.float64, device="cpu")
            """Of the last update, if its program records that. It is negative before the first."""
        self.counts: CountPlan = {}
        """What the calls so far have shown of the sizes that depend on data."""
        self.example: Sequence[Tensor] = ()
        """The tensors of the call that is being served."""
        self.will_run = False
        """Whether what is compiled for that call gets its memory at once."""
        self.zeros = Zeros()
        self.running_call = RunningCall()
        self.host_calls = HostCalls()
        self._replicas: dict[str, Replica] = {}
        # A bound method would make a cycle, and keep the weights until the next full collection.
        self.rebound = ReboundBuffers(partial(_move_replicas, self._replicas))
        self.prepack_cache = PrepackCache()
        self.shared: MutableMapping[Hashable, Any] = weakref.WeakValueDictionary()
        """The gradient buffers and the update's sessions, which all executables share."""
        self._layouts: dict[Hashable, int] = {}
        self._snapshot: StateSnapshot | None = None
        self._model_weights: dict[str, Tensor] = {}
        self._structure: list[Any] = []
        self._modes: object = None
        self._guards = Guards()
        """While they hold, the programs are bound to the right tensors."""

    @contextlib.contextmanager
    def serving(self, tensors: Sequence[Tensor], *, will_run: bool = False) -> Iterator[None]:
        """Inside, compilations are for the call with these tensors."""
        outer = self.example, self.will_run
        self.example, self.will_run = tensors, will_run
        try:
            yield
        finally:
            self.example, self.will_run = outer
            self.zeros.discard()
            forget_call(self.counts)
            self.rebound.end_call()
            self.host_calls.end_call()

    def forget(self) -> None:
        """Make the next `snapshot` look at everything again."""
        self._snapshot = None

    def snapshot(self) -> StateSnapshot:
        """The same object as last time, for as long as every binding still holds."""
        structure, self.hyperparameters = self.optimizer.read() if self.optimizer else ([], {})
        modes = self.model.modes()
        changed = modes is not self._modes or structure != self._structure
        if self._snapshot is None or changed or not self._guards.holds():
            self.forget()  # If this one fails, the old one must not serve the next call.
            # While another thread traces this model, its weights are fake tensors.
            with TRACING:
                optimized = self.optimizer.parameters() if self.optimizer else []
                restore_originals(self.model.root, self._model_weights, optimized)
                found = self.model.weights(optimized)
                weights, self._model_weights = found.all, found.of_model if optimized else {}
                plan = self.optimizer.plan(found) if self.optimizer else OptimizerPlan()
                types = tuple((name, *_traits(weight)) for name, weight in weights.items())
                aliases = find_aliases({names.weight(k): weight for k, weight in weights.items()})
                key = (types, aliases, self.model.ties(), plan, *modes.values())
                layout = self._layouts.setdefault(key, len(self._layouts))
                storages = frozenset(map(_torch.storage_address, weights.values()))
                self._snapshot = StateSnapshot(weights, plan, layout, aliases, storages)
                self._modes = modes
                self._renew_guards(self._snapshot)
        return self._snapshot

    def prepare_moments(self, snapshot: StateSnapshot, reached: Set[str]) -> None:
        """Start on the moments that a first update of these weights will need."""
        if self.optimizer is None or self.shared or snapshot.plan.own_step:
            return
        weights = snapshot.weights
        # One that `state_for` does not take would add to the first step's memory.
        plain = {k for k in reached if weights[k].is_contiguous() and not weights[k].is_complex()}
        fresh = plain & self.optimizer.without_state(weights)
        self.zeros.prepare(
            {
                names.moment(name, key): Slot(Role.MOMENT, moment_type)
                for update, members in snapshot.plan.groups
                for name in fresh.intersection(members)
                for key, moment in update.state
                if moment.initial == 0
                if (moment_type := moment.type_for(TensorType.of(weights[name])))
            }
        )

    def prepare_gradients(self, executable: Executable) -> None:
        """Start on the gradient buffers, if this executable is the first to need them."""
        if not self.shared:
            slots = executable.slots.items()
            self.zeros.prepare({k: x for k, x in slots if x.kind is SlotKind.GRADIENT})

    def tensors(self, snapshot: StateSnapshot, executable: Executable) -> dict[str, Tensor]:
        """The host tensor for each of the executable's state slots."""
        found = {names.weight(name): weight for name, weight in snapshot.weights.items()}
        found |= {names.RANDOM: self.random.tensor, names.GRADIENT_NORM: self.gradient_norm}
        if self.optimizer:
            with TRACING:
                # What forward has done to the weights since the snapshot must reach the next one.
                is_current = self._guards.holds()
                plan, slots = snapshot.plan, executable.slots
                found |= self.optimizer.moments(plan, snapshot.weights, slots, self.zeros)
                if is_current:
                    self._renew_guards(snapshot)
        for name, slot in executable.slots.items():
            if slot.role == Role.PRIVATE and slot.copy_of:
                source = found[slot.copy_of]
                if name not in self._replicas or not self._replicas[name].follows(source):
                    self._replicas[name] = Replica(source)
                found[name] = self._replicas[name].tensor
        return {name: tensor for name, tensor in found.items() if name in executable.slots}

    def broadcast(self, *, always: bool = False) -> None:
        """Give each replica the buffers that the host has written since the last run."""
        for replica in self._replicas.values():
            replica.refresh(always=always)

    def before_run(self, *, draws: bool) -> None:
        """Follow what the user has done since the last run. `draws` if this one is random."""
        if draws:
            self.random.before_call()
        if self.optimizer:
            self.optimizer.before_run()
        self.broadcast()

    def note_run(self) -> None:
        for replica in self._replicas.values():
            replica.note_run()
        if self.optimizer:
            self.optimizer.note_run()

    def optimizer_calls(self, settings: Settings) -> dict[str, HostCall]:
        """The host steps of an update that is left to the optimizer."""
        if (link := self.optimizer) is None:
            return {}

        def step(slots: Mapping[str, Tensor]) -> None:
            for replica in self._replicas.values():
                replica.note_run()
            link.step(settings, slots)
            self.broadcast()

        return {GRADIENT_HOOKS: partial(link.run_hooks, settings), OPTIMIZER_STEP: step}

    def _renew_guards(self, snapshot: StateSnapshot) -> None:
        registries, moments = self.model.registries(), []
        if self.optimizer:
            states = self.optimizer.bound_state()
            entries = [entry for state in states for entry in state.values()]
            registries += [*states, *entries]
            values = (value for entry in entries for value in entry.values())
            moments = [x for x in values if isinstance(x, Tensor) and not x.is_sparse]
            self._structure = self.optimizer.read()[0]
        memory = MemoryGuard(snapshot.weights.values(), moments)
        self._guards = Guards([*contents_guards(registries), memory])
