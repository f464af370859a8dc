"""The Python side of one trace: its reads become guards, and its writes are done on each call."""

import collections
import contextlib
import functools
import gc
import operator
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from poptorch_like import _torch
from poptorch_like.compiler import names
from poptorch_like.compiler.capture.python import guards, pytree, writes
from poptorch_like.compiler.capture.python.bytecode import Use
from poptorch_like.compiler.capture.python.guards import Guard, Guards, tensor_signature
from poptorch_like.compiler.capture.python.sources import (
    MISSING,
    ArrayData,
    Attribute,
    Contents,
    GeneratorState,
    Source,
    Switch,
)
from poptorch_like.compiler.capture.python.state import PythonState, Record, cached_values
from poptorch_like.compiler.capture.python.watch import Watch
from poptorch_like.compiler.capture.tracer.recorder import Recorder
from poptorch_like.ops.ir import TensorType
from poptorch_like.options.errors import Error, SourceLine

AUTOCAST_DEVICES = ("cpu", "cuda")
_ASKED_SWITCHES: dict[str, Callable[[], Any]] = {
    "is_grad_enabled": torch.is_grad_enabled,
    "are_deterministic_algorithms_enabled": torch.are_deterministic_algorithms_enabled,
    "get_float32_matmul_precision": torch.get_float32_matmul_precision,
    "get_num_threads": torch.get_num_threads,
    "is_anomaly_enabled": torch.is_anomaly_enabled,
}
"""Settings of torch that matter only to a model that asks for them, by the name that it calls."""


@dataclass
class PythonCall:
    """The Python side of the calls that one trace serves."""

    guards: Guards = field(default_factory=Guards)
    state_writes: Sequence[writes.Write] = ()
    argument_writes: Sequence[writes.Write] = ()
    stored: Sequence[TensorType] = ()
    """The tensors that the programs compute for the writes, in one micro-batch."""
    inputs: list[Tensor] = field(default_factory=list)
    """The plain tensors that are inputs of the graph. The guards keep the list current."""
    constants: Sequence[Tensor] = ()
    """The plain tensors that are constants of the graph."""
    line_of: Callable[[Source], SourceLine | None] = lambda source: None

    @functools.cached_property
    def is_idle(self) -> bool:
        """Whether one micro-batch leaves nothing behind in Python for the next."""
        is_repeatable = not any(isinstance(guard, guards.NeverGuard) for guard in self.guards)
        return is_repeatable and not self.state_writes


class PythonTrace:
    def __init__(
        self, recorder: Recorder, input_types: list[TensorType], changing: Collection[Hashable]
    ) -> None:
        """A plain tensor is a constant, unless the identity of its source is in `changing`.

        Then it is one more input, whose type is appended to `input_types`.
        """
        self.state = PythonState()
        self._watch = Watch(self.state)
        self._recorder, self._input_types, self._changing = recorder, input_types, changing
        self._own_modules: set[int] = set()
        self._weights: Collection[Tensor] = ()
        self._trained: list[Tensor] = []
        self._used: dict[int, Tensor] = {}
        self._inputs: list[Tensor] = []
        self._constants: dict[int, Tensor] = {}
        self._made: list[tuple[Source, Tensor]] = []
        """The constants that forward has computed and stored."""
        self._real_attributes: list[tuple[dict[str, Any], str, Tensor]] = []
        """What the modules that forward has made get for their fake tensors, after the trace."""
        self._changes: list[Record] = []
        self._writes: dict[Hashable, writes.Write] = {}
        self._fresh: set[Hashable] = set()
        """The sources that forward gives a module or a function of its own making."""
        self._stored: dict[fx.Node, int] = {}

    def start(
        self,
        root: nn.Module,
        weights: Mapping[str, Tensor],
        trained: Sequence[str],
        arguments: Mapping[str, Any],
    ) -> None:
        self._own_modules = set(map(id, root.modules()))
        self._weights = weights.values()
        self._trained = [weights[name] for name in trained]
        for name, value in arguments.items():
            self.state.add(value, name, (operator.itemgetter(name),))
        self.state.add(root, "")
        with _torch.no_function_modes():
            for name, weight in weights.items():
                self.state.add_weight(weight, name)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self._watch.running():
                yield
        finally:
            self._changes = self.state.changes()

    def note_use(self, real: Tensor) -> None:
        """Called before a real tensor gets its fake one."""
        self._used[id(real)] = real
        if self._changing and not self._recorder.knows(real) and self._is_changing(real):
            self._recorder.require_dense(real)
            slot = names.input_(len(self._input_types))
            with _torch.real_tensors():
                self._input_types.append(TensorType.of(real))
                self._recorder.placeholder(slot, self._input_types[-1], real)
            self._inputs.append(real)

    def _is_changing(self, real: Tensor) -> bool:
        with _torch.no_function_modes():
            if isinstance(real, nn.Parameter) or (real.requires_grad and real.is_leaf):
                return False
        sources = self.state.tensors.get(id(real), (None, []))[1]
        return any(source.identity in self._changing for source in sources) or any(
            real is tensor
            for record in self._records_of(self._changing)
            for tensor in _tensors_in(record.before)
        )

    def _records_of(self, identities: Collection[Any]) -> Iterator[Record]:
        scopes = {id(scope.owner): scope for scope in self.state.namespaces.values()}
        for owner, key in identities:
            if (owner, key) in self.state.records:
                yield self.state.records[owner, key]
            elif owner in scopes:
                yield scopes[owner].record_of(key)

    @property
    def has_changes(self) -> bool:
        return bool(self._writes or self.state.incomparable)

    def asks_for_grad_mode(self) -> bool:
        return "is_grad_enabled" in self.state.names_outside_torch

    def written_tensors(self, is_weight: Callable[[Tensor], bool]) -> list[Tensor]:
        """The plain tensors that forward has written to in place."""
        recorder, written = self._recorder, []
        arrays = [r.source for r in self.state.records.values() if type(r.source) is ArrayData]
        for real in filter(recorder.knows, list(self._used.values())):
            fake = recorder.to_fake(real)
            if is_weight(fake) or not recorder.memory.version(fake):
                continue
            if id(real) in self.state.tensors:
                written.append(real)
                continue
            for source in arrays:
                low, high = np.lib.array_utils.byte_bounds(np.asarray(source.owner))
                if low <= real.data_ptr() < high:
                    raise Error(
                        f"forward writes to the array {source.name} through a tensor.",
                        self.state.line_of(source),
                        "Keep the tensor itself, with register_buffer.",
                    )
        return written

    # Writes

    def stored_outputs(self, to_fake: Callable[[Tensor], Tensor]) -> dict[str, fx.Node]:
        """Turn the changes into writes. Returns the tensors that those need, by slot."""
        for record in self._changes:
            if write := self._write_for(record, functools.partial(self._store, record, to_fake)):
                self._writes[record.source.identity] = write
        return {names.stored(index): node for node, index in self._stored.items()}

    def _write_for(
        self, record: Record, store: Callable[[Any], writes.Stored]
    ) -> writes.Write | None:
        source, before, now = record.source, record.before, record.source.read()
        head = source, record.path, self.state.line_of(source)
        if not isinstance(source, Contents):
            if record.use is Use.UPDATED and type(before) is type(now) is int:
                return writes.Increment(*head, now - before)
            is_code = isinstance(now, nn.Module | types.FunctionType)
            if is_code and type(now) is type(before) and not self.state.has_found(now):
                self._fresh.add(source.identity)
            return writes.Assign(*head, store(now))
        if _only_grew(record):
            items = store(now[len(before) :])
            return writes.Append(*head, items) if items.tensors else None
        old, new = (x if isinstance(x, dict) else dict(enumerate(x)) for x in (before, now))
        moved = {} if isinstance(source.owner, set) else {id(x): key for key, x in old.items()}

        def item_for(key: Any, item: Any) -> Any:
            if id(item) not in moved:
                return store(item)
            return key if old.get(key, MISSING) is item else moved[id(item)]

        if any(map(_holds_fakes, new)):
            raise self._cannot_store(source, "a tensor as a key")
        return writes.Refill(*head, {key: item_for(key, item) for key, item in new.items()})

    def _store(
        self, record: Record, to_fake: Callable[[Tensor], Tensor], value: Any
    ) -> writes.Stored:
        tensors: list[Tensor] = []
        try:
            spec = pytree.flatten(value, tensors)
        except Error:
            raise self._cannot_store(record.source, "tensors in a set or an iterator") from None
        for constant in _constants_in(spec):
            if not self.state.has_found(constant):
                self._make_real(record.source, constant)
        parts: list[Tensor | int] = []
        for tensor in tensors:
            fake = to_fake(tensor)
            if (real := self._real_of(fake)) is not None and not self._is_input(real):
                parts.append(real)
            elif isinstance(tensor, nn.Parameter):
                raise self._cannot_store(record.source, "a new parameter")
            elif (node := self._recorder.node(fake)).meta["varies"] or record.path:
                parts.append(self._stored.setdefault(node, len(self._stored)))
            else:
                parts.append(self._constant(record.source, node))
        return writes.Stored(spec, parts)

    def _make_real(self, source: Source, value: Any) -> None:
        """A module that forward has made is stored as it is, so it must hold real tensors."""
        for module in value.modules() if isinstance(value, nn.Module) else ():
            if any(True for _ in module.parameters(recurse=False)):
                raise self._cannot_store(source, "a new layer with parameters")
            for table in (vars(module), *_torch.weight_registries(module)):
                for key, item in table.items():
                    if isinstance(item, _torch.FakeTensor):
                        if (node := self._recorder.node(item)).meta["varies"]:
                            raise self._cannot_store(source, "a new layer with computed tensors")
                        self._real_attributes.append((table, key, self._constant(source, node)))
        if isinstance(value, types.FunctionType | functools.partial) and _holds_fakes(value):
            raise self._cannot_store(source, "a function that holds computed tensors")

    def _constant(self, source: Source, node: fx.Node) -> Tensor:
        with _torch.real_tensors():
            value: Tensor = self._recorder.constant_value(node).clone()
        self._made.append((source, value))
        return value

    def _cannot_store(self, source: Source, what: str) -> Error:
        return Error(
            f"forward stores {what} in {source.name}, which a compiled call cannot do again.",
            self.state.line_of(source),
            "Make layers and parameters in __init__, and store tensors in lists, tuples or dicts.",
        )

    def _real_of(self, fake: Tensor) -> Tensor | None:
        """The weight or the plain tensor for which `fake` stands, if any."""
        recorder = self._recorder
        known = filter(recorder.knows, (*self._weights, *self._used.values()))
        return next((real for real in known if recorder.to_fake(real) is fake), None)

    def _is_input(self, real: Tensor) -> bool:
        return any(real is tensor for tensor in self._inputs)

    def restore(self) -> None:
        """Undo the changes, but for what was appended to a log and holds no tensor."""
        for record in self._changes:
            if not _only_grew(record) or _holds_fakes(record.source.read()[len(record.before) :]):
                record.source.write(record.before)
        for function in self.state.cached_functions:
            if _holds_fakes(cached_values(function)):
                function.cache_clear()

    # Guards

    def finish(self, is_weight: Callable[[Tensor], bool]) -> PythonCall:
        """To be called after the trace, when the model and torch's switches are as they were."""
        for table, key, tensor in self._real_attributes:
            table[key] = tensor
        for real, _ in self.state.tensors.values():
            is_traced = self._recorder.knows(real) and not self._is_input(real)
            if is_traced and not is_weight(self._recorder.to_fake(real)):
                self._constants[id(real)] = real
        all_writes = self._writes.values()
        lines = {each.name: self.state.line_of(each) for each in self.state.incomparable}
        lines |= {write.source.name: write.line for write in all_writes}
        return PythonCall(
            Guards(_GuardMaker(self).guards()),
            [write for write in all_writes if not write.path],
            [write for write in all_writes if write.path],
            [node.meta["type"] for node in self._stored],
            self._inputs,
            list(self._constants.values()),
            lambda source: lines.get(source.name),
        )


def guards_without_trace(root: nn.Module) -> Guards:
    """For programs that were loaded: all the attributes of the model are taken to be read."""
    trace = PythonTrace(Recorder(), [], ())
    trace.start(root, {}, (), {})
    for module in root.modules():
        trace.state.read_all(module)
    return trace.finish(lambda tensor: False).guards


class _GuardMaker:
    """Chooses a guard for each source that a finished trace has read."""

    def __init__(self, trace: PythonTrace) -> None:
        self._trace, self._state = trace, trace.state
        self._covered: set[Any] = set()
        """The identities of the sources that need no guard but those made so far."""
        self._in_trees: set[int] = set()
        """The ids of the objects that a `TreeGuard` compares by value."""
        self._inputs_followed: set[int] = set()

    def guards(self) -> Iterator[Guard]:
        trace, state = self._trace, self._state
        yield from map(guards.NeverGuard, state.incomparable)
        yield from map(guards.ValueGuard, _switches(state.names_outside_torch))
        # An outer source comes before those inside it, whose guards it may make needless.
        written = [record for record in trace._changes if record.source.identity in trace._writes]
        with_inputs = [
            record
            for record in trace._records_of(trace._changing)
            if any(map(trace._is_input, _tensors_in(record.before)))
        ]
        for record in (*written, *with_inputs):
            if not record.path and record.source.identity not in self._covered:
                yield from self._for_replaced(record)
        yield from self._for_namespaces()
        yield from self._for_records()
        for module, registry in state.registries:
            if id(module) not in trace._own_modules:
                yield guards.ContentsGuard(registry.source.owner, registry.source.name)
        for key, tensor in trace._constants.items():
            if key not in self._in_trees:
                yield guards.ConstantGuard(state.tensors[key][1][0], tensor)
        for tensor in trace._inputs:
            if id(tensor) not in self._inputs_followed:
                yield guards.TypeGuard(state.tensors[id(tensor)][1][0], tensor)
        yield from (guards.ConstantGuard(source, tensor) for source, tensor in trace._made)
        if trace._trained:
            yield guards.GradientHooksGuard(trace._trained)

    def _for_replaced(self, record: Record) -> Iterator[Guard]:
        """For a source that holds other objects on each call."""
        source, write = record.source, self._trace._writes.get(record.source.identity)
        if isinstance(source, GeneratorState | ArrayData):
            yield guards.ValueGuard(source)
        elif isinstance(write, writes.Increment) or source.identity in self._trace._fresh:
            yield guards.ClassGuard(source)
        elif record.use > Use.ASSIGNED and not isinstance(write, writes.Append):
            inner = _parts_of(record.before)
            # A write to an inner object is done to that very object, so it must stay.
            if any(id(each.source.owner) in inner for each in self._trace._writes.values()):
                return
            try:
                yield guards.TreeGuard(source, self._check_for)
            except Error:
                return
            self._in_trees |= inner
        self._covered.add(source.identity)

    def _check_for(self, old: Tensor) -> Callable[[Tensor], bool]:
        trace, signature = self._trace, tensor_signature(old)
        sources = self._state.tensors.get(id(old), (None, []))[1]
        if id(old) in trace._constants:
            return guards.ConstantGuard(sources[0], old).accepts
        if id(old) not in trace._used and not trace._recorder.knows(old):
            return lambda new: tensor_signature(new) == signature
        if not trace._is_input(old) or id(old) in self._inputs_followed or len(sources) > 1:
            return functools.partial(operator.is_, old)
        inputs = trace._inputs
        index = next(i for i, tensor in enumerate(inputs) if tensor is old)
        self._inputs_followed.add(id(old))

        def follow(new: Tensor) -> bool:
            inputs[index] = new
            return tensor_signature(new) == signature

        return follow

    def _for_namespaces(self) -> Iterator[Guard]:
        covered: dict[int, set[Any]] = collections.defaultdict(set)
        for owner, key in self._covered:
            covered[owner].add(key)
        names_in = functools.cache(lambda ids: {k for uses in by_ids[ids] for k in uses})
        by_ids: dict[Hashable, Any] = {}
        for scope in self._state.namespaces.values():
            if scope.path or id(scope.owner) in self._in_trees:
                continue
            ignored = _torch.BOOKKEEPING | covered.get(id(scope.owner), set())
            if id(scope.owner) in self._trace._own_modules:
                ignored |= {"training"}  # The executor follows the modes itself.
            uses = [each for each in scope.uses if each]
            by_ids[ids := tuple(map(id, uses))] = uses
            if scope.is_all_read or uses:
                keys = None if scope.is_all_read else names_in(ids)
                yield guards.NamespaceGuard(Source(scope.prefix, scope.owner), keys, ignored)

    def _for_records(self) -> Iterator[Guard]:
        for record in self._state.records.values():
            source = record.source
            is_covered = source.identity in self._covered or id(source.owner) in self._in_trees
            if record.path or is_covered:
                continue
            if not isinstance(source, Contents):
                is_slot = isinstance(source, Attribute) and not _is_function_part(source)
                if not is_slot or source.key in self._state.attributes:
                    yield guards.ValueGuard(source)
            elif not _is_log(record) or source.identity in self._trace._writes:
                is_global = any(source.owner is table for table in _torch.GLOBAL_MODULE_HOOKS)
                guard = guards.GlobalHooksGuard if is_global else guards.ContentsGuard
                yield guard(source.owner, source.name)


def _switches(asked: Collection[str]) -> Iterator[Source]:
    yield Switch("torch's default dtype", torch.get_default_dtype)
    yield Switch("torch.autocast", _torch.is_any_autocast_enabled)
    for device in AUTOCAST_DEVICES if _torch.is_any_autocast_enabled() else ():
        for getter in (torch.is_autocast_enabled, torch.get_autocast_dtype):
            yield Switch("torch.autocast", functools.partial(getter, device))
    yield from (Switch(f"torch.{k}()", read) for k, read in _ASKED_SWITCHES.items() if k in asked)


def _is_function_part(source: Source) -> bool:
    return isinstance(source.owner, types.CellType | types.FunctionType)


def _is_log(record: Record) -> bool:
    """Whether the source is a list that forward only appends to."""
    return record.use is Use.UPDATED and isinstance(record.source.owner, list | collections.deque)


def _only_grew(record: Record) -> bool:
    if not (isinstance(record.source, Contents) and _is_log(record)):
        return False
    now, before = record.source.owner, record.before
    return len(now) > len(before) and all(map(operator.is_, now, before))


def _tensors_in(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    with contextlib.suppress(Error):
        pytree.flatten(value, tensors)
    return tensors


def _constants_in(spec: pytree.TreeSpec) -> Iterator[Any]:
    if spec.form == "constant" and spec.context:
        yield spec.context.value
    for child in spec.children:
        yield from _constants_in(child)


def _parts_of(value: Any) -> set[int]:
    """The ids of the tensors, containers and plain objects that `flatten` finds in `value`."""
    found, pending = set(), [value]
    while pending:
        item = pending.pop()
        if id(item) not in found and not (pytree.is_opaque(item) or item is MISSING):
            found.add(id(item))
            pending += () if isinstance(item, Tensor) else gc.get_referents(item)
    return found


def _holds_fakes(value: Any) -> bool:
    seen, pending = set(), [value]
    while pending:
        item = pending.pop()
        if isinstance(item, _torch.FakeTensor):
            return True
        if id(item) not in seen and not isinstance(item, Tensor):
            seen.add(id(item))
            if isinstance(item, types.FunctionType):
                pending += (*(item.__closure__ or ()), item.__defaults__)
            elif not pytree.is_opaque(item):
                pending += gc.get_referents(item)
    return False
