"""Compiles one call of a model: traces it, asks the cache, and runs the compiler's pipeline."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from poptorch_like.compiler import names
from poptorch_like.compiler.capture.effects import HostFunction
from poptorch_like.compiler.capture.model import Capture, TraceRequest, present_autocast, tracing
from poptorch_like.compiler.capture.outline import Outline, lift
from poptorch_like.compiler.capture.python.guards import Guards
from poptorch_like.compiler.capture.python.parameters import UnfrozenWeights
from poptorch_like.compiler.capture.python.pytree import IndexPath, TreeSpec
from poptorch_like.compiler.capture.python.trace import Changing, NumbersNeeded, PythonCall
from poptorch_like.compiler.capture.tracer.counts import Counts, Site
from poptorch_like.compiler.pipeline import Compiled
from poptorch_like.executor import arguments, hooks
from poptorch_like.executor.caching import CachedCompilation
from poptorch_like.executor.compiled import CompiledEntry
from poptorch_like.executor.guards import MemoryGuard
from poptorch_like.executor.rebound import Buffer
from poptorch_like.executor.sizes import Numbers, Pattern, with_numbers
from poptorch_like.executor.state import LiveState, StateSnapshot
from poptorch_like.executor.targets import pipeline_for, target_devices
from poptorch_like.files import export
from poptorch_like.ops.ir import TensorType
from poptorch_like.ops.ir.size import SizeNeeded, value_of, varies
from poptorch_like.ops.ir.symints import TorchSymbols, shape_to_torch
from poptorch_like.options import Options, progress
from poptorch_like.options.enums import ConnectionType
from poptorch_like.options.errors import Error
from poptorch_like.options.settings import Settings
from poptorch_like.runtime.state import lazy_sync


@dataclass(eq=False)
class TracedCall:
    """What one trace has learned. It serves the calls of its shape while its guards hold."""

    shape: arguments.CallShape
    result: TreeSpec
    python: PythonCall
    external: Mapping[str, Tensor] = field(default_factory=dict)
    host_functions: Mapping[str, HostFunction] = field(default_factory=dict)
    outline: Outline | None = None
    rebound: Sequence[Buffer] = ()
    """The buffers that forward assigns."""
    pattern: Pattern | None = None
    """Set if it was traced with symbolic sizes. It then serves all the calls that fit those."""
    sites: Sequence[Site] = ()
    """Of its sizes that depend on data."""
    is_tight: bool = False
    """Whether one of those may outgrow its capacity, although it has a bound."""
    entry: CompiledEntry = field(init=False)
    lifted: Sequence[Tensor] = field(init=False)
    """Its values for the numbers and constants that are inputs of the entry."""
    is_plain: bool = field(init=False)
    """Whether a call is nothing but a run of the entry on the arguments."""
    returned_arguments: Sequence[IndexPath] = field(init=False)
    """The containers in the arguments that the result refers to."""

    def take(self, entry: CompiledEntry) -> "TracedCall":
        python, self.entry = self.python, entry
        self.lifted = self.outline.inputs(entry.lifted) if self.outline and entry.lifted else ()
        has_extras = self.lifted or python.inputs or python.stored or python.argument_writes
        has_tensor_work = self.rebound or self.shape.trains_through_arguments
        self.returned_arguments = [x.keys for _, x in self.result.walk() if x.form == "argument"]
        self.is_plain = python.is_idle and not (
            has_extras or has_tensor_work or self.returned_arguments
        )
        if self.pattern:
            self._match = self.pattern.matcher()
            varying = []
            self.result.map_integers(lambda size: varying.append(varies(size)))
            self._returns_sizes = any(varying)
        return self

    def symbols_for(self, numbers: Numbers) -> tuple[int, ...] | None:
        """The values of the symbols in a call with these numbers, if this trace can serve it."""
        symbols = self._match(numbers)
        return symbols if symbols and self.entry.admits(*symbols) else None

    def serve(self, shape: arguments.CallShape, symbols: tuple[int, ...]) -> None:
        """Make the entry ready for a call of this shape."""
        result = self.result
        if self.pattern and self._returns_sizes:
            values = self.pattern.variables.values(symbols)
            result = result.map_integers(lambda size: value_of(size, values))
        self.entry.pattern = self.pattern
        self.entry.serve(shape, symbols, result, self.external, self.host_functions)

    @property
    def is_self_contained(self) -> bool:
        """Whether its programs need only the arguments' tensors, and give all of the result."""
        if (
            self.python.inputs
            or self.python.stored
            or self.lifted
            or self.is_tight
            or self.returned_arguments
        ):
            return False
        dimensions = sum(len(size) for _, size in self.shape.tensors)
        return self.pattern is None or (
            all(index < dimensions for index, _ in self.pattern.definitions())
            and not any(map(varies, self.result.constants()))
        )

    def stored_types(self) -> Sequence[TensorType]:
        """Of the tensors that `forward` stores, in the call that the entry is ready for."""
        if not (self.pattern and self.python.stored):
            return self.python.stored
        values = self.pattern.variables.values(self.entry.symbols)
        return [each.at(values) for each in self.python.stored]


class Compilation:
    """The slow part of one call: any number of traces, and at most one compilation, of the last."""

    def __init__(
        self,
        state: LiveState,
        binder: arguments.Binder,
        options: Options,
        shape: arguments.CallShape,
        snapshot: StateSnapshot,
        settings: Settings,
        pattern: Pattern | None = None,
    ) -> None:
        self._start = time.perf_counter()
        self._options, self._snapshot, self._settings = options, snapshot, settings
        self._shape, self._pattern = shape, pattern
        sized = passed = shape
        if pattern:
            self._symbols = TorchSymbols(pattern.variables)
            sized = with_numbers(shape, pattern.numbers)
            passed = with_numbers(shape, shape_to_torch(pattern.numbers))
        self._devices = target_devices(settings, options.connection_type == ConnectionType.Never)
        tensors = {names.input_(i): x for i, x in enumerate(state.example)}
        tensors |= {names.weight(name): weight for name, weight in snapshot.weights.items()}
        self._counts = Counts(state.counts, pattern.variables if pattern else None, tensors)
        self._request = TraceRequest(
            state.model.root,
            functools.partial(binder.of(shape.module).rebuild, passed),
            arguments.micro_batch(sized, settings),
            snapshot.weights,
            snapshot.plan.trained,
            state.model.modes(),
            passed.strides(),
            shape.aliases or snapshot.aliases,
            shape.sources,
            state.running_call,
            present_autocast(),
            counts=self._counts,
            specs=shape.specs,
            module=shape.module,
            has_gradients=shape.module is None or torch.is_grad_enabled(),
            targets_cuda=self._devices[0].provider == "cuda",
        )
        self._pipeline = pipeline_for(self._devices, settings)
        self._pipeline.backend.prepare(snapshot.weights.values())
        self._state, is_alone = state, settings.parallel.processes == 1
        self._prepares_memory = state.will_run and is_alone and self._devices[0].provider == "cpu"
        if self._prepares_memory:
            self._pipeline.on_placed = state.prepare_gradients
        self._captured: Capture | None = None

    def end(self) -> None:
        """Let go of the traces. Their cycles refer to the weights, so a collection must follow."""
        vars(self).clear()

    def progress_bar(self) -> contextlib.AbstractContextManager[None]:
        is_wanted = self._options.show_compilation_progress_bar
        return progress.showing() if is_wanted else contextlib.nullcontext()

    def learn_from(self, entries: Iterable[CompiledEntry]) -> None:
        """Let it take over the update program of one of these."""
        alike = (entry for entry in entries if entry.devices == self._devices)
        self._pipeline.earlier = [(entry.executable, entry.programs) for entry in alike]

    def trace(
        self,
        changing: Changing | None = None,
        *,
        asks_cache: bool = False,
        needs_graph: bool = True,
        does_writes: bool = True,
        folds_buffers: bool = False,
    ) -> TracedCall:
        """Trace one micro-batch. Without `needs_graph`, a hit in the cache may end it early."""
        lazy_sync.fetch_all()  # A trace needs plain tensors, whichever of them forward reaches.
        if changing is None or self._settings.synthetic_data:
            changing = Changing()
        request = dataclasses.replace(
            self._request, changing=changing, does_writes=does_writes, folds_buffers=folds_buffers
        )
        with hooks.around_trace():
            while True:
                request = dataclasses.replace(request, variables=self._counts.variables)
                try:
                    outcome = self._trace(request, asks_cache, needs_graph)
                except NumbersNeeded:
                    continue
                except (SizeNeeded, Exception) as error:
                    if not isinstance(error, UnfrozenWeights) and self._counts.settle(error):
                        continue
                    if not (isinstance(error, Error) and request.changing.sources):
                        raise
                    # Python may need the value of a tensor that was made an input.
                    outcome = dataclasses.replace(request, changing=Changing())
                if isinstance(outcome, TracedCall):
                    return outcome
                request = outcome

    def _trace(
        self, request: TraceRequest, asks_cache: bool, needs_graph: bool
    ) -> TracedCall | TraceRequest:
        has_gradients = self._settings.training or torch.is_grad_enabled()
        self._cache = CachedCompilation(self._pipeline, self._snapshot.plan)
        with tracing(request, self._settings) as trace:
            if self._prepares_memory:
                self._state.prepare_moments(self._snapshot, trace.reached_weights())
            is_found = asks_cache and self._cache.find(trace)
            is_enough = is_found and not (needs_graph or trace.changes_python)
            self._captured = None if is_enough else trace.finish()
            if revised := trace.revised_request(has_gradients):
                return revised
        if self._counts.fit_capacities():
            return request
        python = trace.python_call()
        if trace.external:
            python.guards = Guards([*python.guards, MemoryGuard(trace.external.values(), [])])
        outline = Outline(self._captured) if self._captured else None
        self._take_guards()
        return TracedCall(
            self._shape,
            trace.result,
            python,
            trace.external,
            trace.host_functions,
            outline,
            trace.rebound,
            self._pattern,
            self._counts.sites,
            self._counts.is_tight,
        )

    def _take_guards(self) -> None:
        if self._pattern:
            self._symbols.take_guards()

    def _compile(self, captured: Capture) -> Compiled:
        compiled = self._pipeline.compile(captured, self._snapshot.plan)
        self._take_guards()  # Lowering traces some operators' decompositions.
        return compiled

    def build(self, traced: TracedCall, lifted: Collection[int] = ()) -> CompiledEntry | None:
        """Compile the latest trace, with these leaves of its outline as inputs.

        None asks for a new trace, since lowering has shown that a count must be fixed.
        """
        captured, plan, settings = self._captured, self._snapshot.plan, self._settings
        if captured and lifted:
            captured, self._cache = lift(captured, lifted), CachedCompilation(self._pipeline, plan)
        try:
            compile_it = functools.partial(self._compile, captured) if captured else None
            compiled = self._cache.get(compile_it)
        except (SizeNeeded, Exception) as error:
            if not self._counts.settle(error):
                raise
            return None
        if (proto := os.environ.get("POPTORCH_EXPORT_PROTO_FILE")) and not self._pattern:
            export.export_model(Path(proto), compiled.portable, settings, self._pipeline.backend)
        seconds, provenance = time.perf_counter() - self._start, f"Cache: {self._cache.outcome}"
        entry = CompiledEntry(
            self._shape, *compiled, traced.result, self._devices, seconds, provenance
        )
        entry.key = self._snapshot.layout, settings.micro_batches_per_call
        entry.outline, entry.lifted = traced.outline, frozenset(lifted)
        entry.external, entry.rebound = traced.external, traced.rebound
        entry.follow(settings)
        return entry
