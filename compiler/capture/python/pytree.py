"""Takes arguments and results apart into tensors and a hashable structure, and back."""

import abc
import collections
import copy
import enum
import types
from collections.abc import Callable, ItemsView, Iterable, Iterator, ValuesView
from typing import Any, NamedTuple

import numpy as np
import torch

from poptorch_like import _torch
from poptorch_like._torch import FakeTensor
from poptorch_like.compiler.capture.tracer.aliasing import special_strides
from poptorch_like.compiler.capture.tracer.subclasses import subclass_of
from poptorch_like.options.errors import Error

_MAX_DEPTH = 50
_OPAQUE = (torch.nn.Module, type, enum.Enum, types.FunctionType, types.MethodType, types.ModuleType)
_PLAIN = (int, float, str, bytes, type, enum.Enum, np.generic, torch.dtype)
_LAZY = (types.GeneratorType, map, zip)
_BAGS = (collections.deque, set, frozenset, ValuesView, ItemsView)


class Opaque:
    """A base for this library's objects that `flatten` must not look into."""

    __slots__ = ()


class ICustomArgParser(abc.ABC):
    """Teaches the wrappers a container of your own. See `registerCustomArgParser`."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterator[torch.Tensor]:
        """Yield each tensor in `struct`, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """A container like `original_structure` that holds the next tensors instead."""


_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, parser: ICustomArgParser | None) -> None:
    """Use `parser` for this type and its subclasses. None unregisters it."""
    if parser is None:
        _parsers.pop(arg_data_type, None)
    elif isinstance(parser, ICustomArgParser):
        _parsers[arg_data_type] = parser
    else:
        raise Error(f"The parser must be an instance of ICustomArgParser, got {parser!r}.")


class Context:
    """A value that rides along in a structure and takes no part in comparing it."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Context)

    def __hash__(self) -> int:
        return 0


class TreeSpec(NamedTuple):
    """Two values have equal tree specs if they differ only in their tensors."""

    form: str
    """tensor, constant, sequence, mapping, object or custom."""
    kind: type
    keys: Any = None
    """What tells children, or constants, apart. For a tensor, its strides if they are special."""
    children: tuple["TreeSpec", ...] = ()
    context: Context | None = None
    order: tuple[Any, ...] = ()
    """A mapping's keys in its own order, where that is part of the structure."""

    def build(self, tensors: Iterator[torch.Tensor]) -> Any:
        """The value with this structure and the next of `tensors`."""
        if self.form == "tensor":
            return self._restored(next(tensors), tensors)
        items = [child.build(tensors) for child in self.children]
        if self.form == "sequence":
            return self.kind._make(items) if hasattr(self.kind, "_make") else self.kind(items)
        assert self.context is not None
        if self.form == "constant":
            return self.context.value
        if self.form == "custom":
            parser, original = self.context.value
            return parser.reconstruct(original, iter(items))
        made = self.kind.__new__(self.kind)  # type: ignore[call-overload]
        if self.form == "mapping":
            order, factory = self.context.value
            by_key = dict(zip(self.keys, items, strict=False))
            base = collections.OrderedDict if isinstance(made, collections.OrderedDict) else dict
            for key in order:
                base.__setitem__(made, key, by_key[key])
            if factory is not None:
                made.default_factory = factory
            items = items[len(order) :]
        for attributes in items:
            for name, value in attributes.items():
                object.__setattr__(made, name, value)
        return made

    def _restored(self, tensor: torch.Tensor, rest: Iterator[torch.Tensor]) -> torch.Tensor:
        """`tensor`, with its axes in this spec's order of memory, and its class and attributes."""
        if self.keys and not isinstance(tensor, FakeTensor):
            axes = sorted(range(tensor.dim()), key=lambda axis: -self.keys[axis])
            plain = tensor
            tensor = torch.empty_permuted(plain.shape, axes, dtype=plain.dtype, device=plain.device)
            tensor.copy_(plain).__dict__.update(vars(plain))
        if self.kind is not torch.Tensor:
            tensor = tensor.as_subclass(self.kind)
        for attributes in self.children:
            tensor.__dict__.update(attributes.build(rest))
        return tensor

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
    _parents: tuple[int, ...] = (),
) -> TreeSpec:
    """Append the tensors in `value` to `tensors`, and return its structure.

    With `traits_of`, the structure includes what that says of each tensor, and each dict's order.
    """
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        traits = traits_of(value) if traits_of and id(value) not in _parents else None
        if traits is None:
            return TENSOR
        subclass, strides, own = traits
        parts = (flatten(own, tensors, traits_of, (*_parents, id(value))),) if own else ()
        return TreeSpec("tensor", subclass or torch.Tensor, strides, parts)
    kind = type(value)
    if value is None or kind in (bool, int, str, float):
        return TreeSpec("constant", kind, repr(value), (), Context(value))
    if kind is torch.SymInt:
        return _integer(value)
    if kind in (torch.SymFloat, torch.SymBool):
        return flatten(float(value) if kind is torch.SymFloat else bool(value), tensors)
    if len(_parents) > _MAX_DEPTH:
        raise Error(f"An argument or result is nested over {_MAX_DEPTH} deep.", fix="Flatten it.")
    if id(value) in _parents or isinstance(value, (Opaque, *_OPAQUE)):
        return _constant(value)
    parents = (*_parents, id(value))

    def children(items: Any) -> tuple[TreeSpec, ...]:
        return tuple([flatten(item, tensors, traits_of, parents) for item in items])

    if _parsers and (parser := next((_parsers[k] for k in kind.__mro__ if k in _parsers), None)):
        yielded = list(parser.yieldTensors(value))
        # What the parser passes on beside the tensors is compiled in, so it tells specs apart.
        passed_on = tuple(_plain_values(parser.reconstruct(value, iter(yielded)), "", set()))
        return TreeSpec("custom", kind, passed_on, children(yielded), Context((parser, value)))
    if isinstance(value, tuple | list):
        return TreeSpec("sequence", kind, None, children(value))
    if isinstance(value, _LAZY) or (isinstance(value, _BAGS) and _has_tensors(value, parents)):
        raise Error(
            f"An argument or result is a {kind.__name__}, in which tensors cannot be followed.",
            fix="Convert it to a list or a tuple.",
        )
    attributes = _attributes(value)
    if isinstance(value, dict):
        keys = tuple(sorted(value, key=repr))
        items = [value[key] for key in keys] + ([attributes] if attributes else [])
        context = Context((tuple(value), getattr(value, "default_factory", None)))
        order = tuple(value) if traits_of else ()
        return TreeSpec("mapping", kind, keys, children(items), context, order)
    if not attributes:
        return _constant(value)
    count, inside = len(tensors), children([attributes])
    if len(tensors) == count:
        return TreeSpec("constant", kind, inside, (), Context(value))
    return TreeSpec("object", kind, None, inside, Context(None))


def _integer(value: Any) -> TreeSpec:
    return TreeSpec("constant", int, repr(value), (), Context(value))


def is_opaque(value: Any) -> bool:
    """Whether `flatten` takes `value` for a constant without looking into it."""
    return isinstance(value, (Opaque, *_OPAQUE))


def _has_tensors(items: Iterable[Any], parents: tuple[int, ...]) -> bool:
    found: list[torch.Tensor] = []
    flatten(list(items), found, None, parents)
    return bool(found)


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
    if type(value) is dict:
        return {}
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    filled = {n: getattr(value, n) for n in slots if not n.startswith("__") and hasattr(value, n)}
    return {**getattr(value, "__dict__", {}), **filled}


def _constant(value: Any) -> TreeSpec:
    key: Any = value
    if isinstance(value, np.ndarray):
        key = (value.dtype.str, value.shape, value.tobytes())
    elif type(value).__hash__ is None:
        key = repr(value)
    kept = copy.copy(value) if key is not value else value
    return TreeSpec("constant", type(value), key, (), Context(kept))
