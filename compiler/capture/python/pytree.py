"""Takes arguments and results apart into tensors and a hashable structure, and back."""

import collections
import copy
import enum
import functools
import types
import weakref
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from poptorch_like import _torch
from poptorch_like._torch import FakeTensor
from poptorch_like.compiler.capture.python.parsers import parser_for
from poptorch_like.compiler.capture.python.stand_ins import stand_in
from poptorch_like.compiler.capture.tracer.aliasing import special_strides
from poptorch_like.compiler.capture.tracer.subclasses import subclass_of
from poptorch_like.options.errors import Error

_MAX_DEPTH = 50
_OPAQUE = (torch.nn.Module, type, enum.Enum, types.FunctionType, types.MethodType, types.ModuleType)
_PLAIN = (int, float, str, bytes, type, enum.Enum, np.generic, torch.dtype)
_ATOMS = frozenset({types.NoneType, bool, int, torch.dtype, torch.device})
_LAZY = (types.GeneratorType, map, zip)
_BAGS = (collections.deque, set, frozenset, ValuesView, ItemsView)

IndexPath = tuple[int, ...]
"""Leads from the root of a structure to a part of it, by the index of each child on the way."""
Parts = dict[int, tuple[IndexPath, Any]]
"""By id, parts of a structure with their paths. They are held, so that no id is used twice."""


class Opaque:
    """A base for this library's objects that `flatten` must not look into."""

    __slots__ = ()


_NOT_ENTERED = (Opaque, *_OPAQUE)


class Context(tuple[None]):
    """A value that a structure holds, but that takes no part in comparing it.

    All are the same tuple, which Python compares and hashes without calling a method.
    """

    value: Any

    def __new__(cls, value: Any) -> Self:
        context = tuple.__new__(cls, (None,))
        context.value = value
        return context


class TreeSpec(NamedTuple):
    """Two values have equal tree specs if they differ only in their tensors."""

    form: str
    """tensor, constant, sequence, mapping, object or custom; or else one of these:

    - shared, weak: a further reference, or a weak one, to the part whose path is in `keys`.
    - argument: a result's reference to the part of the arguments whose path is in `keys`.
    - unread: a part of the arguments that is left out. It is built as a stand-in.
    """
    kind: type
    keys: Any = None
    """What tells children, or constants, apart. For a tensor, its strides if they are special.

    A sequence has the names of its attributes here if its last child is a mapping of them.
    """
    children: tuple["TreeSpec", ...] = ()
    context: Context | None = None
    order: tuple[Any, ...] = ()
    """A mapping's keys in its own order, where that is part of the structure."""

    def build(self, tensors: Iterator[torch.Tensor], given: Mapping[IndexPath, Any] = {}) -> Any:
        """The value with this structure, the next of `tensors`, and these parts of arguments."""
        return _Builder(tensors, given).build(self, ())

    def walk(self, path: IndexPath = ()) -> Iterator[tuple[IndexPath, "TreeSpec"]]:
        """This spec and those inside it, each with its path. A tensor's attributes are left out."""
        yield path, self
        for i, child in enumerate(() if self.form in ("tensor", "custom") else self.children):
            yield from child.walk((*path, i))

    @property
    def is_mutable(self) -> bool:
        """Whether it stands for a list, a dict or an object with attributes."""
        is_list = self.form == "sequence" and issubclass(self.kind, list)
        return is_list or self.form in ("mapping", "object") or self.is_constant_object

    @property
    def is_constant_object(self) -> bool:
        """Whether it stands for an object without tensors. `keys` has its attributes' spec."""
        return (
            self.form == "constant"
            and type(self.keys) is tuple
            and TreeSpec in map(type, self.keys)
        )

    def tensor_specs(self) -> Iterator["TreeSpec"]:
        """The spec of each tensor, in the order of `flatten`."""
        if self.form == "tensor":
            yield self
        for child in self.children:
            yield from child.tensor_specs()

    def constants(self) -> Iterator[Any]:
        """The values in it that are no tensors."""
        if self.form == "constant" and self.context:
            yield self.context.value
        for child in self.children:
            yield from child.constants()

    def map_integers(self, function: Callable[[Any], Any]) -> "TreeSpec":
        """The same structure with `function(n)` for each integer and each stride `n`."""
        if self.form == "constant" and self.kind is int and self.context:
            return _integer(function(self.context.value))
        children = tuple([child.map_integers(function) for child in self.children])
        if self.form == "tensor" and self.keys:
            return self._replace(keys=tuple(map(function, self.keys)), children=children)
        return self._replace(children=children) if children else self

    def paths(self, prefix: str = "") -> Iterator[str]:
        """Where each tensor is, as Python would spell it."""
        if self.form == "tensor":
            yield prefix
        for i, child in enumerate(self.children):
            key = self.keys[i] if self.form == "mapping" and i < len(self.keys) else i
            yield from child.paths(prefix if self.form == "object" else f"{prefix}[{key!r}]")


TENSOR = TreeSpec("tensor", torch.Tensor)


def tuple_of(specs: Iterable[TreeSpec]) -> TreeSpec:
    return TreeSpec("sequence", tuple, None, tuple(specs))


def dict_base(mapping: dict[Any, Any]) -> Any:
    """The built-in class whose methods reach the items of `mapping`, past those of a subclass."""
    return collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict


class _Builder:
    """Puts one value together."""

    def __init__(self, tensors: Iterator[torch.Tensor], given: Mapping[IndexPath, Any]) -> None:
        self._tensors, self._given = tensors, given
        self._made: dict[IndexPath, Any] = {}
        """A container is here before its items are made, since they may refer to it."""

    def build(self, spec: TreeSpec, path: IndexPath) -> Any:
        self._made[path] = value = self._built(spec, path)
        return value

    def _children(self, spec: TreeSpec, path: IndexPath) -> list[Any]:
        return [self.build(child, (*path, i)) for i, child in enumerate(spec.children)]

    def _built(self, spec: TreeSpec, path: IndexPath) -> Any:
        form, kind = spec.form, spec.kind
        if form == "tensor":
            return self._tensor(spec, path)
        if form == "shared":
            return self._made[spec.keys]
        if form == "weak":
            return weakref.ref(self._made[spec.keys])
        if form == "argument":
            return self._given[spec.keys]
        if form == "unread":
            return stand_in(kind, path)
        if form == "sequence" and kind is list:
            self._made[path] = items = []
            items += self._children(spec, path)
            return items
        if form == "sequence" and spec.keys is None:
            return getattr(kind, "_make", kind)(self._children(spec, path))
        if form == "sequence":
            return self._sequence_with_attributes(spec, path)
        assert spec.context is not None
        if form == "constant":
            return spec.context.value
        if form == "custom":
            parser, original = spec.context.value
            return parser.reconstruct(original, iter(self._children(spec, path)))
        self._made[path] = made = kind.__new__(kind)  # type: ignore[call-overload]
        items = self._children(spec, path)
        if form == "mapping":
            order, factory = spec.context.value
            by_key = dict(zip(spec.keys, items, strict=False))
            base = dict_base(made)
            for key in order:
                base.__setitem__(made, key, by_key[key])
            if factory is not None:
                made.default_factory = factory
            items = items[len(order) :]
        for attributes in items:
            _set_attributes(made, attributes)
        return made

    def _sequence_with_attributes(self, spec: TreeSpec, path: IndexPath) -> Any:
        """The constructor of its class is not called, since that may take any arguments."""
        kind: Any = spec.kind
        if issubclass(spec.kind, list):
            self._made[path] = made = list.__new__(kind)
            *items, attributes = self._children(spec, path)
            list.extend(made, items)
        else:
            *items, attributes = self._children(spec, path)
            made = tuple.__new__(kind, items)
        _set_attributes(made, attributes)
        return made

    def _tensor(self, spec: TreeSpec, path: IndexPath) -> torch.Tensor:
        """The next one, with the spec's order of axes in memory, and its class and attributes."""
        tensor = next(self._tensors)
        if spec.keys and not isinstance(tensor, FakeTensor):
            axes = sorted(range(tensor.dim()), key=lambda axis: -spec.keys[axis])
            plain = tensor
            tensor = torch.empty_permuted(plain.shape, axes, dtype=plain.dtype, device=plain.device)
            tensor.copy_(plain).__dict__.update(vars(plain))
        if spec.kind is not torch.Tensor:
            tensor = tensor.as_subclass(spec.kind)
        for attributes in self._children(spec, path):
            tensor.__dict__.update(attributes)
        return tensor


class Traits(NamedTuple):
    """What Python can see of a tensor beside its dtype, its shape and its values."""

    subclass: type | None
    strides: tuple[int, ...] | None
    attributes: dict[str, Any]


def argument_traits(tensor: torch.Tensor) -> Traits | None:
    """None for a plain, contiguous tensor without attributes."""
    if type(tensor) is torch.Tensor:
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        strides = special_strides(tensor) if is_dense else None
        attributes = public_attributes(tensor) if tensor.__dict__ else {}
        return Traits(None, strides, attributes) if strides or attributes else None
    with _torch.real_tensors():
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        strides = special_strides(tensor) if is_dense else None
        if isinstance(tensor, torch.nn.Parameter) and not subclass_of(tensor):
            return Traits(torch.nn.Parameter, strides, public_attributes(tensor))
        return _traits(tensor, strides)


def public_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Those that the user has set. An executor gives its results a `backward` of their own."""
    return {k: v for k, v in tensor.__dict__.items() if k[:1] != "_" and k != "backward"}


def result_traits(fake: torch.Tensor) -> Traits | None:
    """A result is a new tensor, so it has the strides that a clone would have."""
    with _torch.no_function_modes():
        dtype, shape, strides = fake.dtype, fake.shape, fake.stride()
    with _torch.real_tensors():
        like = torch.empty_like(torch.empty_strided(shape, strides, dtype=dtype, device="meta"))
        return _traits(fake, None if like.is_contiguous() else like.stride())


def _traits(tensor: torch.Tensor, strides: tuple[int, ...] | None) -> Traits | None:
    if subclass := subclass_of(tensor):
        return Traits(subclass, strides, _torch.own_attributes(tensor))
    return Traits(None, strides, {}) if strides else None


def flatten(
    value: Any,
    tensors: list[torch.Tensor],
    traits_of: Callable[[torch.Tensor], Traits | None] | None = None,
    given: Parts | None = None,
) -> TreeSpec:
    """Append the tensors in `value` to `tensors`, and return its structure.

    With `traits_of`, the structure includes what that says of each tensor, and each dict's order.
    `given` has the parts of the arguments that it is to refer to and not look into.
    """
    return _Flattener(tensors, traits_of, given or {}).spec(value, ())


class _Flattener:
    def __init__(
        self,
        tensors: list[torch.Tensor],
        traits_of: Callable[[torch.Tensor], Traits | None] | None,
        given: Parts,
    ) -> None:
        self._tensors, self._traits_of, self._given = tensors, traits_of, given
        self._seen: Parts = {}
        """The containers that a later part can share."""
        self._links: list[IndexPath | None] = []
        """The paths that the references so far lead to, and None for each to an argument."""
        self._open_tensors: set[int] = set()
        """The ids of those whose attributes are being taken apart."""

    def spec(self, value: Any, path: IndexPath) -> TreeSpec:
        kind = type(value)
        if kind in _ATOMS:
            return _atom(value)
        if kind is float or kind is str:  # A cache would take -0.0 for 0.0, and keep long texts.
            return _atom.__wrapped__(value)
        if id(value) in self._seen:
            return self._link("shared", value)
        if issubclass(kind, torch.Tensor):
            return self._tensor(value, path)
        if id(value) in self._given:
            self._links.append(None)
            return TreeSpec("argument", object, self._given[id(value)][0])
        if kind is torch.SymInt:
            return _integer(value)
        if kind in (torch.SymFloat, torch.SymBool):
            return self.spec(float(value) if kind is torch.SymFloat else bool(value), path)
        if kind is weakref.ReferenceType:
            if id(value()) in self._seen:
                return self._link("weak", value())
            return TreeSpec("constant", kind, id(value), (), Context(value))
        if is_opaque(value):
            return _constant(value)
        if len(path) > _MAX_DEPTH:
            raise Error(
                f"An argument or result is nested over {_MAX_DEPTH} deep.", fix="Flatten it."
            )
        tensors, seen, links = len(self._tensors), len(self._seen), len(self._links)
        spec = self._container(value, path)
        if len(self._tensors) > tensors:
            return spec
        if any(link is None or link[: len(path)] != path for link in self._links[links:]):
            return spec
        # Without tensors, it is compared by value wherever it turns up.
        while len(self._seen) > seen:
            self._seen.popitem()
        if spec.form == "object":
            return TreeSpec("constant", kind, spec.children, (), Context(value))
        return spec

    def _link(self, form: str, target: Any) -> TreeSpec:
        self._links.append(self._seen[id(target)][0])
        return TreeSpec(form, object, self._links[-1])

    def _children(self, items: Iterable[Any], path: IndexPath) -> tuple[TreeSpec, ...]:
        return tuple([self.spec(item, (*path, i)) for i, item in enumerate(items)])

    def _tensor(self, tensor: torch.Tensor, path: IndexPath) -> TreeSpec:
        self._tensors.append(tensor)
        traits_of = None if id(tensor) in self._open_tensors else self._traits_of
        if not (traits := traits_of and traits_of(tensor)):
            return TENSOR
        subclass, strides, own = traits
        self._open_tensors.add(id(tensor))
        parts = self._children([own] if own else [], path)
        self._open_tensors.remove(id(tensor))
        return TreeSpec("tensor", subclass or torch.Tensor, strides, parts)

    def _container(self, value: Any, path: IndexPath) -> TreeSpec:
        kind: type = type(value)
        if (parser := parser_for(kind)) is not None:
            yielded = list(parser.yieldTensors(value))
            # What the parser passes on beside the tensors is compiled in, so it tells specs apart.
            passed_on = tuple(_plain_values(parser.reconstruct(value, iter(yielded)), "", set()))
            children = self._children(yielded, path)
            return TreeSpec("custom", kind, passed_on, children, Context((parser, value)))
        if isinstance(value, (tuple, list)):
            if isinstance(value, list):
                self._seen[id(value)] = path, value
            if kind is not list and kind is not tuple:
                attributes = _attributes(value)
                if attributes or not _is_made_from_items(kind):
                    children = self._children([*value, attributes], path)
                    return TreeSpec("sequence", kind, tuple(sorted(attributes)), children)
            return TreeSpec("sequence", kind, None, self._children(value, path))
        if isinstance(value, dict):
            return self._mapping(value, path)
        if isinstance(value, _LAZY) or (_is_bag(kind) and self._finds_tensors(value, path)):
            raise Error(
                f"An argument or result is a {kind.__name__}, in which tensors cannot be followed.",
                fix="Convert it to a list or a tuple.",
            )
        if not (attributes := _attributes(value)):
            return _constant(value)
        self._seen[id(value)] = path, value
        return TreeSpec("object", kind, None, self._children([attributes], path), Context(None))

    def _finds_tensors(self, items: Iterable[Any], path: IndexPath) -> bool:
        count = len(self._tensors)
        self._children(items, path)
        return len(self._tensors) > count

    def _mapping(self, value: dict[Any, Any], path: IndexPath) -> TreeSpec:
        self._seen[id(value)] = path, value
        keys = tuple(sorted(value, key=repr))
        items = [value[key] for key in keys]
        children = self._children(items, path)
        if attributes := _attributes(value):
            # Some dicts have each item as an attribute too, as transformers' outputs do.
            mirrored = {
                id(item): ((*path, i), item)
                for i, (key, item) in enumerate(zip(keys, items, strict=True))
                if attributes.get(key) is item and isinstance(item, torch.Tensor | tuple)
            }
            self._seen |= mirrored
            children += (self.spec(attributes, (*path, len(items))),)
            for key in mirrored:
                self._seen.pop(key, None)
        context = Context((tuple(value), getattr(value, "default_factory", None)))
        order = tuple(value) if self._traits_of else ()
        return TreeSpec("mapping", type(value), keys, children, context, order)


def part_at(value: Any, path: IndexPath) -> Any:
    """The part of `value` that `flatten` comes to by this path."""
    for i in path:
        if isinstance(value, dict):
            value = value[sorted(value, key=repr)[i]] if i < len(value) else _attributes(value)
        else:
            is_item = isinstance(value, tuple | list) and i < len(value)
            value = value[i] if is_item else _attributes(value)
    return value


@functools.lru_cache(1024, typed=True)
def _atom(value: Any) -> TreeSpec:
    return TreeSpec("constant", type(value), repr(value), (), Context(value))


def _integer(value: Any) -> TreeSpec:
    return TreeSpec("constant", int, repr(value), (), Context(value))


def is_opaque(value: Any) -> bool:
    """Whether `flatten` takes `value` for a constant without looking into it."""
    return isinstance(value, _NOT_ENTERED)


def _plain_values(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The path and a comparable form of each number, string or array inside `value`."""
    if value is None or isinstance(value, _PLAIN):
        yield path, repr(value)
    elif isinstance(value, np.ndarray):
        yield path, _constant(value).keys
    elif id(value) not in seen and not isinstance(value, (torch.Tensor, *_OPAQUE)):
        seen.add(id(value))
        items = dict(enumerate(value)) if isinstance(value, tuple | list) else value
        for key in sorted(items, key=repr) if isinstance(items, dict) else ():
            yield from _plain_values(items[key], f"{path}[{key!r}]", seen)
        for name, item in sorted(_attributes(value).items()):
            yield from _plain_values(item, f"{path}.{name}", seen)


def _attributes(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    if kind is dict:
        return {}
    attributes = {**getattr(value, "__dict__", {})}
    for name in _slots(kind):
        if hasattr(value, name):
            attributes[name] = getattr(value, name)
    return attributes


def _set_attributes(made: Any, attributes: Mapping[str, Any]) -> None:
    kind: type = type(made)
    for name, value in attributes.items():
        if name in _slots(kind):
            object.__setattr__(made, name, value)
        else:  # A property of the same name must not come between.
            vars(made)[name] = value


@functools.lru_cache(256)
def _is_made_from_items(kind: type) -> bool:
    """Whether `kind` is a named tuple, or a tuple that has no constructor written in Python."""
    constructors = (getattr(kind, name) for name in ("__new__", "__init__"))
    has_own = any(isinstance(each, types.FunctionType) for each in constructors)
    return issubclass(kind, tuple) and (hasattr(kind, "_make") or not has_own)


@functools.lru_cache(256)
def _is_bag(kind: type) -> bool:
    return issubclass(kind, _BAGS)


@functools.lru_cache(256)
def _slots(kind: type) -> tuple[str, ...]:
    """The attributes that instances keep outside their `__dict__`, by their mangled names."""
    classes = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    members = ((name, member) for table in classes for name, member in table.items())
    return tuple(name for name, member in members if type(member) is types.MemberDescriptorType)


def _constant(value: Any) -> TreeSpec:
    key: Any = value
    if isinstance(value, np.ndarray | np.generic):
        key = (value.dtype.str, value.shape, value.tobytes())
    elif type(value).__hash__ is None or issubclass(type(value), float | complex):
        key = repr(value)  # It also tells 0.0 from -0.0, which are equal.
    kept = copy.copy(value) if key is not value else value
    return TreeSpec("constant", type(value), key, (), Context(kept))
