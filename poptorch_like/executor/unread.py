"""Keeps what `forward` does not read, such as a batch's texts or ids, from forcing new traces.

A part of the arguments that has no tensors is compiled in. Once it has changed, it is left out of
the call's shape instead, and the trace gets a stand-in for it. If that is read, it goes back in.
"""

import collections
from collections.abc import Callable, Hashable, Iterator, Set
from dataclasses import dataclass, field
from typing import TypeVar

from poptorch_like.compiler.capture.python.pytree import (
    Context,
    IndexPath,
    TreeSpec,
    is_opaque,
    tuple_of,
)
from poptorch_like.compiler.capture.python.stand_ins import ValuesNeeded
from poptorch_like.executor.arguments import CallShape

T = TypeVar("T")


@dataclass
class _History:
    """Which values change and which are read, in the calls that have the same parameters."""

    latest: CallShape | None = None
    changing: set[IndexPath] = field(default_factory=set)
    read: set[IndexPath] = field(default_factory=set)

    def note(self, shape: CallShape) -> CallShape | None:
        """Returns the call before this one, if the two show that a further value changes."""
        earlier, self.latest = self.latest, shape
        if earlier is None or earlier.specs == shape.specs:
            return None
        paths = set(_changes(tuple_of(earlier.specs), tuple_of(shape.specs), ()))
        if None in paths or paths <= self.changing:
            return None
        self.changing.update(filter(None, paths))
        return earlier


class UnreadValues:
    def __init__(self) -> None:
        self._histories: dict[Hashable, _History] = collections.defaultdict(_History)

    def leave_out_as_in(self, shape: CallShape) -> None:
        """Leave out of later calls the values that are left out of this one."""
        self._histories[shape.module, shape.names].changing.update(unread_paths(shape))

    def without(
        self,
        shape: CallShape,
        action: Callable[[CallShape], T],
        recall: Callable[[CallShape], None],
        *,
        only_private: bool,
    ) -> T:
        """Do `action`, which may trace, on `shape` without the values that are not needed.

        If more is left out than was last time, `recall` first gets that call's shape without it.
        `only_private` keeps all but an object's own bookkeeping, such as a tokenizer's encodings.
        """
        history = self._histories[shape.module, shape.names]
        earlier = history.note(shape)
        read = history.read
        while True:
            left_out = history.changing - read
            if only_private:
                left_out &= set(_private_paths(shape))
            if earlier and left_out:
                recall(leave_out(earlier, left_out))
            try:
                result = action(leave_out(shape, left_out))
            except ValuesNeeded as needed:
                read = read.union(needed.paths)
            else:
                history.read = read  # Not before, since an error of the model's may be the cause.
                return result


def with_values(shape: CallShape) -> CallShape:
    """The shape before values were left out of it. One from a file never had those values."""

    def restored(spec: TreeSpec, _: IndexPath) -> TreeSpec:
        whole = spec.context.value if spec.form == "unread" and spec.context else None
        return whole or spec

    return map_parts(shape, restored)


def map_parts(shape: CallShape, function: Callable[[TreeSpec, IndexPath], TreeSpec]) -> CallShape:
    """The shape with `function(spec, path)` in the place of each part of its arguments."""

    def mapped(spec: TreeSpec, path: IndexPath) -> TreeSpec:
        children = [mapped(child, (*path, i)) for i, child in enumerate(spec.children)]
        return function(spec._replace(children=tuple(children)), path)

    return shape._replace(specs=tuple(mapped(spec, (i,)) for i, spec in enumerate(shape.specs)))


def unread_paths(shape: CallShape) -> list[IndexPath]:
    return [path for path, spec in tuple_of(shape.specs).walk() if spec.form == "unread"]


def _private_paths(shape: CallShape) -> Iterator[IndexPath]:
    for path, spec in tuple_of(shape.specs).walk():
        for i, key in enumerate(spec.keys if spec.form == "mapping" else ()):
            if isinstance(key, str) and key.startswith("_"):
                yield (*path, i)


def _changes(old: TreeSpec, new: TreeSpec, path: IndexPath) -> Iterator[IndexPath | None]:
    """The paths of the values that differ, and None for each difference in structure."""
    if old == new or old.form == new.form == "tensor" or old.kind is new.kind is int:
        return
    is_alike = (old.form, old.kind, old.keys) == (new.form, new.kind, new.keys)
    # The items of a dict have names, and are read one by one.
    is_table = new.form == "mapping" and is_alike
    if not is_table and old.kind is new.kind and _can_leave_out(new, path) and _is_plain(old):
        yield path
    elif is_alike and new.form != "custom" and len(old.children) == len(new.children):
        for i, pair in enumerate(zip(old.children, new.children, strict=True)):
            yield from _changes(*pair, (*path, i))
    elif not old.form == new.form == "constant":
        yield None


def _is_plain(spec: TreeSpec) -> bool:
    return all(x.form in ("constant", "sequence", "mapping") for _, x in spec.walk())


def _can_leave_out(spec: TreeSpec, path: IndexPath) -> bool:
    """An integer becomes a symbol instead. A string or a float of its own is there to be read."""
    if spec.kind in (type(None), bool, int) or (len(path) == 1 and spec.kind in (str, float)):
        return False
    if spec.form == "constant" and spec.context and is_opaque(spec.context.value):
        return False
    return bool(path) and _is_plain(spec)


def leave_out(shape: CallShape, paths: Set[IndexPath]) -> CallShape:
    """The shape without the values at these paths, as far as they can be left out."""

    def replaced(spec: TreeSpec, path: IndexPath, depth: int) -> TreeSpec:
        if depth == len(path):
            is_left_out = _can_leave_out(spec, path)
            return TreeSpec("unread", spec.kind, context=Context(spec)) if is_left_out else spec
        i, children = path[depth], spec.children
        if i >= len(children) or spec.form in ("tensor", "custom"):
            return spec
        child = replaced(children[i], path, depth + 1)
        return spec._replace(children=(*children[:i], child, *children[i + 1 :]))

    root = tuple_of(shape.specs)
    for path in sorted(paths):
        root = replaced(root, path, 0)
    return shape._replace(specs=root.children) if paths else shape
