"""The tensors that an executor's programs are bound to, kept in step with the user's objects."""

import hashlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptorch_like.compiler import names
from poptorch_like.compiler.capture.trace import TRACING
from poptorch_like.compiler.executable import Executable, Role
from poptorch_like.compiler.update import OptimizerPlan
from poptorch_like.executor.optimizer import LinkedOptimizer
from poptorch_like.executor.watch import Watch
from poptorch_like.executor.wrapped import WrappedModel
from poptorch_like.ops.ir import TensorType
from poptorch_like.runtime.store import version_of


class Survey(NamedTuple):
    """The model and the optimizer at one time."""

    weights: dict[str, Tensor]
    plan: OptimizerPlan
    layout: int
    """Equal for two surveys if the same executable serves both."""


class LiveState:
    def __init__(self, model: WrappedModel, optimizer: LinkedOptimizer | None) -> None:
        self.model, self.optimizer = model, optimizer
        self.numbers: dict[str, float] = {}
        """The hyperparameter slots, as of the last `survey`."""
        # Reading torch's generator, unlike drawing from it, leaves the user's run as it is.
        digest = hashlib.sha256(torch.get_rng_state().numpy().tobytes()).digest()
        with torch.inference_mode(False):
            self.random = torch.tensor([int.from_bytes(digest[:7]), 0])
        self._replicas: dict[str, Tensor] = {}
        self._sources: list[tuple[Tensor, int, Tensor]] = []
        self._layouts: dict[Hashable, int] = {}
        self._survey: Survey | None = None
        self._structure: list[Any] = []
        self._watch = Watch([], [])

    def forget(self) -> None:
        """Make the next `survey` look at everything again."""
        self._survey = None

    def survey(self) -> Survey:
        """The same object as last time, for as long as every binding still holds."""
        structure, self.numbers = self.optimizer.read() if self.optimizer else ([], {})
        changed = self.model.follow_handed_out_mode() or structure != self._structure
        if self._survey is None or changed or not self._watch.holds():
            # While another thread traces this model, its weights are stand-ins.
            with TRACING:
                weights = self.model.weights(self.optimizer.parameters() if self.optimizer else ())
                plan = self.optimizer.plan(weights) if self.optimizer else OptimizerPlan()
                kinds = tuple((k, TensorType.of(w), w.requires_grad) for k, w in weights.items())
                key = (kinds, plan, *self.model.modes().items())
                self._survey = Survey(
                    weights, plan, self._layouts.setdefault(key, len(self._layouts))
                )
                self._start_watching(self._survey)
        return self._survey

    def tensors(self, survey: Survey, executable: Executable) -> dict[str, Tensor]:
        """The host tensor for each of the executable's state slots."""
        found = {names.weight(name): weight for name, weight in survey.weights.items()}
        found[names.RANDOM] = self.random
        if self.optimizer:
            found |= self.optimizer.moments(survey.plan, survey.weights, executable.slots)
            with TRACING:
                self._start_watching(survey)
        for name, slot in executable.slots.items():
            if slot.role == Role.PRIVATE and slot.copy_of:
                found[name] = self._replica_of(name, found[slot.copy_of])
        return {name: tensor for name, tensor in found.items() if name in executable.slots}

    def broadcast(self, *, always: bool = False) -> None:
        """Give each replica the buffers that the host has written since the last run."""
        for source, version, replica in self._sources:
            if always or version_of(source) != version:
                replica.copy_(source.detach())

    def note_run(self) -> None:
        self._sources = [(source, version_of(source), r) for source, _, r in self._sources]

    def _replica_of(self, name: str, source: Tensor) -> Tensor:
        known = self._replicas.get(name)
        if (
            known is None
            or not any(s is source and r is known for s, _, r in self._sources)
            or known.dtype != source.dtype
        ):
            with torch.inference_mode(False):
                self._replicas[name] = source.detach().clone()
            self._sources = [entry for entry in self._sources if entry[2] is not known]
            self._sources.append((source, version_of(source), self._replicas[name]))
        return self._replicas[name]

    def _start_watching(self, survey: Survey) -> None:
        dicts, tensors = self.model.registries(), list(survey.weights.values())
        if self.optimizer:
            dicts += self.optimizer.registries()
            self._structure = self.optimizer.read()[0]
        self._watch = Watch(filter(None, dicts), tensors)
