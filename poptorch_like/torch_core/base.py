"""fastai's base class of layers."""

from typing import Any

from torch import nn


class PrePostInitMeta(type):
    """Calls an object's `__pre_init__` and `__post_init__`, if it has them, around `__init__`."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        instance: Any = cls.__new__(cls)  # type: ignore[call-overload]
        if hasattr(cls, "__pre_init__"):
            instance.__pre_init__()
        instance.__init__(*args, **kwargs)
        if hasattr(cls, "__post_init__"):
            instance.__post_init__()
        return instance


class Module(nn.Module, metaclass=PrePostInitMeta):
    """An `nn.Module` whose subclasses need not call `super().__init__()`."""

    def __pre_init__(self) -> None:
        super().__init__()

    def __init__(self) -> None:
        pass
