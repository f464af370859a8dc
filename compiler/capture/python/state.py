"""The one walk of the Python state that `forward` can reach. Guards and restoring both use it.

It starts at the model and its arguments, and grows as code runs: it follows an attribute or a
global as soon as a function that mentions the name is about to run. So each value is recorded
before the trace can change it, and one that no running code mentions is left out.
"""

import array
import collections
import contextvars
import ctypes
import dataclasses
import functools
import gc
import logging
import operator
import os
import random
import sys
import threading
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from poptorch_like import _torch
from poptorch_like.compiler.capture.python import bytecode, monitor
from poptorch_like.compiler.capture.python.bytecode import Use
from poptorch_like.compiler.capture.python.sources import (
    C_COMPOUNDS,
    GENERATORS,
    MISSING,
    ArrayData,
    Attribute,
    Contents,
    ContextValue,
    GeneratorState,
    Source,
    Switch,
    Variable,
    has_same_items,
    is_library_object,
    is_same,
    namespace_of,
)
from poptorch_like.compiler.capture.tracer.subclasses import EagerType
from poptorch_like.ops.autocast.casting import ANNOTATION
from poptorch_like.ops.ir.symints import SYMBOLIC
from poptorch_like.ops.overrides.batch_norm import CumulativeMomentum
from poptorch_like.options.errors import SourceLine

MAX_OBJECTS = 100_000
"""A model that reaches more Python objects than this is traced on every call."""
CONTAINERS = (dict, list, set, collections.deque)
_ATOMS = frozenset({types.NoneType, bool, int, float, complex, str, bytes, torch.dtype, *SYMBOLIC})
_NOT_ENTERED = (
    logging.Logger,
    random.SystemRandom,
    type(os.environ),
    np.generic,
    dataclasses.Field,
)
_PATCHED_MODULES = (torch, nn, nn.functional)
"""The modules of torch whose functions a model looks up, and a user may replace."""
_C_NUMBERS = (
    *(ctypes.c_bool, ctypes.c_char, ctypes.c_float, ctypes.c_double),
    *(ctypes.c_int8, ctypes.c_int16, ctypes.c_int32, ctypes.c_int64),
    *(ctypes.c_uint8, ctypes.c_uint16, ctypes.c_uint32, ctypes.c_uint64),
)
"""A `multiprocessing.Value` holds one of these, and a `multiprocessing.Array` several."""
ARRAYS = (np.ndarray, np.void, bytearray, array.array, memoryview, *_C_NUMBERS)
_VIEWS = (types.MappingProxyType, *map(type, ({}.keys(), {}.values(), {}.items())))
_CACHED_FUNCTION = type(functools.cache(id))
_WRAPPED = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
}
"""The parts of objects that only wrap others."""

Path = tuple[Any, ...]
"""The functions that lead from a call's arguments to an object inside them."""


@dataclass
class Record:
    """A source, and what it held before the trace could change it."""

    source: Source
    before: Any
    use: Use = Use.READ
    path: Path | None = None
    """Set if the source's owner is part of the arguments."""

    @property
    def is_log(self) -> bool:
        """Whether the source is a list that forward only appends to."""
        is_list = isinstance(self.source.owner, list | collections.deque)
        return is_list and self.use is Use.UPDATED and isinstance(self.source, Contents)

    def has_only_grown(self) -> bool:
        """Whether the source is a log that still has all that it had, and more."""
        now, before = self.source.owner, self.before
        return self.is_log and len(now) > len(before) and all(map(operator.is_, now, before))


@dataclass
class Namespace:
    """The attributes of one object, or the globals of one module, before the trace."""

    prefix: str
    owner: Any
    path: Path | None
    attributes: Mapping[str, Use] = field(default_factory=dict)
    """How code uses each name as an attribute. It is empty unless the walk found the owner."""
    globals: dict[str, Use] = field(default_factory=dict)
    """How code whose globals these are uses each name."""
    is_all_read: bool = False

    def __post_init__(self) -> None:
        self.table = namespace_of(self.owner)
        self.before = dict(dict.items(self.table))

    def use_of(self, key: Any) -> Use:
        if self.is_all_read:
            return Use.READ
        return max(self.attributes.get(key, Use.NONE), self.globals.get(key, Use.NONE))

    def record_of(self, key: Any) -> Record:
        source = Variable(f"{self.prefix}{key}", self.owner, key)
        return Record(source, self.before.get(key, MISSING), self.use_of(key), self.path)


class _Found(NamedTuple):
    """An object that waits to be entered, and the source through which it was found."""

    value: Any
    name: str
    source: Source
    use: Use = Use.READ
    path: Path | None = None


class PythonState:
    """What the walk has found. It is the `Listener` of a trace's `Monitor`."""

    def __init__(self) -> None:
        self.namespaces: dict[int, Namespace] = {}
        """By the id of their dict."""
        self.records: dict[Hashable, Record] = {}
        """The sources that are in no namespace, by their identity."""
        self.registries: list[tuple[nn.Module, Record]] = []
        """The dicts of parameters and buffers, in which a trace has fake tensors."""
        self.tensors: dict[int, tuple[Tensor, list[Source]]] = {}
        """By id, each real tensor that was found, and the sources that lead to it."""
        self.cached_functions: list[Any] = []
        self.incomparable: list[Source] = []
        """What was read, but cannot be checked later: an iterator's position, say."""
        self.attributes: dict[str, Use] = {ANNOTATION: Use.READ, "__class__": Use.READ}
        self.names_outside_torch: set[str] = set()
        self.asks_for_types = False
        """Whether code outside torch may have called `type`."""
        self.compares_tensors = False
        """Whether code outside torch may have asked if two tensors are the same object."""
        self.generators = [
            Record(source, source.read())
            for source in (GeneratorState("random", random), GeneratorState("np.random", np.random))
        ]
        self._lines: dict[str, SourceLine] = {}
        self._entered: dict[int, tuple[Any, Use]] = {}
        self._queue: collections.deque[_Found] = collections.deque()
        self._waiting: dict[Any, list[Namespace]] = collections.defaultdict(list)
        """For each name that no code has read yet, the namespaces that have it."""
        self._functions: dict[int, list[types.FunctionType]] = collections.defaultdict(list)
        """By the id of a code that has not run yet, the functions found with it."""
        self._new_modules: dict[int, nn.Module] = {}
        """Those that forward has made, which have no state before the trace."""
        self._has_run: set[int] = set()
        self._all_read: dict[int, Any] = {}
        self._searched: set[tuple[int, int]] = set()

    # Where the walk starts

    def add(self, value: Any, name: str, path: Path | None = None) -> None:
        self._push(value, name, Source(name, value), Use.READ, path)
        self._walk()

    def add_weight(self, weight: Tensor, name: str) -> None:
        self._add_namespace(f"{name}.", weight, None)
        for table in _torch.gradient_hooks(weight):
            self.add(table, f"a hook on {name}")

    def on_code(self, frame: types.FrameType) -> None:
        code, names = frame.f_code, bytecode.names_in(frame.f_code)
        self._has_run.add(id(code))
        # Python may have looked the function up itself, as it does for `__getitem__`.
        for name, use in (*names.attributes.items(), (code.co_name, Use.READ)):
            self._use_attribute(name, use)
        for function in self._functions.pop(id(code), ()):
            self._enter_running_function(function)
        # The globals of Python and of the rest of torch are their caches, and no settings.
        if monitor.is_layer(code) or not monitor.is_standard(code):
            scope = self._namespace("", frame.f_globals, None)
            for name, use in names.globals.items():
                if use > scope.globals.get(name, Use.NONE):
                    scope.globals[name] = use
                    self._follow(scope, name)
        if not monitor.is_standard(code):
            self.names_outside_torch.update(code.co_names)
            self.asks_for_types |= "type" in names.globals
            for name in bytecode.locals_compared_by_identity(code):
                self.compares_tensors |= issubclass(type(frame.f_locals.get(name)), Tensor)
            for name, line in names.lines.items():
                self._lines[name] = SourceLine(code.co_filename, line, code.co_qualname)
            for name in names.imports & sys.modules.keys():
                self.add(sys.modules[name], name)
        self._walk()

    def on_attribute(self, name: str) -> None:
        self._use_attribute(name, Use.READ)
        self._walk()

    def on_computed_names(self, frame: types.FrameType) -> None:
        code, names = frame.f_code, bytecode.names_in(frame.f_code)
        at_hand: list[Any] = [*frame.f_locals.values(), *map(frame.f_globals.get, names.globals)]
        if "globals" in names.globals or "eval" in names.globals:
            self._read_all(frame.f_globals)
        for value in at_hand:
            if type(value) in _ATOMS or (id(code), id(value)) in self._searched:
                continue
            if issubclass(type(value), Tensor | types.FunctionType) or _is_standard(value):
                continue
            self._searched.add((id(code), id(value)))
            if issubclass(type(value), (*CONTAINERS, tuple)):
                at_hand += dict.values(value) if issubclass(type(value), dict) else value
            elif _has_namespace(value):
                table = namespace_of(value)
                self._read_all(value)
                children = table.get(_torch.CHILDREN, {})
                is_indexed = hasattr(type(value), "__getitem__")
                at_hand += (x for k, x in children.items() if is_indexed or k in names.attributes)
                at_hand += map(table.get, names.attributes)
        self._walk()

    def on_environment(self, name: str) -> None:
        reader = functools.partial(os.environ.get, name)
        source = Switch(f"os.environ[{name!r}]", reader)
        self.records.setdefault(source.name, Record(source, MISSING))

    def on_new_module(self, module: nn.Module) -> None:
        self._new_modules[id(module)] = module

    def on_outside_read(self, name: str) -> None:
        self.incomparable.append(Source(name, None))

    # What the trace has done

    def changes(self) -> list[Record]:
        """The records of the sources that no longer hold what they did."""
        changed = [record for scope in self.namespaces.values() for record in _changes_in(scope)]
        for record in (*self.records.values(), *self.generators):
            same = has_same_items if isinstance(record.source, Contents) else is_same
            if not (isinstance(record.source, Switch) or same(record.source.read(), record.before)):
                changed.append(record)
        for _, registry in self.registries:
            name, table = registry.source.name, registry.source.owner
            added = (key for key in table if key not in registry.before)
            changed += (Record(Variable(name + key, table, key), MISSING) for key in added)
        return changed

    def records_of(self, identities: Iterable[Any]) -> Iterator[Record]:
        """The records of those sources with these identities that the walk has come to."""
        scopes = {id(scope.owner): scope for scope in self.namespaces.values()}
        for owner, key in identities:
            if (owner, key) in self.records:
                yield self.records[owner, key]
            elif owner in scopes:
                yield scopes[owner].record_of(key)

    def line_of(self, source: Source) -> SourceLine | None:
        """A line of the model that uses `source`."""
        words = source.name.replace("[", ".").split(".")
        return next((self._lines[word] for word in reversed(words) if word in self._lines), None)

    def has_found(self, value: Any) -> bool:
        return id(value) in self._entered

    # The walk

    def _walk(self) -> None:
        while self._queue:
            found = self._queue.popleft()
            value = found.value
            if issubclass(type(value), Tensor):
                if not issubclass(type(value), _torch.FakeTensor):
                    self.tensors.setdefault(id(value), (value, []))[1].append(found.source)
                    if vars(value):
                        self._add_namespace(f"{found.name}.", value, None)
            elif id(value) in self._new_modules:
                continue
            elif len(self._entered) >= MAX_OBJECTS:
                self._queue.clear()
                self.incomparable[:1] = [Source(f"one of over {MAX_OBJECTS} objects", object())]
            elif found.use > self._entered.get(id(value), (None, Use.NONE))[1]:
                self._entered[id(value)] = value, found.use
                self._enter(found)

    def _push(self, value: Any, name: str, source: Source, use: Use, path: Path | None) -> None:
        if type(value) not in _ATOMS and value is not MISSING and use > Use.ASSIGNED:
            self._queue.append(_Found(value, name, source, use, path))

    def _enter(self, found: _Found) -> None:
        value, name, cls = found.value, found.name, type(found.value)
        if (issubclass(cls, _NOT_ENTERED) and cls is not np.void) or is_library_object(value):
            return
        if issubclass(cls, type):
            self._enter_class(value)
        elif issubclass(cls, types.ModuleType):
            if any(value is each for each in _PATCHED_MODULES) or not _is_standard(value):
                self._add_namespace(f"{name}.", vars(value), None)
        elif cls is types.FunctionType:
            self._enter_function(value)
        elif parts := self._wrapped_by(value):
            for part in parts:
                self._push(part, name, found.source, Use.READ, None)
        elif issubclass(cls, GENERATORS):
            self._record(GeneratorState(name, value), Use.READ, found.path)
        elif issubclass(cls, ARRAYS) or (issubclass(cls, C_COMPOUNDS) and _holds_numbers(cls)):
            source = self._record(ArrayData(name, value), Use.READ, found.path).source
            for item in value.flat if getattr(value, "dtype", None) == np.dtype(object) else ():
                self._push(item, f"{name}[...]", source, Use.READ, None)
            if _has_namespace(value):  # A masked array keeps its mask there.
                self._enter_object(value, name, found.path)
        elif cls is operator.attrgetter:
            for attribute in ".".join(value.__reduce__()[1]).split("."):
                self._use_attribute(attribute, Use.READ)
        elif cls is contextvars.ContextVar:
            self._record_value(ContextValue(name, value), Use.READ)
        elif cls.__module__ in ("builtins", "itertools") and issubclass(cls, Iterator):
            self.incomparable.append(Source(name, value))
        else:
            if issubclass(cls, (*CONTAINERS, tuple, frozenset)):
                self._enter_items(found)
            self._enter_object(value, name, None if isinstance(value, nn.Module) else found.path)

    def _wrapped_by(self, value: Any) -> list[Any]:
        cls = type(value)
        if cls is _CACHED_FUNCTION:
            self.cached_functions.append(value)
            return [value.__wrapped__, *cached_values(value)]
        if cls is weakref.ReferenceType or cls is weakref.KeyedRef:
            return [value()]
        if cls in weakref.ProxyTypes:
            return _proxy_referent(value)
        if issubclass(cls, _VIEWS):
            return gc.get_referents(value)
        return [getattr(value, part) for part in _WRAPPED.get(cls, ())]

    def _enter_items(self, found: _Found) -> None:
        items, source, path = found.value, found.source, found.path
        if isinstance(items, CONTAINERS):
            source = Contents(found.name, items)
            items = self._record(source, found.use, path).before
        # Only `x[key].append` hands its use on to an item. A list that only grows is not read.
        if found.use is Use.UPDATED and isinstance(found.value, list | collections.deque):
            return
        for key, item in items.items() if isinstance(items, dict) else enumerate(items):
            if type(item) not in _ATOMS:
                step = path and (*path, operator.itemgetter(key))
                label = repr(key) if type(key) in _ATOMS else "..."
                self._push(item, f"{found.name}[{label}]", source, found.use, step)
        if isinstance(items, dict) and found.use is Use.READ:
            for key in (key for key in items if type(key) not in _ATOMS):
                self._push(key, f"a key of {found.name}", source, Use.READ, None)

    def _enter_object(self, value: Any, name: str, path: Path | None) -> None:
        cls, prefix = type(value), f"{name}." if name else ""
        if issubclass(cls, nn.Module):
            self._enter_module(value, prefix)
        if _has_namespace(value) and cls is not collections.OrderedDict:
            self._add_namespace(prefix, value, path)
        if not _is_standard(cls) or issubclass(cls, nn.Module):
            self._push(cls, cls.__name__, Source(cls.__name__, cls), Use.READ, None)
        for base in cls.__mro__:
            for key, member in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(member, types.MemberDescriptorType) and key != "__weakref__":
                    self._record_value(Attribute(prefix + key, value, key), Use.READ, path)

    def _enter_module(self, module: nn.Module, prefix: str) -> None:
        self._record(Attribute(f"{prefix}__class__", module, "__class__"), Use.READ, None)
        for table in _torch.weight_registries(module):
            self._entered[id(table)] = table, Use.READ
            self.registries.append((module, Record(Contents(prefix, table), dict(table.items()))))
        children = vars(module).get(_torch.CHILDREN, {})
        self._entered[id(children)] = children, Use.READ
        source = Contents(prefix + _torch.CHILDREN, children)
        for key, child in self._record(source, Use.READ, None).before.items():
            self._push(child, prefix + key, source, Use.READ, None)

    def _enter_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if issubclass(base, nn.Module) or not _is_standard(base):
                # The name of a decorated `__call__` is in no code.
                for key, member in list(vars(base).items()):
                    if key.startswith("__") and isinstance(member, types.FunctionType):
                        self._use_attribute(key, Use.READ)
                self._add_namespace(f"{base.__name__}.", base, None)

    def _enter_function(self, function: types.FunctionType) -> None:
        code, name = function.__code__, function.__name__
        if id(code) in self._has_run:
            self._enter_running_function(function)
        else:
            self._functions[id(code)].append(function)
        if wrapped := vars(function).get("__wrapped__"):
            self._push(wrapped, name, Source(name, function), Use.READ, None)
        if vars(function) and not (monitor.is_standard(code) or monitor.is_installed(code)):
            self._add_namespace(f"{name}.", function, None)

    def _enter_running_function(self, function: types.FunctionType) -> None:
        code, uses = function.__code__, bytecode.names_in(function.__code__).cells
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and gc.get_referents(cell):
                source = Attribute(name, cell, "cell_contents")
                self._record_value(source, uses.get(name, Use.READ))
        if not (monitor.is_standard(code) or monitor.is_installed(code)):
            for key in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, key):
                    source = Attribute(f"{function.__name__}.{key}", function, key)
                    self._record_value(source, Use.READ)

    def _record(self, source: Source, use: Use, path: Path | None) -> Record:
        if source.identity not in self.records:
            self.records[source.identity] = Record(source, source.read(), use, path)
        record = self.records[source.identity]
        record.use = max(record.use, use)
        return record

    def _record_value(self, source: Source, use: Use, path: Path | None = None) -> None:
        self._follow_record(self._record(source, use, path))

    def _follow_record(self, record: Record) -> None:
        source, path = record.source, record.path
        step = path and (*path, operator.attrgetter(source.key))
        self._push(record.before, source.name, source, record.use, step)

    # Namespaces

    def _namespace(self, prefix: str, owner: Any, path: Path | None) -> Namespace:
        key = id(namespace_of(owner))
        if key not in self.namespaces:
            self.namespaces[key] = Namespace(prefix, owner, path)
        return self.namespaces[key]

    def _add_namespace(self, prefix: str, owner: Any, path: Path | None) -> None:
        """Enter an object whose attributes the code reads by name."""
        scope = self._namespace(prefix, owner, path)
        if scope.attributes:
            return
        scope.attributes = self.attributes
        scope.is_all_read |= path is not None or id(scope.table) in self._all_read
        for key in scope.before:
            if scope.is_all_read or key in self.attributes:
                self._follow(scope, key)
            if self.attributes.get(key) is not Use.READ:
                self._waiting[key].append(scope)

    def _use_attribute(self, name: str, use: Use) -> None:
        if use > self.attributes.get(name, Use.NONE):
            self.attributes[name] = use
            for scope in self._waiting.get(name, ()):
                self._follow(scope, name)

    def _read_all(self, owner: Any) -> None:
        table = namespace_of(owner)
        self._all_read[id(table)] = owner
        scope = self.namespaces.get(id(table))
        if scope and not scope.is_all_read:
            scope.is_all_read = True
            for key in scope.before:
                self._follow(scope, key)

    def _follow(self, scope: Namespace, key: Any) -> None:
        if type(scope.before.get(key)) not in _ATOMS and key not in _torch.BOOKKEEPING:
            self._follow_record(scope.record_of(key))


def cached_values(function: Any) -> list[Any]:
    """The results that a function under `functools.lru_cache` has kept, among a few others."""
    parts = [x for x in gc.get_referents(function) if x is not vars(function)]
    tables = [part for part in parts if type(part) is dict]
    return [*(x for x in parts if type(x) is not dict), *(x for t in tables for x in t.values())]


def _proxy_referent(proxy: Any) -> list[Any]:
    """What a `weakref.proxy` stands for, if that is alive. A proxy hands out its bound methods."""
    try:
        return [getattr(proxy.__getattribute__, "__self__", None)]
    except ReferenceError:
        return []


def _changes_in(scope: Namespace) -> Iterable[Record]:
    table, before = scope.table, scope.before
    if len(table) == len(before) and all(map(operator.is_, table.values(), before.values())):
        return
    for key in [*before, *(key for key in list(table) if key not in before)]:
        value = dict.get(table, key, MISSING)
        # Another thread may have assigned what no code of the trace mentions.
        is_ours = scope.use_of(key) or isinstance(scope.owner, nn.Module)
        is_import = issubclass(type(value), types.ModuleType) and key not in before
        is_internal = key in _torch.BOOKKEEPING or type(value) is CumulativeMomentum
        is_internal |= before.get(key) is EagerType  # An outer monitor had put it there.
        # What this library's own helpers fill in on first use stays, and changes no result.
        is_internal |= before.get(key) is None and _is_own_helper(scope.owner)
        if is_ours and not (is_import or is_internal or is_same(value, before.get(key, MISSING))):
            yield scope.record_of(key)


def _is_own_helper(value: Any) -> bool:
    cls = type(value)
    return str(cls.__module__).startswith("poptorch_like.") and not issubclass(cls, nn.Module)


def _holds_numbers(c_type: Any) -> bool:
    """Whether a type of ctypes is free of pointers, so that its bytes are all of its state."""
    if issubclass(c_type, ctypes.Array):
        return _holds_numbers(c_type._type_)
    if issubclass(c_type, C_COMPOUNDS):
        return all(_holds_numbers(member[1]) for member in getattr(c_type, "_fields_", ()))
    return issubclass(c_type, _C_NUMBERS)


def _has_namespace(value: Any) -> bool:
    return bool(type(value).__dictoffset__) or issubclass(type(value), threading.local)


def _is_standard(value: Any) -> bool:
    """Whether `value` is a class or a module of Python's or of torch's."""
    if issubclass(type(value), types.ModuleType):
        name = vars(value).get("__name__")
    else:
        name = value.__module__ if issubclass(type(value), type) else None
    package = str(name).partition(".")[0]
    file = vars(sys.modules.get(package, sys)).get("__file__") or ""
    is_python = package in sys.stdlib_module_names and (not file or monitor.is_stdlib_file(file))
    return is_python or package in ("torch", "numpy")
