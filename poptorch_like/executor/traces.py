"""An executor's traces, and the compiled entries that they share.

A call takes a trace whose guards hold, and is traced again if there is none. A new trace takes the
entry of an earlier one with an equal graph. Where graphs differ only in numbers and constants,
those become inputs of one entry that serves them all.
"""

import contextlib
import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptorch_like.compiler.capture.python import writes
from poptorch_like.compiler.capture.python.parameters import UnequalMicroBatches, UnfrozenWeights
from poptorch_like.compiler.capture.python.sources import Source
from poptorch_like.compiler.capture.python.trace import Changing, PythonCall, guards_without_trace
from poptorch_like.compiler.capture.tracer import counts
from poptorch_like.compiler.pipeline import quick_collections
from poptorch_like.executor import arguments, generation
from poptorch_like.executor.arguments import CallShape
from poptorch_like.executor.compilation import Compilation, TracedCall
from poptorch_like.executor.compiled import CompiledEntry
from poptorch_like.executor.counts import BrokenAssumption
from poptorch_like.executor.sizes import Family, Numbers, Pattern, declared_numbers, family_of
from poptorch_like.executor.state import LiveState, StateSnapshot
from poptorch_like.ops.ir.size import SizeNeeded
from poptorch_like.options import Options
from poptorch_like.options.errors import Error, UnsupportedOpError
from poptorch_like.options.log import logger, warn
from poptorch_like.options.settings import Settings
from poptorch_like.runtime import failures
from poptorch_like.runtime.devices import transfer

MAX_ENTRIES = 128
"""The entries, and the shapes of call, that one executor keeps. The least recently used go."""
MAX_ATTACHED = 48
"""Of those entries, the ones that keep their sessions, each of which has threads of its own."""
_TRACES_PER_SHAPE = 8
_RETRACES_BEFORE_WARNING = 6
_MOST_UNUSED = 8
"""After so many symbolic executables in a row have served one size each, sizes stay static."""


class Request(NamedTuple):
    """What a call asks for, apart from the values of its tensors and the Python state."""

    shape: CallShape
    snapshot: StateSnapshot
    settings: Settings

    @property
    def key(self) -> tuple[CallShape, int, int]:
        return self.shape, self.snapshot.layout, self.settings.micro_batches_per_call

    @property
    def family(self) -> tuple[Hashable, Numbers]:
        """A key that is equal for calls that differ only in their sizes, and the sizes."""
        common, numbers = family_of(self.shape)
        return (common, self.snapshot.layout, self.settings.micro_batches_per_call), numbers


class _MicroBatch(NamedTuple):
    traced: TracedCall
    inputs: list[Tensor]
    """The plain tensors that were its inputs when its turn came."""
    stored: list[Tensor]
    """The tensors that its writes have put into Python's state. They are filled after the run."""


class Traces:
    def __init__(self, state: LiveState, binder: arguments.Binder, options: Options) -> None:
        self.entries: list[CompiledEntry] = []
        """The most recently used is the last."""
        self.latest_entry: CompiledEntry | None = None
        self._state, self._binder, self._options = state, binder, options
        self._traces: dict[Hashable, list[TracedCall]] = {}
        """By the key of their request, or by that of their family if they have symbolic sizes."""
        self._families: dict[Hashable, Family] = {}
        self._changing = Changing()
        self._latest: TracedCall | None = None
        self._retraces, self._has_warned = 0, False
        self._unused = 0
        """How many symbolic executables were compiled since one last served a second size."""

    def clear(self) -> None:
        self.entries, self._traces, self._changing = [], {}, Changing()
        self._families.clear()
        self._latest = self.latest_entry = None

    def has(self, request: Request) -> bool:
        """Whether a call of this shape has been traced."""
        return request.key in self._traces or any(self._fitting(request))

    def _fitting(self, request: Request) -> Iterator[tuple[TracedCall, tuple[int, ...]]]:
        """The symbolic traces that the call's sizes fit, each with the values of its symbols."""
        key, numbers = request.family
        for traced in self._traces.get(key, ()):
            if symbols := traced.symbols_for(numbers):
                yield traced, symbols

    def find(self, request: Request, refuted: Container[TracedCall] = ()) -> TracedCall | None:
        """A trace that is right for the call, as far as can be known before it runs."""
        for traced in self._traces.get(request.key, ()):
            if traced not in refuted and traced.python.guards.holds():
                self._retraces = 0
                if traced is not self._latest or traced.entry is not self.latest_entry:
                    self.add(request, traced)
                return traced
        for traced, symbols in self._fitting(request):
            if traced not in refuted and traced.python.guards.holds():
                self._retraces = 0
                if self._unused and symbols != traced.entry.symbols:
                    self._unused = 0
                if traced is not self._latest or traced.entry is not self.latest_entry:
                    self.add(request, traced)
                traced.serve(request.shape, symbols)
                return traced
        return None

    def add(self, request: Request, traced: TracedCall) -> None:
        """Keep a trace that has its entry, and make it the latest."""
        entry = traced.entry
        key: Hashable = request.key
        symbols: tuple[int, ...] = ()
        if traced.pattern:
            key, numbers = request.family
            symbols = traced.symbols_for(numbers) or ()
            assert symbols, "a guard fails for the very sizes that it was made for"
        others = [each for each in self._traces.pop(key, ()) if each is not traced]
        self._traces[key] = [traced, *others[: _TRACES_PER_SHAPE - 1]]
        if len(self._traces) > MAX_ENTRIES:
            del self._traces[next(iter(self._traces))]
        self.entries = [*(each for each in self.entries if each is not entry), entry]
        if len(self.entries) > MAX_ATTACHED:
            self.entries[-MAX_ATTACHED - 1].detach()
        if len(self.entries) > MAX_ENTRIES:
            oldest = self.entries.pop(0)
            for calls in self._traces.values():
                calls[:] = (each for each in calls if each.entry is not oldest)
        traced.serve(request.shape, symbols)
        self._latest, self.latest_entry = traced, entry

    def add_loaded(self, request: Request, entry: CompiledEntry) -> None:
        """Keep an entry from a file, for as long as the model's attributes stay as they are."""
        python = PythonCall(guards_without_trace(self._state.model.root))
        traced = TracedCall(
            entry.shape, entry.result, python, rebound=entry.rebound, pattern=entry.pattern
        )
        self.add(request, traced.take(entry))

    def compile_unless_saved(
        self,
        request: Request,
        pattern: Pattern | None,
        digest: object,
        load: Callable[[], CompiledEntry],
    ) -> tuple[CompiledEntry, bool]:
        """Trace the call, and `load` its entry if the graph has this digest. Says if it has."""
        if pattern and self.can_vary(request):
            with contextlib.suppress(SizeNeeded, Exception):
                return self._compile_unless_saved(request, pattern.without({}), digest, load)
        return self._compile_unless_saved(request, None, digest, load)

    def _compile_unless_saved(
        self,
        request: Request,
        pattern: Pattern | None,
        digest: object,
        load: Callable[[], CompiledEntry],
    ) -> tuple[CompiledEntry, bool]:
        with self._compiling(request, pattern) as compilation:
            while True:
                traced = compilation.trace(asks_cache=True)
                if traced.outline is not None and traced.outline.digest == digest:
                    entry = load()
                    entry.key, entry.outline = request.key[1:], traced.outline
                    entry.rebound = traced.rebound
                    self.add(request, traced.take(entry))
                    return entry, True
                if self._give_entry(request, compilation, [traced]):
                    return traced.entry, False

    def compile(self, request: Request) -> TracedCall:
        """A trace that is right for the call, with its entry. The Python state stays as it is."""
        if traced := self.find(request):
            return traced
        return self._compile_symbolic(request) or self._compile(request, None)

    def _compile(self, request: Request, pattern: Pattern | None) -> TracedCall:
        with self._compiling(request, pattern) as compilation:
            is_alone = request.settings.micro_batches_per_call == 1
            while True:
                traced = self._trace(request, compilation)
                if pattern and not (is_alone or traced.python.is_idle):
                    raise Error("forward changes Python's state between micro-batches")
                if self._give_entry(request, compilation, [traced]):
                    break
        if pattern:
            pattern.variables.torch_symbols = None
        return traced

    def _compile_symbolic(self, request: Request) -> TracedCall | None:
        """Compile with symbols for the sizes that vary, and with fewer if that fails.

        None leaves it to static sizes to give the result, or the error to report.
        """
        if request.key in self._traces or not self.can_vary(request):
            return None
        family = self._family(request.family[0])
        named = self._options.exists("varying_dimensions") and self._options.varying_dimensions
        lengths = {} if request.shape.module is None else generation.LENGTHS
        declared = declared_numbers(request.shape, {**lengths, **(named or {})})
        count = arguments.micro_batch_count(request.settings)
        pattern = family.pattern_for(request.shape, count, declared)
        while pattern:
            try:
                return self._compile(request, pattern)
            except (SizeNeeded, Exception) as error:
                logger.debug("Compiling with symbolic sizes has failed", exc_info=True)
                pattern = family.narrowed(request.shape, pattern, error)
        return None

    def recall(self, request: Request) -> None:
        """Count a call that was traced under another key towards the sizes that vary."""
        key, numbers = request.family
        self._family(key).note(numbers)

    def _family(self, key: Hashable) -> Family:
        """A key holds a call's constants, such as arrays, so the least recently used one goes."""
        family = self._families[key] = self._families.pop(key, Family())
        if len(self._families) > MAX_ENTRIES:
            del self._families[next(iter(self._families))]
        return family

    def can_vary(self, request: Request) -> bool:
        arguments.micro_batch(request.shape, request.settings)  # It refuses a wrong batch size.
        if (
            request.shape.aliases
            or request.shape.trains_through_arguments
            or request.shape.originals
        ):
            return False
        return self._unused < _MOST_UNUSED

    def notes(self) -> list[str]:
        """For a summary: which sizes of the latest call vary, and which could not."""
        if self._latest is None:
            return []
        shape, pattern = self._latest.shape, self._latest.pattern
        common, numbers = family_of(shape)
        family = self._families.get((common, *(self._latest.entry.key or ())), Family())
        return family.describe(shape, pattern.numbers if pattern else numbers)

    def self_contained(self, request: Request, *, is_static: bool = False) -> CompiledEntry:
        """An entry whose programs take the arguments and give the results, and nothing else."""
        traced = self.compile(request)
        if traced.is_self_contained and not (is_static and traced.pattern):
            return traced.entry
        with self._compiling(request) as compilation:
            while True:
                if entry := compilation.build(compilation.trace(does_writes=False)):
                    return entry

    def run(
        self, request: Request, traced: TracedCall | None, tensors: Sequence[Tensor]
    ) -> tuple[TracedCall, list[Tensor]]:
        """Run a call, given what `find` returned for it. Returns the trace that served it.

        The outputs are the results, and then the tensors for `write_to_arguments`.
        """
        with self._state.serving(tensors):
            refuted: list[TracedCall] = []
            plan, tried = self._state.counts, list[counts.CountPlan]()
            while True:
                try:
                    return self._run_as_planned(request, traced, tensors)
                except BrokenAssumption as broken:
                    assert self._latest is not None
                    refuted.append(self._latest)
                    if self._latest.sites:  # A loaded executable has no trace to learn from.
                        counts.learn(plan, self._latest.sites, broken.rows)
                    traced = self.find(request, refuted)
                    if not broken.can_repeat or (traced is None and plan in tried):
                        raise
                    tried += [dict(plan)] * (traced is None)

    def _run_as_planned(
        self, request: Request, traced: TracedCall | None, tensors: Sequence[Tensor]
    ) -> tuple[TracedCall, list[Tensor]]:
        with contextlib.ExitStack() as undo:
            try:
                return self._run(request, traced, tensors)
            except UnfrozenWeights as unfrozen:
                for weight in unfrozen.weights:
                    weight.requires_grad_()
            except UnequalMicroBatches:
                if not self._fill_caches(request, undo):
                    raise
            request = request._replace(snapshot=self._state.snapshot())
            served = self.run(request, self.find(request), tensors)
            undo.pop_all()
        return served

    def _fill_caches(self, request: Request, undo: contextlib.ExitStack) -> bool:
        """Do the first micro-batch's writes before the call. True if that changes no result.

        So it is where they keep a table that follows from constants and buffers.
        """

        def trace() -> TracedCall:
            with self._compiling(request._replace(snapshot=self._state.snapshot())) as compilation:
                return compilation.trace(folds_buffers=True)

        first = trace()
        if first.python.stored or first.python.is_idle:
            return False
        writes.apply_to_state(first.python.state_writes, (), undo)
        second = trace()
        digests = {each.outline and each.outline.digest for each in (first, second)}
        return second.python.is_idle and first.result == second.result and len(digests) == 1

    def _run(
        self, request: Request, traced: TracedCall | None, tensors: Sequence[Tensor]
    ) -> tuple[TracedCall, list[Tensor]]:
        traced = traced or self._compile_symbolic(request)
        if traced and traced.is_plain:
            return traced, traced.entry.run(self._state, request.snapshot, tensors)
        is_traced = traced is None
        with contextlib.ExitStack() as undo:
            micro_batches = self._run_python(request, traced, undo)
            traced = micro_batches[-1].traced
            rebound = self._state.rebound
            if traced.rebound and rebound.unshare(traced.rebound, self._bindings(request)):
                undo.close()
                request = request._replace(snapshot=self._state.snapshot())
                return self.run(request, self.find(request), tensors)
            extra = _extra_inputs(micro_batches)
            call = self._state.running_call
            call.arguments, call.weights = tensors, request.snapshot.weights
            try:
                outputs = traced.entry.run(self._state, request.snapshot, [*tensors, *extra])
            finally:
                call.arguments, call.weights = (), {}
            _fill_stored(micro_batches, outputs)
            undo.pop_all()
        if traced.rebound:
            # What a trace leaves to the garbage collector would hide a reference of the user's.
            rebound.note_call(traced.rebound, None if is_traced else self._bindings(request))
        return traced, outputs

    def _bindings(self, request: Request) -> Hashable:
        """Changes whenever the entries' references to the weights may have."""
        return id(request.snapshot), *(id(entry.bound_to) for entry in self.entries)

    def _run_python(
        self,
        request: Request,
        traced: TracedCall | None,
        undo: contextlib.ExitStack,
        compilation: Compilation | None = None,
    ) -> list[_MicroBatch]:
        """Do to Python's state what `forward` does in each micro-batch, and get them an entry."""
        micro_batches: list[_MicroBatch] = []
        with contextlib.ExitStack() as stack:
            unfilled: set[int] = set()
            for _ in range(request.settings.micro_batches_per_call):
                previous = micro_batches[-1].traced if micro_batches else None
                if traced is None or (previous and not _serves_again(previous)):
                    compilation = compilation or stack.enter_context(self._compiling(request))
                    try:
                        traced = self._trace(request, compilation, previous)
                    except UnfrozenWeights as unfrozen:
                        # To plan the call again with them would also change the earlier ones.
                        raise Error(unfrozen.message) if previous else unfrozen from None
                python = traced.python
                if unfilled.intersection(map(id, (*python.inputs, *python.constants))):
                    raise _refusal(request, micro_batches[0].traced, "reads what it has stored")
                is_idle = not python.state_writes and request.settings.micro_batches_per_call == 1
                types = () if is_idle else traced.stored_types()
                with torch.inference_mode(False):
                    stored = [torch.empty(shape, dtype=dtype) for dtype, shape in types]
                micro_batches.append(_MicroBatch(traced, list(python.inputs), stored))
                writes.apply_to_state(python.state_writes, stored, undo)
                unfilled.update(map(id, stored))
            if compilation:
                distinct = {id(each.traced): each.traced for each in micro_batches}
                if not self._give_entry(request, compilation, list(distinct.values())):
                    undo.close()
                    return self._run_python(request, None, undo, compilation)
        return micro_batches

    @contextlib.contextmanager
    def _compiling(self, request: Request, pattern: Pattern | None = None) -> Iterator[Compilation]:
        with failures.translating("compiling the model"), quick_collections():
            compilation = Compilation(self._state, self._binder, self._options, *request, pattern)
            compilation.learn_from(x for x in self.entries[:-5:-1] if x.key == request.key[1:])
            with contextlib.nullcontext() if self.has(request) else compilation.progress_bar():
                yield compilation

    def _trace(
        self, request: Request, compilation: Compilation, previous: TracedCall | None = None
    ) -> TracedCall:
        """`previous` is the trace of the micro-batch before, if this call has had one."""
        fitting = (traced for traced, _ in self._fitting(request))
        earlier = previous or next(
            itertools.chain(self._traces.get(request.key, ()), fitting), None
        )
        changes = earlier.python.guards.changes() if earlier else []
        caches = earlier.python.caches if earlier else ()
        self._changing.sources |= {x.identity: x for x in changes if x.identity not in caches}
        has_peers = any(entry.key == request.key[1:] for entry in self.entries)
        traced = compilation.trace(
            self._changing,
            asks_cache=not self.has(request),
            needs_graph=has_peers or previous is not None,
        )
        if previous is None:
            self._note_retrace(changes, traced)
        return traced

    def _note_retrace(self, changes: Sequence[Source], traced: TracedCall) -> None:
        causes = sorted({source.name for source in changes})
        if not causes and self._latest and self._latest.shape.tensors == traced.shape.tensors:
            causes = list(arguments.differences(self._latest.shape, traced.shape))
        self._retraces = self._retraces + 1 if causes else 0
        if self._retraces >= _RETRACES_BEFORE_WARNING and not self._has_warned:
            self._has_warned = True
            warn(
                "The model is traced again on every call, which is right but slow. What keeps "
                f"changing: {'; '.join(causes[:3])}. Keep such a value in a buffer or pass it as "
                "a tensor, and draw random numbers with torch."
            )

    def _give_entry(
        self, request: Request, compilation: Compilation, calls: Sequence[TracedCall]
    ) -> bool:
        """Find or compile the one entry that serves these traces, of which the last is new.

        False if they must all be made again, from the Python state that the first one found.
        """
        last = calls[-1]
        entry, lifted = self._entry_for(request, calls)
        if entry is None:
            try:
                entry = compilation.build(last, lifted)
            except UnsupportedOpError:
                if not lifted or len(calls) > 1:
                    raise
                entry = compilation.build(last)  # An operator needs its constant.
            if entry is None:
                return False
            self._unused += last.pattern is not None
        for traced in calls:
            traced.take(entry)
        self.add(request, last)
        return True

    def _entry_for(
        self, request: Request, calls: Sequence[TracedCall]
    ) -> tuple[CompiledEntry | None, set[int]]:
        """An entry that serves them all, or else the leaves that a new one should lift."""
        outline, pattern, varying = calls[-1].outline, calls[-1].pattern, set[int]()
        for traced in calls[:-1]:
            other = traced.outline
            if not (other and outline and other.structure == outline.structure):
                raise _refusal(request, calls[0], "runs other operators in each micro-batch")
            varying |= outline.differences(other)
        if varying and request.settings.parallel.input_group_size > 1:
            raise _refusal(request, calls[0], "uses other numbers in each micro-batch")
        lifted = set(varying)
        for entry in (each for each in reversed(self.entries) if each.key == request.key[1:]):
            if outline and entry.outline and entry.outline.structure == outline.structure:
                if pattern and not entry.admits(*pattern.variables.symbol_hints):
                    continue
                needed = varying | outline.differences(entry.outline)
                if needed <= entry.lifted:
                    return entry, set()
                lifted |= needed | entry.lifted
        return None, set() if request.settings.synthetic_data else lifted


def write_to_arguments(
    traced: TracedCall, outputs: list[Tensor], given: Mapping[str, Any]
) -> list[Tensor]:
    """Do what `forward` does to the containers that it is given. Returns the results alone."""
    count = len(outputs) - len(traced.python.stored)
    variables = traced.pattern.variables.values(traced.entry.symbols) if traced.pattern else ()
    computed = writes.Computed(outputs[count:], variables)
    writes.apply_to_arguments(traced.python.argument_writes, computed, given)
    return outputs[:count]


def _fill_stored(micro_batches: Sequence[_MicroBatch], outputs: Sequence[Tensor]) -> None:
    """Give the tensors that were put into Python's state their values, the last of `outputs`."""
    last = micro_batches[-1].stored
    for i, rows in enumerate(outputs[len(outputs) - len(last) :]):
        rows = rows.view(len(micro_batches), *last[i].shape)
        for micro_batch, row in zip(micro_batches, rows, strict=True):
            micro_batch.stored[i].data = row if len(rows) == 1 else row.clone()


def _serves_again(traced: TracedCall) -> bool:
    """Whether the next micro-batch finds Python's state as this trace did, after its writes."""
    return traced.python.is_idle or traced.python.guards.holds()


def _extra_inputs(micro_batches: Sequence[_MicroBatch]) -> list[Tensor]:
    """The inputs that follow the arguments, with a row for each micro-batch."""
    rows = [(*each.inputs, *each.traced.lifted) for each in micro_batches]
    if len(rows) == 1:
        return list(rows[0])
    executable = micro_batches[0].traced.entry.executable
    slots = executable.inputs[len(executable.inputs) - len(rows[0]) :]
    return [
        transfer.joined(torch.stack(values[: executable.slots[slot].rows]))
        for slot, values in zip(slots, zip(*rows, strict=True), strict=True)
    ]


def _refusal(request: Request, traced: TracedCall, problem: str) -> Error:
    python, count = traced.python, request.settings.micro_batches_per_call
    sources = [write.source for write in python.state_writes] + python.guards.changes()
    read = {source.identity for source in python.guards.changes()}
    source = next((each for each in sources if each.identity in read), sources[0])
    return UnequalMicroBatches(
        f"forward {problem}, through {source.name}, but a call runs its {count} micro-batches "
        "without Python in between.",
        python.lines.get(source.name),
        "Keep the state with register_buffer and draw with torch, or run one micro-batch per call.",
    )
