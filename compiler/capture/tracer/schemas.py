"""Reads an operator's schema: its arguments, which of them it writes, its functional variant."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from poptorch_like._torch import schema


@functools.cache
def _parameters(op: Any) -> list[tuple[str, Any, bool]]:
    return [(a.name, a.default_value, a.kwarg_only) for a in schema(op).arguments]


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument in the schema's order, defaults filled in."""
    return {
        name: args[i] if i < len(args) else kwargs.get(name, default)
        for i, (name, default, _) in enumerate(_parameters(op))
    }


@functools.cache
def _keywords(op: Any) -> tuple[str, ...]:
    return tuple(name for name, _, is_keyword in _parameters(op) if is_keyword)


def as_call(op: Any, inputs: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """The positional and keyword arguments for `inputs`, which are all of `op`'s, in order."""
    if not (names := _keywords(op)):
        return inputs, {}
    return inputs[: -len(names)], dict(zip(names, inputs[-len(names) :], strict=True))


def call(op: Any, named: Mapping[str, Any]) -> Any:
    """Call `op` with arguments as `by_name` gives them."""
    args, kwargs = as_call(op, list(named.values()))
    return op(*args, **kwargs)


@functools.cache
def written(op: Any) -> tuple[str, ...]:
    """The names of the arguments that `op` writes."""
    return tuple(a.name for a in schema(op).arguments if a.alias_info and a.alias_info.is_write)


@functools.cache
def _inputs(op: Any) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in schema(op).arguments if not a.is_out]


_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


@functools.cache
def functional_variant(op: Any) -> Any | None:
    """The operator that returns what `op` writes, in the same order, after its own results."""
    name, space = op.overloadpacket.__name__, getattr(torch.ops, op.namespace)
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    wanted = _inputs(op)
    for candidate in (f"{stem}_functional", stem):
        packet = getattr(space, candidate, None)
        for variant in (
            (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
        ):
            taken = [a for a in _inputs(variant) if a in wanted or a[0] not in _FACTORY_OPTIONS]
            if not written(variant) and [t for _, t in taken] == [t for _, t in wanted]:
                return variant
    return None


def variant_arguments(op: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    """`op`'s arguments under the names that its functional variant gives them."""
    own, variant = [name for name, _ in _inputs(op)], functional_variant(op)
    names = [name for name, _ in _inputs(variant)]
    theirs = [name for name in names if name in own or name not in _FACTORY_OPTIONS]
    renamed = {new: named[old] for new, old in zip(theirs, own, strict=True)}
    if "dtype" in names and "dtype" not in own:
        renamed["dtype"] = named[written(op)[0]].dtype
    return by_name(variant, (), renamed)


def without_defaults(op: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments that say something. torch's decompositions refuse some defaults."""
    defaults = {name: default for name, default, _ in _parameters(op)}
    return {k: v for k, v in kwargs.items() if v is not None or defaults[k] is not None}
