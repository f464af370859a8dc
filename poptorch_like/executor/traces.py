"""An executor's traces, and the compiled entries that they share.

A call takes a trace whose guards hold, and is traced again if there is none. A new trace takes the
entry of an earlier one with an equal graph. Where graphs differ only in numbers and constants,
those become inputs of one entry that serves them all.
"""

import contextlib
import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Sequence, Set
from typing import NamedTuple, TypeVar

from poptorch_like.compiler.capture.python.sources import Source
from poptorch_like.compiler.capture.python.trace import Changing
from poptorch_like.executor import arguments, generation
from poptorch_like.executor.arguments import CallShape
from poptorch_like.executor.compilation import Compilation, TracedCall
from poptorch_like.executor.compiled import CompiledEntry
from poptorch_like.executor.sizes import Family, Numbers, Pattern, declared_numbers, family_of
from poptorch_like.executor.state import LiveState, StateSnapshot
from poptorch_like.ops.ir.size import SizeNeeded
from poptorch_like.options import Options
from poptorch_like.options.errors import Error, UnsupportedOpError
from poptorch_like.options.garbage import quick_collections
from poptorch_like.options.log import logger, warn
from poptorch_like.options.settings import Settings
from poptorch_like.runtime import failures

T = TypeVar("T")
MAX_ENTRIES = 128
"""How many entries and call shapes an executor keeps. The least recently used are dropped."""
MAX_ATTACHED = 48
"""How many of those entries keep their sessions, each of which has threads of its own."""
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


class Traces:
    def __init__(self, state: LiveState, binder: arguments.Binder, options: Options) -> None:
        self.entries: list[CompiledEntry] = []
        """The most recently used is the last."""
        self.latest: TracedCall | None = None
        self.latest_entry: CompiledEntry | None = None
        self._state, self._binder, self._options = state, binder, options
        self._traces: dict[Hashable, list[TracedCall]] = {}
        """By the key of their request, or by that of their family if they have symbolic sizes."""
        self._families: dict[Hashable, Family] = {}
        self._changing = Changing()
        self._retraces, self._has_warned = 0, False
        self._unused = 0
        """How many symbolic executables were compiled since one last served a second size."""

    def clear(self) -> None:
        self.entries, self._traces, self._changing = [], {}, Changing()
        self._families.clear()
        self.latest = self.latest_entry = None

    def has(self, request: Request) -> bool:
        """Whether a call of this shape has been traced, or has an entry from a file."""
        is_traced = request.key in self._traces or any(self._fitting(request))
        return is_traced or self._loaded_for(request) is not None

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
                if traced is not self.latest or traced.entry is not self.latest_entry:
                    self.add(request, traced)
                return traced
        for traced, symbols in self._fitting(request):
            if traced not in refuted and traced.python.guards.holds():
                self._retraces = 0
                if self._unused and symbols != traced.entry.symbols:
                    self._unused = 0
                if traced is not self.latest or traced.entry is not self.latest_entry:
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
            self.drop(self.entries[0])
        traced.serve(request.shape, symbols)
        self.latest, self.latest_entry = traced, entry

    def add_loaded(self, request: Request, entry: CompiledEntry) -> None:
        """Keep an entry from a file. It serves no call until a trace has confirmed it."""
        if earlier := self._loaded_for(request):
            self.drop(earlier[0])
        entry.key = request.key[1:]
        self.entries.append(entry)
        self.latest, self.latest_entry = None, entry
        self.recall(request)

    def _loaded_for(self, request: Request) -> tuple[CompiledEntry, tuple[int, ...]] | None:
        """An unconfirmed entry from a file that takes the call, and the values of its symbols."""
        for entry in (x for x in self.entries[::-1] if x.saved and x.key == request.key[1:]):
            common, numbers = family_of(request.shape)
            if entry.pattern and family_of(entry.shape)[0] == common:
                if (symbols := entry.pattern.matcher()(numbers)) and entry.admits(*symbols):
                    return entry, symbols
            elif entry.shape == request.shape:
                return entry, ()
        return None

    def drop(self, entry: CompiledEntry) -> None:
        """Forget an entry, and the traces that it serves."""
        self.entries = [each for each in self.entries if each is not entry]
        for calls in self._traces.values():
            calls[:] = (each for each in calls if each.entry is not entry)
        if entry is self.latest_entry:
            self.latest = None
            self.latest_entry = self.entries[-1] if self.entries else None

    def compile(self, request: Request) -> TracedCall:
        """A trace that is right for the call, with its entry. The Python state stays as it is."""
        if traced := self.find(request):
            return traced
        return self.compile_symbolic(request) or self._compile(request, None)

    def _compile(self, request: Request, pattern: Pattern | None) -> TracedCall:
        is_alone = request.settings.micro_batches_per_call == 1

        def attempt(compilation: Compilation) -> TracedCall | None:
            traced = self.trace(request, compilation)
            if pattern and not (is_alone or traced.python.is_idle):
                raise Error("forward changes Python's state between micro-batches")
            return traced if self.give_entry(request, compilation, [traced]) else None

        traced = self._until_built(request, pattern, attempt)
        if pattern:
            pattern.variables.torch_symbols = None
        return traced

    def compile_symbolic(self, request: Request) -> TracedCall | None:
        """Compile with symbols for the sizes that vary, and with fewer if that fails.

        None leaves it to static sizes to give the result, or the error to report.
        """
        if request.key in self._traces or not self._can_vary(request):
            return None
        family = self._family(request.family[0])
        named = self._options.exists("varying_dimensions") and self._options.varying_dimensions
        lengths = {} if request.shape.module is None else generation.LENGTHS
        declared = declared_numbers(request.shape, {**lengths, **(named or {})})
        count = arguments.micro_batch_count(request.settings)
        pattern = family.pattern_for(request.shape, count, declared)
        if loaded := self._loaded_for(request):  # Only a trace with its symbols can confirm it.
            entry, symbols = loaded
            pattern = entry.pattern and entry.pattern.at(symbols)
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

    def _can_vary(self, request: Request) -> bool:
        """Whether the call may be compiled with symbolic sizes."""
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
        if (entry := self.latest_entry) is None:
            return []
        shape, pattern = entry.shape, entry.pattern
        common, numbers = family_of(shape)
        family = self._families.get((common, *(entry.key or ())), Family())
        return family.describe(shape, pattern.numbers if pattern else numbers)

    def self_contained(self, request: Request, *, is_static: bool = False) -> CompiledEntry:
        """An entry whose programs take the arguments and give the results, and nothing else."""
        traced = self.compile(request)
        if traced.is_self_contained and not (is_static and traced.pattern):
            entry = traced.entry
            if entry.outline is None:  # A hit in the cache has cut its trace short.
                pattern = traced.pattern and traced.pattern.at(entry.symbols)
                with self.compiling(request, pattern) as compilation:
                    entry.outline = compilation.trace().outline
            return entry

        def attempt(compilation: Compilation) -> CompiledEntry | None:
            if entry := compilation.build(compilation.trace(does_writes=False)):
                entry.outline = None  # The trace of a call differs, so none could confirm it.
            return entry

        return self._until_built(request, None, attempt)

    def _until_built(
        self, request: Request, pattern: Pattern | None, attempt: Callable[[Compilation], T | None]
    ) -> T:
        """Repeat `attempt` while it returns None, which means that lowering needs a new trace."""
        with self.compiling(request, pattern) as compilation:
            while (result := attempt(compilation)) is None:
                pass
        return result

    @contextlib.contextmanager
    def compiling(self, request: Request, pattern: Pattern | None = None) -> Iterator[Compilation]:
        with failures.translating("compiling the model"), quick_collections():
            compilation = Compilation(self._state, self._binder, self._options, *request, pattern)
            compilation.learn_from(x for x in self.entries[:-5:-1] if x.key == request.key[1:])
            with contextlib.nullcontext() if self.has(request) else compilation.progress_bar():
                yield compilation
            compilation.end()

    def trace(
        self, request: Request, compilation: Compilation, previous: TracedCall | None = None
    ) -> TracedCall:
        """Trace one micro-batch. `previous` is the trace of the one before it in this call."""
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
        if not causes and self.latest and self.latest.shape.tensors == traced.shape.tensors:
            causes = list(arguments.differences(self.latest.shape, traced.shape))
        self._retraces = self._retraces + 1 if causes else 0
        if self._retraces >= _RETRACES_BEFORE_WARNING and not self._has_warned:
            self._has_warned = True
            warn(
                "The model is traced again on every call, which is right but slow. What keeps "
                f"changing: {'; '.join(causes[:3])}. Keep such a value in a buffer or pass it as "
                "a tensor, and draw random numbers with torch."
            )

    def give_entry(
        self,
        request: Request,
        compilation: Compilation,
        calls: Sequence[TracedCall],
        varying: Set[int] = frozenset(),
    ) -> bool:
        """Find or compile the one entry that serves these traces, of which the last is new.

        `varying` has the leaves in which their outlines differ. The result is False if the traces
        must all be made again, from the Python state that the first one found.
        """
        last = calls[-1]
        refuted = self._check_loaded(request, last)
        entry, lifted = self._entry_for(request, last, varying)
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
            if refuted and refuted.saved:
                entry.provenance = refuted.saved.explain_compiling()
        if refuted:
            self.drop(refuted)
        for traced in calls:
            traced.take(entry)
        self.add(request, last)
        return True

    def _check_loaded(self, request: Request, traced: TracedCall) -> CompiledEntry | None:
        """Confirm the file's entry for the call if it has this trace's graph, or else return it."""
        entry, _ = self._loaded_for(request) or (None, ())
        if entry and entry.saved and traced.outline and entry.saved.digest == traced.outline.digest:
            entry.outline, entry.rebound, entry.saved = traced.outline, traced.rebound, None
            return None
        return entry

    def _entry_for(
        self, request: Request, traced: TracedCall, varying: Set[int]
    ) -> tuple[CompiledEntry | None, set[int]]:
        """An entry that serves the trace, or else the leaves that a new one should lift."""
        outline, pattern, lifted = traced.outline, traced.pattern, set(varying)
        for entry in (each for each in reversed(self.entries) if each.key == request.key[1:]):
            if outline and entry.outline and entry.outline.structure == outline.structure:
                if pattern and not entry.admits(*pattern.variables.symbol_hints):
                    continue
                needed = {*varying, *outline.differences(entry.outline)}
                if needed <= entry.lifted:
                    return entry, set()
                lifted |= needed | entry.lifted
        return None, set() if request.settings.synthetic_data else lifted
