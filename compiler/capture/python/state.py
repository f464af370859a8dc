"""The Python state that `forward` can read: finding it, guarding it and restoring it."""

import collections
import functools
import inspect
import itertools
import operator
import os
import pickle
import random
import site
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor, nn

from poptorch_like import _torch
from poptorch_like._torch import REGISTRIES, module_hooks
from poptorch_like.compiler.capture.python import bytecode, pytree
from poptorch_like.compiler.capture.tracer.recorder import TRACING, Recorder, tensors_in
from poptorch_like.options.errors import Error
from poptorch_like.options.log import OWN_FOLDERS, warn

_ROUNDS = 6
"""Enough to get from `forward` through a method and a property to a key of a config's dict."""
MOST_ITEMS = 256
"""A longer list or array is data, and is not looked into."""
_INSTALLED = (*OWN_FOLDERS, *site.getsitepackages(), os.path.dirname(os.__file__), "<frozen")
_BOOKKEEPING = frozenset(vars(nn.Module()))


class GuardSource(NamedTuple):
    """An attribute, a key, a global or a variable of a closure."""

    name: str
    read: Callable[[], Any]


class Reads:
    """It may find too much, where two things share a name, and misses names that are computed."""

    def __init__(self, root: nn.Module) -> None:
        self.sources: dict[tuple[int, str], GuardSource] = {}
        self.modules: list[tuple[str, nn.Module]] = []
        self.codes: set[types.CodeType] = set()
        self._names = {"forward", "__call__"}
        self._holders: list[tuple[str, dict[str, Any]]] = []
        self._classes: set[type] = set()
        self._seen: dict[int, Any] = {}
        self._enter("", root)
        for _ in range(_ROUNDS):
            for kind in list(self._classes):
                for name in self._names & vars(kind).keys():
                    self._enter_method(kind, name)
            for spelling, holder in list(self._holders):
                for key in (self._names & dict.keys(holder)) - _BOOKKEEPING:
                    get = functools.partial(dict.get, holder)
                    self._add(spelling.replace("{}", key), holder, key, get)

    def _add(self, name: str, holder: Any, key: str, get: Callable[[str], Any]) -> None:
        if (id(holder), key) not in self.sources:
            self.sources[id(holder), key] = GuardSource(name, functools.partial(get, key))
            self._enter(name, get(key))

    def _enter(self, name: str, value: Any) -> None:
        kind = type(value)
        if id(value) in self._seen or issubclass(kind, Tensor | type | types.ModuleType):
            return
        self._seen[id(value)] = value
        if issubclass(kind, nn.Module):
            self._enter_module(name, value)
        elif kind is types.FunctionType:
            if _is_users(value):
                self._enter_function(value)
        elif kind in (types.MethodType, functools.partial):
            for part in ("__func__", "__self__", "func"):
                self._enter(name, getattr(value, part, None))
        elif issubclass(kind, dict):
            self._holders.append((name + "['{}']", value))
        elif kind in (list, tuple):
            for i, item in enumerate(value if len(value) <= MOST_ITEMS else ()):
                self._enter(f"{name}[{i}]", item)
        elif kind.__dictoffset__:
            self._holders.append((name + ".{}", vars(value)))
            self._classes.update(base for base in kind.__mro__ if any(map(_is_users, _own(base))))

    def _enter_module(self, path: str, module: nn.Module) -> None:
        prefix = f"{path}." if path else ""
        self.modules.append((prefix, module))
        self._holders.append((prefix + "{}", vars(module)))
        self._classes.update(set(type(module).__mro__) - {nn.Module, object})
        for hooks in module_hooks(module):
            for hook in hooks.values():
                self._enter("hook", hook)
        for name, child in module.named_children():
            self._enter(prefix + name, child)

    def _enter_method(self, kind: type, name: str) -> None:
        member = vars(kind)[name]
        if isinstance(member, int | float | str):
            self._add(f"{kind.__name__}.{name}", kind, name, vars(kind).get)
        elif isinstance(member, property | staticmethod | classmethod):
            member = member.fget if isinstance(member, property) else member.__func__
        if isinstance(member, types.FunctionType) and id(member) not in self._seen:
            self._seen[id(member)] = member
            self._enter_function(member)

    def _enter_function(self, function: types.FunctionType) -> None:
        function = inspect.unwrap(function)
        if not isinstance(function, types.FunctionType):
            return
        codes = list(bytecode.with_nested(function.__code__))
        self.codes.update(codes)
        for code in codes:
            self._names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        # A library's own variables are its caches, and no setting of the user's.
        if _is_users(function):
            scope = function.__globals__
            for name in set().union(*map(bytecode.global_names, codes)) & scope.keys():
                self._add(name, scope, name, scope.get)
            for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
                self._add(name, cell, name, functools.partial(_cell_content, cell))


def _cell_content(cell: types.CellType, _name: str) -> Any:
    return None if cell == types.CellType() else cell.cell_contents


def _own(kind: type) -> Iterator[types.FunctionType]:
    return (member for member in vars(kind).values() if isinstance(member, types.FunctionType))


def _is_users(function: types.FunctionType) -> bool:
    return not function.__code__.co_filename.startswith(_INSTALLED)


_PLAIN = (bool, int, float, str, np.generic)
_MOST_NAMES = 3
_gradient_hooks = operator.attrgetter("_backward_hooks")


class PythonGuards:
    """What a trace relied on: the objects in `sources`, and the `contents` of those that change."""

    def __init__(
        self,
        sources: Sequence[tuple[GuardSource, Any]] = (),
        contents: Sequence[tuple[GuardSource, Any]] = (),
    ) -> None:
        self._expect(sources, contents)

    def _expect(
        self,
        sources: Sequence[tuple[GuardSource, Any]],
        contents: Sequence[tuple[GuardSource, Any]],
    ) -> None:
        self._sources, self._contents = sources, contents
        # Laid out so that `check`, which runs on every call, loops in C.
        self._readers, self._objects = [p.read for p, _ in sources], [x for _, x in sources]
        self._describers, self._described = [p.read for p, _ in contents], [x for _, x in contents]

    def check(self) -> None:
        """Warn, once for each, of the values that have changed."""
        if all(map(operator.is_, map(operator.call, self._readers), self._objects)) and (
            not self._describers or [*map(operator.call, self._describers)] == self._described
        ):
            return
        with TRACING:  # Another thread's trace may have swapped the parameters.
            changed = {p.name for p, old in self._sources if not _is_same(p.read(), old)}
            changed |= {p.name for p, old in self._contents if p.read() != old}
            self._expect(
                *(
                    [(source, source.read()) for source, _ in each if source.name not in changed]
                    for each in (self._sources, self._contents)
                )
            )
        if changed:
            warn(
                f"The compiled model does not follow the change of {_some(changed)}: "
                "Python runs only while a model is traced. Wrap the model again, or keep a value "
                "that changes in a buffer and set it with fill_() or copy_()."
            )


class PythonState:
    """The Python state that `forward` can read, as a trace is about to find it."""

    def __init__(
        self,
        root: nn.Module,
        attributes: Mapping[nn.Module, Mapping[str, Any]],
        trained: Iterable[Tensor],
    ) -> None:
        reads = Reads(root)
        self._codes = reads.codes
        self._modules = [(p, m, {**vars(m), **attributes.get(m, {})}) for p, m in reads.modules]
        wrapped = {(id(vars(root)), key): value for key, value in attributes.get(root, {}).items()}
        self._sources = [(p, wrapped.get(key, p.read())) for key, p in reads.sources.items()]
        self._contents = [_content(value) for _, value in self._sources]
        tables = [table for _, module in reads.modules for table in module_hooks(module)]
        hooks = GuardSource("its hooks", _hook_reader(tables, list(trained)))
        self._hooks = (hooks, hooks.read())

    def guards_for(self, recorder: Recorder) -> PythonGuards:
        """What the finished trace relied on. The model must still be as `forward` left it."""
        if lost := list(self._lost_state(recorder)):
            warn(
                f"forward reads and then assigns the attribute {_some(lost)}, but Python runs only "
                "while a model is traced, so each call starts from its present value again. Keep "
                "it with register_buffer, or pass it in and return it."
            )
        sources = [
            (source, value)
            for (source, value), content in zip(self._sources, self._contents, strict=True)
            # What `forward` changes itself is its scratch, and no setting.
            if source.read() is value and _content(value) == content
            if not isinstance(value, Tensor) or recorder.knows(value)
        ]
        contents = [
            (GuardSource(source.name, functools.partial(_content, value)), content)
            for source, value in sources
            if not (isinstance(value, Tensor) and recorder.node(value).meta["varies"])
            if (content := _content(value)) is not None
        ]
        (contents if isinstance(self._hooks[1], list) else sources).append(self._hooks)
        return PythonGuards(sources, contents)

    def _lost_state(self, recorder: Recorder) -> Iterator[str]:
        """The attributes in which `forward` has left something for its next call."""
        for prefix, module, before in self._modules:
            for key, value in vars(module).items():
                if _is_same(value, before.get(key)):
                    continue
                is_count = all(isinstance(x, int | float) for x in (value, before.get(key)))
                varies = is_count or any(_varies(x, recorder) for x in tensors_in(value))
                if varies and any(bytecode.carries_over(code, key) for code in self._codes):
                    yield prefix + key


def _some(names: Collection[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(sorted(names)[:_MOST_NAMES]) + rest


def _varies(tensor: Tensor, recorder: Recorder) -> bool:
    is_traced = isinstance(tensor, _torch.FakeTensor)
    return is_traced and recorder.node(tensor).meta["varies"]


def _is_same(new: Any, old: Any) -> bool:
    if type(new) in (list, tuple) and type(old) is type(new):
        return len(new) == len(old) and all(map(_is_same, new, old))
    return new is old or (isinstance(new, _PLAIN) and isinstance(old, _PLAIN) and new == old)


def _content(value: Any) -> Any:
    """What shows a write in place to `value`, or None if nothing cheap does."""
    if isinstance(value, Tensor):
        with _torch.no_function_modes():
            return None if value.is_inference() else value._version
    if isinstance(value, np.ndarray) and value.size <= MOST_ITEMS:
        return value.tobytes()
    if type(value) is list and 0 < len(value) <= MOST_ITEMS:
        return [item if isinstance(item, _PLAIN) else id(item) for item in value]
    return None


def _hook_reader(tables: list[dict[int, Any]], weights: list[Tensor]) -> Callable[[], object]:
    if weights or any(tables):
        return functools.partial(_hook_numbers, tables, weights)
    return functools.partial(any, tables)  # The usual case in inference, and much quicker.


def _hook_numbers(tables: list[dict[int, Any]], weights: list[Tensor]) -> list[int]:
    with _torch.no_function_modes():
        filled = filter(None, itertools.chain(tables, map(_gradient_hooks, weights)))
        return [*itertools.chain.from_iterable(filled)]


_DEPTH = 4
"""Enough to get from a module through its hooks and their closures to a list in a dict."""
_LONGEST_CONTAINER = 10_000
"""A longer container is data, and is not searched for others."""
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_NOT_ENTERED = (Tensor, nn.Module, type, types.ModuleType, random.SystemRandom)
_ATOMS = {type(None), bool, int, float, str}
_EMPTY_CELL = types.CellType()


class PythonStateRestorer:
    """On exit, containers hold no traced tensors, and random generators have not moved."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._generators = [(source, _state(source)) for source in (random, np.random)]

    def remember(self, module: nn.Module) -> None:
        """Note what the module's attributes, hooks and `forward` refer to."""
        level = [item for name, item in vars(module).items() if name not in REGISTRIES]
        level.append(type(module).forward)
        for _ in range(_DEPTH):
            level = [child for item in level for child in self._enter(item)]

    def _enter(self, item: Any) -> Iterable[Any]:
        kind = type(item)
        if kind in _ATOMS or id(item) in self._seen or issubclass(kind, _NOT_ENTERED):
            return ()
        self._seen[id(item)] = item
        if issubclass(kind, _GENERATORS):
            self._generators.append((item, _state(item)))
            return ()
        if issubclass(kind, dict | list | collections.deque):
            content = dict(item) if isinstance(item, dict) else list(item)
            self._containers.append((item, content))
            return _items(content) if len(content) <= _LONGEST_CONTAINER else ()
        return _referents(item)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        drawn = [(source, state) for source, state in self._generators if _state(source) != state]
        for source, state in drawn:
            _rewind(source, state)
        for container, content in self._containers:
            if container and _gained_traced(container, content):
                container.clear()
                (container.update if isinstance(content, dict) else container.extend)(content)
        if drawn and failure is None:
            warn(
                "forward draws from Python's or numpy's random generator. Python runs only while "
                "the model is traced, so that random value is a constant in the compiled graph. "
                "Draw with torch.rand, or pass the value in as a tensor."
            )


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _referents(item: Any) -> Iterable[Any]:
    if type(item) is types.FunctionType:
        cells = [cell for cell in item.__closure__ or () if cell != _EMPTY_CELL]
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        return [cell.cell_contents for cell in cells] + named
    if type(item) is types.MethodType:
        return item.__func__, item.__self__
    if type(item) is functools.partial:
        return item.func, *item.args, *item.keywords.values()
    if issubclass(type(item), tuple):
        return item[:_LONGEST_CONTAINER]
    return [vars(item)] if type(item).__dictoffset__ else []


def _gained_traced(container: Any, content: Any) -> bool:
    old, tensors = set(map(id, _items(content))), list[Tensor]()
    try:
        pytree.flatten([item for item in _items(container) if id(item) not in old], tensors)
    except Error:  # It cannot be looked into, so it may hold some.
        return True
    return any(isinstance(tensor, _torch.FakeTensor) for tensor in tensors)


def _state(source: Any) -> bytes:
    if isinstance(source, np.random.Generator):
        return pickle.dumps(source.bit_generator.state)
    is_python = hasattr(source, "getstate")
    return pickle.dumps(source.getstate() if is_python else source.get_state(legacy=False))


def _rewind(source: Any, state: bytes) -> None:
    if isinstance(source, np.random.Generator):
        source.bit_generator.state = pickle.loads(state)
    else:
        (source.setstate if hasattr(source, "getstate") else source.set_state)(pickle.loads(state))
