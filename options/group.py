"""The base of `Options` and its groups: named values that can be read, written and frozen."""

import builtins
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self, TypeVar, cast

from poptorch_like.options.log import warn

Setter = TypeVar("Setter", bound=Callable[..., Any])


def require(condition: object, message: str) -> None:
    """Raise PopTorch's error for misuse. Unlike `assert`, it survives `python -O`."""
    if not condition:
        raise AssertionError(message)


def checked(name: str, value: Any, *types: type) -> Any:
    """Return `value` if it is of one of `types`. A bool does not pass for an int."""
    if isinstance(value, types) and (bool in types or not isinstance(value, bool)):
        return value
    expected = " or ".join(cls.__name__ for cls in types)
    raise AssertionError(f"{name} needs a value of type {expected}, got {value!r}")


def positive(name: str, value: int) -> int:
    """Return `value` if it is an int of at least 1."""
    require(checked(name, value, int) >= 1, f"{name} must be at least 1, got {value}")
    return value


def hint(setter: Setter) -> Setter:
    """Mark a setter that changes no result. Its use is recorded, for `summary()` to report."""

    @functools.wraps(setter)
    def recording(group: "OptionGroup", *args: Any, **kwargs: Any) -> Any:
        result = setter(group, *args, **kwargs)
        group._hints.add(setter.__name__)
        return result

    vars(recording)["is_hint"] = True
    return cast(Setter, recording)


class OptionGroup:
    """Values that are attributes too. A value keeps the type of its default."""

    _SETTERS: ClassVar[Mapping[str, str]] = {}
    """For the values that need more than a check of their type, the setter that takes a write."""

    _values: dict[str, Any]
    _hints: "builtins.set[str]"

    def __init__(self, **defaults: Any) -> None:
        vars(self).update(_values=defaults, _hints=set(), _frozen=False, _used=False)

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("_values", {})
        if name not in values:
            raise AttributeError(f"Invalid attribute {name!r} of {type(self).__name__}")
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._SETTERS or name in vars(self).get("_values", {}):
            self.set(**{name: value})
        elif callable(getattr(type(self), name, None)) and not callable(value):
            warn(f"Assigning to the method {name} sets no option. Call it: {name}({value!r}).")
        else:
            super().__setattr__(name, value)

    def exists(self, name: str) -> bool:
        """Whether the option `name` has a value."""
        return name in self._values

    def set(self, **values: Any) -> Self:
        """Change options by the names of their attributes."""
        for name, value in values.items():
            if name in self._SETTERS:
                getattr(self, self._SETTERS[name])(value)
                continue
            require(self.exists(name), f"Invalid option {name}; valid: {', '.join(self._values)}")
            self._store(**{name: checked(name, value, type(self._values[name]))})
        return self

    def toDict(self) -> dict[str, Any]:
        """Every value, those of the groups included."""
        return {name: value for group in self._tree() for name, value in group._values.items()}

    def clone(self) -> Self:
        """An independent copy that can be changed."""
        return copy.deepcopy(self)

    __copy__ = clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = object.__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo), _frozen=False, _used=False)
        return copied

    def __repr__(self) -> str:
        groups = {name.lstrip("_"): group for name, group in self._groups().items()}
        listed = ", ".join(f"{name}={value!r}" for name, value in (self._values | groups).items())
        return f"{type(self).__name__}({listed})"

    def _refuse_if_frozen(self) -> None:
        if self._frozen:
            raise AttributeError(
                "These options are frozen: an executor uses them. Change a clone() and wrap again."
            )

    def _store(self, **values: Any) -> Self:
        self._refuse_if_frozen()
        if self._used and any(self._values.get(name) != value for name, value in values.items()):
            self._used.clear()
            warn(
                f"Changed {', '.join(values)} after the options were used. Executors that are "
                "compiled and existing DataLoaders keep the old value; change a clone() instead."
            )
        self._values.update(values)
        return self

    def _groups(self) -> dict[str, "OptionGroup"]:
        return {name: item for name, item in vars(self).items() if isinstance(item, OptionGroup)}

    def _tree(self) -> Iterator["OptionGroup"]:
        yield self
        for group in self._groups().values():
            yield from group._tree()

    def _hint_names(self) -> list[str]:
        """The hints that were set, here and in the groups."""
        groups = self._groups().items()
        inner = [f"{name}.{each}" for name, group in groups for each in group._hint_names()]
        return sorted(self._hints) + inner

    def _mark_used(self) -> None:
        unwarned = [True]  # One list for all the groups, so that only the first change warns.
        for group in self._tree():
            vars(group)["_used"] = unwarned

    def _freeze(self) -> Self:
        for group in self._tree():
            vars(group)["_frozen"] = True
        return self
