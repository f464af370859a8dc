"""Stand-ins for values in the arguments, which show whether `forward` reads them.

A trace that has read none of its stand-ins is right for every value of their classes.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

_NOT_IMITATED = frozenset(
    {"__class__", "__new__", "__init__", "__del__", "__init_subclass__", "__subclasshook__"}
    | {"__getattribute__", "__class_getitem__", "__set_name__"}
)


class ValuesNeeded(BaseException):
    """The trace needs the values behind these stand-ins. A model must not catch this."""

    def __init__(self, paths: Collection[tuple[int, ...]]) -> None:
        self.paths = paths


class StandIn:
    """It answers `isinstance` as the value would. Any other use is a read, and ends the trace."""

    __slots__ = ("kind", "path", "was_read")

    def __getattribute__(self, name: str) -> Any:
        return _field(self, "kind") if name == "__class__" else _read(self)


def stand_in(kind: type, path: tuple[int, ...]) -> StandIn:
    """For a value of the class `kind`, at this path in the arguments."""
    made = _imitation(kind)()
    for name, value in (("kind", kind), ("path", path), ("was_read", False)):
        object.__setattr__(made, name, value)
    return made


@functools.lru_cache(256)
def _imitation(kind: type) -> type[StandIn]:
    """Python looks operators up in the class, so this has the special methods of `kind`."""
    names = {name for name in dir(kind) if name.startswith("__") and name.endswith("__")}
    members = {name: getattr(kind, name, "") for name in names - _NOT_IMITATED}
    methods = {name: _read for name, member in members.items() if callable(member)}
    return type(kind.__name__, (StandIn,), {**methods, "__slots__": (), "__module__": __name__})


def _field(each: StandIn, name: str) -> Any:
    return object.__getattribute__(each, name)


def note_read(each: StandIn) -> None:
    object.__setattr__(each, "was_read", True)


def _read(each: StandIn, *args: Any, **kwargs: Any) -> NoReturn:
    note_read(each)
    raise ValuesNeeded([_field(each, "path")])


@contextlib.contextmanager
def left_unread(stand_ins: Collection[StandIn], *, explain_errors: bool) -> Iterator[None]:
    """Raise `ValuesNeeded` if one of them is read inside, even if the model has caught that.

    With `explain_errors`, they are all taken for the cause of an error: code in C may reject one
    by its class alone.
    """
    try:
        yield
    except Exception:
        for each in stand_ins if explain_errors else ():
            note_read(each)
        raise
    finally:
        if read := [_field(each, "path") for each in stand_ins if _field(each, "was_read")]:
            raise ValuesNeeded(read)
