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


def as_call(op: Any, named: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The positional and keyword arguments that pass `named` to `op`."""
    args = [named.get(name, default) for name, default, only in _parameters(op) if not only]
    return args, {name: named[name] for name, _, only in _parameters(op) if only and name in named}


def call(op: Any, named: Mapping[str, Any]) -> Any:
    args, kwargs = as_call(op, named)
    return op(*args, **kwargs)


@functools.cache
def written(op: Any) -> tuple[str, ...]:
    """The names of the arguments that `op` writes."""
    return tuple(a.name for a in schema(op).arguments if a.alias_info and a.alias_info.is_write)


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
    own = [name for name, _ in _inputs(op)]
    names = [name for name, _ in _inputs(functional_variant(op))]
    theirs = [name for name in names if name in own or name not in _FACTORY_OPTIONS]
    renamed = {new: named[old] for new, old in zip(theirs, own, strict=True)}
    if "dtype" in names and "dtype" not in own:
        renamed["dtype"] = named[written(op)[0]].dtype
    return renamed


def without_defaults(op: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments that say something. torch's decompositions refuse some defaults."""
    defaults = {name: default for name, default, _ in _parameters(op)}
    return {k: v for k, v in kwargs.items() if v is not None or defaults[k] is not None}
