"""Chooses a guard for each source that a trace has read."""

import collections
import functools
import gc
import operator
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.compiler.capture.python import guards, pytree, writes
from poptorch_like.compiler.capture.python.bytecode import Use
from poptorch_like.compiler.capture.python.guards import Guard, tensor_signature
from poptorch_like.compiler.capture.python.plain_tensors import PlainTensors
from poptorch_like.compiler.capture.python.sources import (
    MISSING,
    ArrayData,
    Attribute,
    Contents,
    GeneratorState,
    Source,
    Switch,
)
from poptorch_like.compiler.capture.python.state import PythonState, Record
from poptorch_like.options.errors import Error

AUTOCAST_DEVICES = ("cpu", "cuda")
_ASKED_SWITCHES: dict[str, Callable[[], Any]] = {
    "is_grad_enabled": torch.is_grad_enabled,
    "are_deterministic_algorithms_enabled": torch.are_deterministic_algorithms_enabled,
    "get_float32_matmul_precision": torch.get_float32_matmul_precision,
    "get_num_threads": torch.get_num_threads,
    "is_anomaly_enabled": torch.is_anomaly_enabled,
}
"""Settings of torch that matter only to a model that asks for them, by the name that it calls."""


class GuardMaker:
    """Makes the guards after a trace, when the model and torch's switches are as they were."""

    def __init__(
        self,
        state: PythonState,
        tensors: PlainTensors,
        constants: Collection[Tensor],
        all_writes: Mapping[Any, writes.Write],
        covered: Collection[Any],
    ) -> None:
        """`all_writes` is by the identity of their source, and `covered` has such identities."""
        self._state, self._tensors, self._writes = state, tensors, all_writes
        self._constants = {id(tensor): tensor for tensor in constants}
        self._covered = set(covered)
        """The sources that need no guard but those made so far."""
        self._in_trees: set[int] = set()
        """The ids of the objects that a `TreeGuard` compares by value."""
        self._followed: set[int] = set()
        """The ids of the inputs that a `TreeGuard` replaces with their successors."""

    def guards(self, replaced: Sequence[Record], own_modules: Collection[int]) -> Iterator[Guard]:
        """`replaced` has the sources that hold other objects on each call.

        The executor follows the modes and the weights of its own modules, given by id, itself.
        """
        state = self._state
        yield from map(guards.NeverGuard, state.incomparable)
        yield from map(guards.ValueGuard, _switches(state.names_outside_torch))
        for record in replaced:
            if not (record.path or self._is_covered(record.source)):
                yield from self._for_replaced(record)
        yield from self._for_namespaces(own_modules)
        for record in state.records.values():
            if not (record.path or self._is_covered(record.source)):
                yield from self._for_record(record)
        for module, registry in state.registries:
            if id(module) not in own_modules:
                yield guards.ContentsGuard(registry.source.owner, registry.source.name)
        for key, (tensor, sources) in state.tensors.items():
            if key in self._constants and key not in self._in_trees:
                yield guards.ConstantGuard(sources[0], tensor)
            elif key not in self._followed and self._tensors.index_of(tensor) is not None:
                yield guards.TypeGuard(sources[0], tensor)

    def _is_covered(self, source: Source) -> bool:
        return source.identity in self._covered or id(source.owner) in self._in_trees

    def _for_replaced(self, record: Record) -> Iterator[Guard]:
        source, write = record.source, self._writes.get(record.source.identity)
        if isinstance(source, GeneratorState | ArrayData):
            yield guards.ValueGuard(source)
        elif isinstance(write, writes.Increment):
            yield guards.ClassGuard(source)
        elif record.use > Use.ASSIGNED and not isinstance(write, writes.Append):
            inner = _parts_of(record.before)
            # A write to an inner object is done to that very object, so the object must stay.
            if any(id(each.source.owner) in inner for each in self._writes.values()):
                return
            try:
                yield guards.TreeGuard(source, self._check_for)
            except Error:  # It cannot be taken apart, so it is guarded as any other.
                return
            self._in_trees |= inner
        self._covered.add(source.identity)

    def _check_for(self, old: Tensor) -> Callable[[Tensor], bool]:
        """Which tensors may take the place of `old`."""
        sources = self._state.tensors.get(id(old), (None, []))[1]
        signature = tensor_signature(old)
        if id(old) in self._constants:
            return guards.ConstantGuard(sources[0], old).accepts
        if not self._tensors.is_used(old):
            return lambda new: tensor_signature(new) == signature
        inputs, index = self._tensors.inputs, self._tensors.index_of(old)
        # One input cannot follow two sources.
        if index is None or id(old) in self._followed or len({s.identity for s in sources}) > 1:
            return functools.partial(operator.is_, old)
        self._followed.add(id(old))

        def follow(new: Tensor) -> bool:
            inputs[index] = new
            return tensor_signature(new) == signature

        return follow

    def _for_namespaces(self, own_modules: Collection[int]) -> Iterator[Guard]:
        covered: dict[int, set[Any]] = collections.defaultdict(set)
        for owner, key in self._covered:
            covered[owner].add(key)
        attributes = set(self._state.attributes)
        for scope in self._state.namespaces.values():
            owner = id(scope.owner)
            keys = attributes if scope.attributes else set()
            keys = keys | scope.globals.keys() if scope.globals else keys
            if scope.path or owner in self._in_trees or not (keys or scope.is_all_read):
                continue
            ignored = _torch.BOOKKEEPING | covered[owner]
            ignored |= {"training"} if owner in own_modules else set()
            source = Source(scope.prefix, scope.owner)
            yield guards.NamespaceGuard(source, None if scope.is_all_read else keys, ignored)

    def _for_record(self, record: Record) -> Iterator[Guard]:
        source = record.source
        if not isinstance(source, Contents):
            is_function_part = isinstance(source.owner, types.CellType | types.FunctionType)
            is_slot = isinstance(source, Attribute) and not is_function_part
            if not is_slot or source.key in self._state.attributes:
                yield guards.ValueGuard(source)
        elif any(source.owner is table for table in _torch.GLOBAL_MODULE_HOOKS):
            yield guards.GlobalHooksGuard(source.owner, "the hooks of all modules")
        elif not record.is_log or source.identity in self._writes:
            yield guards.ContentsGuard(source.owner, source.name)


def _switches(asked: Collection[str]) -> Iterator[Source]:
    yield Switch("torch's default dtype", torch.get_default_dtype)
    yield Switch("torch.autocast", _torch.is_any_autocast_enabled)
    for device in AUTOCAST_DEVICES if _torch.is_any_autocast_enabled() else ():
        for getter in (torch.is_autocast_enabled, torch.get_autocast_dtype):
            yield Switch("torch.autocast", functools.partial(getter, device))
    yield from (Switch(f"torch.{k}()", read) for k, read in _ASKED_SWITCHES.items() if k in asked)


def _parts_of(value: Any) -> set[int]:
    """The ids of the tensors, containers and plain objects that `flatten` finds in `value`."""
    found, pending = set(), [value]
    while pending:
        item = pending.pop()
        if id(item) not in found and not (pytree.is_opaque(item) or item is MISSING):
            found.add(id(item))
            pending += () if isinstance(item, Tensor) else gc.get_referents(item)
    return found
