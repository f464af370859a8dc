"""What the methods ask of their arguments, and of the optional packages."""

import importlib
from numbers import Integral
from types import ModuleType


class NoEffectWarning(UserWarning):
    """A method was applied, and changed nothing."""


def check_range(low: float, high: float, **values: float) -> None:
    for name, value in values.items():
        if not low <= value <= high:
            raise ValueError(f"{name} must be between {low} and {high}, got {value!r}.")


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive, got {value!r}.")


def check_count(minimum: int, **values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Integral) or int(value) < minimum:
            raise ValueError(f"{name} must be an int of at least {minimum}, got {value!r}.")


def optional_import(name: str) -> ModuleType:
    """A module of a package that we do not depend on."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        top = name.partition(".")[0]
        package = "Pillow" if top == "PIL" else top
        message = f"This method needs {package}. Install it with: pip install {package}"
        raise ImportError(message, name=top) from error
