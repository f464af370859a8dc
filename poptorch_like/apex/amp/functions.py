"""Casting rules for the user's own functions, and overrides of the O1 preset."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

import torch

from poptorch_like.ops.autocast import casting
from poptorch_like.ops.autocast.cast_rules import cast_all, floats_in
from poptorch_like.options.policy import (
    O1_MATHS,
    Casting,
    Policy,
    is_torch_function,
    o1_policy,
    op_name,
)

P = ParamSpec("P")
R = TypeVar("R")

_overrides: dict[str, str] = {}
"""The list to which each registered torch function moves, until `take_casting` applies it."""


def disable_casts() -> AbstractContextManager[None]:
    """A region in which nothing is cast."""
    return casting.casting_disabled()


def half_function(fn: Callable[P, R]) -> Callable[P, R]:
    """While a policy casts, give `fn` its floating tensors in the policy's half dtype."""
    return _casting_arguments(fn, "fp16")


def float_function(fn: Callable[P, R]) -> Callable[P, R]:
    """While a policy casts, give `fn` its floating tensors in float32."""
    return _casting_arguments(fn, "fp32")


def promote_function(fn: Callable[P, R]) -> Callable[P, R]:
    """While a policy casts, give `fn` its floating tensors in float32 if they are mixed."""
    return _casting_arguments(fn, "promote")


def register_half_function(module: object, name: str) -> None:
    """`half_function` for `module.name`. Call it before `initialize`."""
    _register(module, name, "fp16")


def register_float_function(module: object, name: str) -> None:
    """`float_function` for `module.name`. Call it before `initialize`."""
    _register(module, name, "fp32")


def register_promote_function(module: object, name: str) -> None:
    """`promote_function` for `module.name`. Call it before `initialize`."""
    _register(module, name, "promote")


def take_casting(policy: Policy | None = None, *, allow_banned: bool = False) -> Casting:
    """`policy` or the O1 preset, with the overrides registered since the last call."""
    base = (policy or o1_policy()).frozen()
    dtypes, if_mixed = dict(base.dtypes), dict(base.if_mixed)
    for name, kind in _overrides.items():
        dtypes.pop(name, None)
        if_mixed.pop(name, None)
        table = if_mixed if kind == "promote" else dtypes
        table[name] = base.low if kind == "fp16" else torch.float32
    refused = [f"{name}_" for name in O1_MATHS.split() if dtypes.get(name) == torch.float32]
    if not (allow_banned or "binary_cross_entropy" in _overrides):
        refused.append("binary_cross_entropy")
    _overrides.clear()
    return dataclasses.replace(
        base, dtypes=(*dtypes.items(),), if_mixed=(*if_mixed.items(),), refused=(*refused,)
    )


def _register(module: object, name: str, kind: str) -> None:
    if not callable(function := getattr(module, name, None)):
        raise ValueError(f"{module!r} has no function {name!r}. Pass its owner and its name.")
    if is_torch_function(function) and name != "forward":
        _overrides[op_name(function)] = kind
    elif getattr(module, "__module__", "").startswith("torch.") and isinstance(module, type):
        raise ValueError(
            f"Nothing in torch is patched. List {module.__name__} in an autocasting.Policy, and "
            "pass that as amp.initialize(policy=...)."
        )
    else:
        setattr(module, name, _casting_arguments(function, kind))


def _casting_arguments(fn: Callable[P, R], kind: str) -> Callable[P, R]:
    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> R:
        policy = casting.current().casting
        if policy and (kind != "promote" or len({x.dtype for x in floats_in((args, kwargs))}) > 1):
            args, kwargs = cast_all((args, kwargs), policy.low if kind == "fp16" else torch.float32)
        return fn(*args, **kwargs)

    return call
