"""The Python side of one trace: its reads become guards, and its writes are done on each call."""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor, fx, nn

from poptorch_like import _torch
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.python import guards, writes
from poptorch_like.compiler.capture.python.bytecode import Use
from poptorch_like.compiler.capture.python.guard_maker import GuardMaker
from poptorch_like.compiler.capture.python.guards import Guards
from poptorch_like.compiler.capture.python.monitor import Monitor
from poptorch_like.compiler.capture.python.numbers import Numbers, Symbol
from poptorch_like.compiler.capture.python.plain_tensors import PlainTensors
from poptorch_like.compiler.capture.python.sources import (
    Contents,
    Source,
    holds,
    instances_in,
    items_of,
    tensors_under,
)
from poptorch_like.compiler.capture.python.stand_ins import StandIn, note_read
from poptorch_like.compiler.capture.python.state import PythonState, Record, cached_values
from poptorch_like.compiler.capture.python.write_maker import WriteMaker
from poptorch_like.compiler.capture.tracer.recorder import Recorder
from poptorch_like.ops.ir import TensorType
from poptorch_like.ops.ir.symints import SYMBOLIC
from poptorch_like.options.errors import SourceLine


@dataclass
class PythonCall:
    """The Python side of the calls that one trace serves."""

    guards: Guards = field(default_factory=Guards)
    state_writes: Sequence[writes.Write] = ()
    argument_writes: Sequence[writes.Write] = ()
    stored: Sequence[TensorType] = ()
    """The tensors that the programs compute for the writes, in one micro-batch."""
    inputs: list[Tensor] = field(default_factory=list)
    """The inputs of the graph that come from Python's state. The guards keep the list current."""
    constants: Sequence[Tensor] = ()
    """The plain tensors that are constants of the graph."""
    caches: Collection[Hashable] = ()
    """The identities of the sources in which forward stores constant tensors."""
    lines: Mapping[str, SourceLine | None] = field(default_factory=dict)
    """The user's line for each source that is written or cannot be compared, by its name."""
    compares_tensors: bool = False
    """Whether it may matter that two arguments are the same object."""

    @functools.cached_property
    def is_idle(self) -> bool:
        """Whether one micro-batch leaves nothing behind in Python for the next."""
        is_repeatable = not any(isinstance(guard, guards.NeverGuard) for guard in self.guards)
        return is_repeatable and not self.state_writes


@dataclass
class Changing:
    """The sources whose guards have failed. A trace makes their tensors and numbers inputs."""

    sources: dict[Hashable, Source] = field(default_factory=dict)
    """By their identity."""
    needed: set[Hashable] = field(default_factory=set)
    """The identities of those whose numbers Python needs, so that symbols are of no use."""


class NumbersNeeded(Exception):
    """The trace is of no use, since it could not do without the numbers behind its symbols."""


class PythonTrace:
    """Watches the Python code of one trace, undoes its changes, and makes a `PythonCall`."""

    def __init__(
        self, recorder: Recorder, input_types: list[TensorType], changing: Changing
    ) -> None:
        """The types of the inputs that come from Python's state are appended to `input_types`."""
        self.state = PythonState()
        self.is_abandoned = False
        """Whether another trace takes the place of this one."""
        self.tensors = PlainTensors(recorder, self.state, input_types, changing.sources)
        self._recorder, self._changing = recorder, changing
        self._monitor, self._numbers = Monitor(self.state), Numbers(self.tensors.add_input)
        self._own_modules: set[int] = set()
        self._weights: Collection[Tensor] = ()
        self._trained: list[Tensor] = []
        self._changes: list[Record] = []
        self._writes: dict[Hashable, writes.Write] = {}
        self._flags: list[Source] = []
        self._maker: WriteMaker | None = None

    def start(
        self,
        root: nn.Module,
        weights: Mapping[str, Tensor],
        trained: Sequence[str],
        arguments: Mapping[str, Any],
    ) -> None:
        self._own_modules, self._weights = set(map(id, root.modules())), weights.values()
        self._trained = [weights[name] for name in trained]
        for identity, source in self._changing.sources.items():
            if identity not in self._changing.needed:
                self._numbers.substitute(source)
        for name, value in arguments.items():
            self.state.add(value, name, (operator.itemgetter(name),))
        self.state.add(root, "")
        with _torch.no_function_modes():
            for name, weight in weights.items():
                self.state.add_weight(weight, name)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around each stretch of the model's code."""
        has_symbols = bool(self._numbers.originals)
        try:
            with (
                self._numbers if has_symbols else contextlib.nullcontext(),
                self._monitor.running(),
            ):
                yield
        except Exception:
            self._numbers.is_needed = has_symbols  # A symbol may be the cause.
            if not has_symbols:
                raise
        finally:
            self._changes = self.state.changes()
        self._refuse_needed_symbols()

    def expect_stand_ins(self) -> None:
        """A stand-in cannot notice `is` or `type`, so code that has those is taken to read it."""

        def note_reads(frame: FrameType) -> None:
            for each in instances_in(list(frame.f_locals.values()), StandIn):
                note_read(each)

        self._monitor.on_identity_test = note_reads

    def add_change(self, source: Source, before: Any) -> None:
        """Forward has assigned to `source`, which the executor guards itself."""
        self._changes.append(Record(source, before, Use.ASSIGNED))

    def add_flag(self, source: Source, flag: bool) -> None:
        """Forward has set this flag of a weight, but only on the fake tensor."""
        self._flags.append(source)
        self._writes[source.identity] = writes.Assign(source, None, writes.Evaluated(lambda: flag))

    def note_result(self, result: Any) -> None:
        if self._numbers.originals and holds(result, Symbol):
            self._numbers.is_needed = True
            self._refuse_needed_symbols()

    def _refuse_needed_symbols(self) -> None:
        numbers = self._numbers
        # `type(x)` is the one question that a symbol can neither answer nor notice.
        if numbers.originals and (numbers.is_needed or self.state.asks_for_types):
            numbers.is_needed = True
            self._changing.needed.update(source.identity for source, _ in numbers.originals)
            raise NumbersNeeded

    @property
    def has_changes(self) -> bool:
        return bool(self._writes or self.state.incomparable)

    def asks_for_grad_mode(self) -> bool:
        return "is_grad_enabled" in self.state.names_outside_torch

    def stored_outputs(
        self, to_fake: Callable[[Tensor], Tensor], micro_batches: int
    ) -> dict[str, fx.Node]:
        """Turn the changes into writes. Returns the tensors that those need, by slot."""
        numbers = self._numbers
        # A test of a counter may change its result within a call, which has only one graph.
        may_change = micro_batches > 1 and self._changes
        if numbers.originals and (may_change or self._stores_symbols()):
            numbers.is_needed = True
            self._refuse_needed_symbols()
        real_by_fake = functools.partial(self.tensors.real_by_fake, self._weights)
        self._maker = maker = WriteMaker(self._recorder, self.state, to_fake, real_by_fake)
        for record in self._changes:
            if write := maker.write_for(record):
                self._writes[record.source.identity] = write
        return {names.stored(index): node for node, index in maker.computed.items()}

    def _stores_symbols(self) -> bool:
        """A write can evaluate a symbol only where it takes the place of a symbol."""
        own = {source.identity for source, _ in self._numbers.originals}
        for record in self._changes:
            now = record.source.read()
            parts = items_of(now).values() if isinstance(record.source, Contents) else [now]
            if record.source.identity in own:
                parts = [part for part in parts if type(part) is not Symbol]
            if holds(list(parts), Symbol):
                return True
        return False

    def restore(self) -> None:
        """Undo the changes, but for what a useful trace has appended to a log, tensors apart."""
        for record in self._changes:
            is_useful = not (self.is_abandoned or self._numbers.is_needed)
            is_kept = is_useful and record.has_only_grown() and not record.path
            if not is_kept or holds(
                record.source.read()[len(record.before) :], (Tensor, StandIn, *SYMBOLIC)
            ):
                record.source.write(record.before)
        self._numbers.restore()
        for function in self.state.cached_functions:
            if holds(cached_values(function), (_torch.FakeTensor, *SYMBOLIC)):
                function.cache_clear()

    def finish(self, is_weight: Callable[[Tensor], bool]) -> PythonCall:
        """To be called after the trace, when the model and torch's switches are as they were."""
        state, tensors, maker, numbers = self.state, self.tensors, self._maker, self._numbers
        for table, key, tensor in maker.real_attributes if maker else ():
            table[key] = tensor
        made, constants = maker.constants if maker else [], tensors.constants(is_weight)
        replaced = [record for record in self._changes if record.source.identity in self._writes]
        for record in state.records_of(self._changing.sources):
            if any(tensors.index_of(x) is not None for x in tensors_under(record.before)):
                replaced.append(record)
        symbolic = [source.identity for source, _ in numbers.originals]
        guard_maker = GuardMaker(state, tensors, constants, self._writes, symbolic)
        found = list(guard_maker.guards(replaced, self._own_modules))
        found += (guards.ConstantGuard(source, tensor) for source, tensor in made)
        found += map(guards.ValueGuard, self._flags)
        found += [guards.GradientHooksGuard(self._trained)] if self._trained else []
        found += [numbers.guard(tensors.inputs)] if symbolic else []
        all_writes = self._writes.values()
        named = (*state.incomparable, *(write.source for write in all_writes))
        return PythonCall(
            Guards(found),
            [write for write in all_writes if not write.path],
            [write for write in all_writes if write.path],
            [node.meta["type"] for node in maker.computed] if maker else [],
            tensors.inputs,
            constants,
            {source.identity for source, _ in made},
            {source.name: state.line_of(source) for source in named},
            state.compares_tensors,
        )
