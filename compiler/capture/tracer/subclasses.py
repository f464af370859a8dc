"""Lets a fake tensor be an instance of the user's tensor subclass.

It then passes `isinstance`, has the subclass's methods, and its `__torch_function__` is traced.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from poptorch_like import _torch
from poptorch_like._torch import FakeTensor
from poptorch_like.options.errors import Error


def subclass_of(tensor: Tensor) -> type[Tensor] | None:
    """The user's subclass that a real or a fake tensor belongs to, if any."""
    cls = vars(type(tensor)).get("stands_for", type(tensor))
    if cls in (Tensor, nn.Parameter, FakeTensor) or _torch.is_transparent(cls):
        return None
    if _torch.has_own_dispatch(cls):
        raise Error(
            f"{cls.__name__} is a tensor subclass with a __torch_dispatch__, which is not traced.",
            fix="Convert it to a plain tensor first, or use __torch_function__.",
        )
    return cls


def imitate(fake: Tensor, cls: type[Tensor] | None) -> Tensor:
    """Make `fake` itself an instance of `cls`, or a plain one for None."""
    fake.__class__ = FakeTensor if cls in (None, Tensor, nn.Parameter) else _fake_class(cls)
    if cls is nn.Parameter:
        _torch.pass_for_parameter(fake)
    return fake


class _EagerTypeMeta(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or not issubclass(type(fake := args[0]), FakeTensor):
            return type(*args, **kwargs)
        return subclass_of(fake) or (nn.Parameter if isinstance(fake, nn.Parameter) else Tensor)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


class EagerType(type, metaclass=_EagerTypeMeta):
    """Stands in for `type`, and gives a fake tensor the class that it has in eager."""


def comes_first(types: Sequence[type]) -> bool:
    """Whether one of these has a `__torch_function__` that has yet to see the running call."""
    return any("stands_for" in vars(cls) for cls in types) and _torch.subclass_functions_enabled()


@contextlib.contextmanager
def conversions() -> Iterator[None]:
    """Inside, torch's two ways to change a tensor's class work on fake tensors too."""
    make_subclass = _torch.make_subclass

    def as_subclass(fake: Tensor, cls: type[Tensor]) -> Tensor:
        with _torch.no_function_modes():
            return imitate(_torch.alias(fake), vars(cls).get("stands_for", cls))

    def make(cls: type[Tensor], data: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if cls is FakeTensor or not isinstance(data, FakeTensor):
            return make_subclass(cls, data, *args, **kwargs)
        with _torch.no_function_modes():
            leaf = data.detach().requires_grad_(any(args[:1]) or kwargs.get("require_grad", False))
        return imitate(leaf, vars(cls).get("stands_for", cls))

    with contextlib.ExitStack() as undo:
        for owner, name, method in (
            (FakeTensor, "as_subclass", as_subclass),
            (Tensor, make_subclass.__name__, staticmethod(make)),
        ):
            if name not in vars(owner):  # Both are inherited, unless traces are nested.
                setattr(owner, name, method)
                undo.callback(delattr, owner, name)
        yield


@functools.lru_cache(maxsize=64)
def _fake_class(cls: Any) -> Any:
    def torch_function(_: type, function: Any, types: Any, *args: Any, **kwargs: Any) -> Any:
        types = tuple(vars(each).get("stands_for", each) for each in types)
        return cls.__torch_function__(function, types, *args, **kwargs)

    members = {"stands_for": cls, "__module__": cls.__module__}
    if _torch.has_torch_function(cls):
        members["__torch_function__"] = classmethod(torch_function)
    return type(cls)(cls.__name__, (cls, FakeTensor), members)
