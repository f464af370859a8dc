"""PopTorch's autocast: regions of a model that run in half precision, and their policy."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from torch import nn

from poptorch_like.ops.autocast import casting
from poptorch_like.options.policy import (
    Policy,
    default,
    default_demote,
    default_fp16,
    default_fp32,
    default_promote,
    o1_policy,
)

__all__ = [
    "Policy",
    "autocast",
    "default",
    "default_demote",
    "default_fp16",
    "default_fp32",
    "default_promote",
    "o1_policy",
]

P = ParamSpec("P")
R = TypeVar("R")


class autocast:
    """A context manager, or a decorator, for a region. The innermost region decides.

    It casts by `Precision.autocastPolicy`, and so only in a compiled model. Given a `policy` of
    its own, it casts by that, in eager code too.
    """

    def __init__(self, enabled: bool = True, *, policy: Policy | None = None) -> None:
        self._enabled = _checked(enabled)
        if not isinstance(policy, Policy | None):
            raise ValueError(f"autocast's policy must be an autocasting.Policy, got {policy!r}")
        self._casting = policy.frozen() if policy and enabled else None
        self._open: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._open.append(self._region())
        self._open[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._open.pop().__exit__(*error)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def decorated(*args: P.args, **kwargs: P.kwargs) -> R:
            with self._region():
                return function(*args, **kwargs)

        return decorated

    def _region(self) -> AbstractContextManager[None]:
        if self._casting:
            return casting.policy_region(self._casting)
        return casting.autocast_region(self._enabled)


def _checked(enabled: object) -> bool:
    if not isinstance(enabled, bool):
        raise ValueError(
            f"autocast takes True or False, got {enabled!r}. As a decorator it needs parentheses: "
            "@poptorch.autocast()."
        )
    return enabled


def _autocast_module(self: nn.Module, enabled: bool = True) -> None:
    """Make this module, and all that it calls, an autocast region. Call it before wrapping."""
    vars(self)[casting.ANNOTATION] = _checked(enabled)


nn.Module.autocast = _autocast_module  # type: ignore[attr-defined]
