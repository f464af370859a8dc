"""Guards: checks, made on every call, that what a trace has read is still as it was."""

import collections
import itertools
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from operator import call, is_, ne
from typing import Any

from torch import Tensor, strided

from poptorch_like import _torch
from poptorch_like._torch import dict_version
from poptorch_like._writes import same_bytes
from poptorch_like.compiler.capture.python import pytree
from poptorch_like.compiler.capture.python.sources import (
    MISSING,
    Contents,
    Source,
    Variable,
    has_same_items,
    is_library_object,
    is_same,
    namespace_of,
)
from poptorch_like.options.errors import Error


class Guard:
    """A check of one source. It expects what the source holds when the guard is made."""

    table: dict[Any, Any] | None = None
    """If it is set, the guard can only fail after a write to this dict."""
    empty: Collection[Any] | None = None
    """If it is set, the guard holds for as long as this container is empty."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def holds(self) -> bool:
        raise NotImplementedError

    def changes(self) -> Iterator[Source]:
        """The sources that make it fail."""
        if not self.holds():
            yield self.source


class Guards:
    """A list of guards, checked together. The usual case, that nothing has changed, loops in C."""

    def __init__(self, guards: Iterable[Guard] = ()) -> None:
        self._all = list(guards)
        self._of_empty: dict[int, list[Guard]] = collections.defaultdict(list)
        """By the id of a container that is empty, as most tables of hooks are."""
        of_tables: dict[int, list[Guard]] = collections.defaultdict(list)
        self._of_values: list[ValueGuard] = []
        self._checks: list[Callable[[], bool]] = []
        for guard in self._all:
            if guard.empty is not None:
                self._of_empty[id(guard.empty)].append(guard)
            elif guard.table is not None:
                of_tables[id(guard.table)].append(guard)
            elif isinstance(guard, ValueGuard):
                self._of_values.append(guard)
            else:
                self._checks.append(guard.holds)
        self._empty = [own[0].empty for own in self._of_empty.values()]
        self._of_tables = list(of_tables.values())
        self._tables: list[Any] = [own[0].table for own in self._of_tables]
        self._versions = [-1] * len(self._tables)
        self._readers = [guard.source.reader() for guard in self._of_values]
        self._values = [guard.value for guard in self._of_values]

    def __iter__(self) -> Iterator[Guard]:
        return iter(self._all)

    def holds(self) -> bool:
        versions = [*map(dict_version, self._tables)]
        if versions != self._versions:
            written = itertools.compress(self._of_tables, map(ne, versions, self._versions))
            if not _all_hold(written):
                return False
            self._versions = versions
        if self._readers and not all(map(is_, map(call, self._readers), self._values)):
            if not _all_hold([self._of_values]):
                return False
            self._values = [*map(call, self._readers)]
        if any(self._empty):
            filled = itertools.compress(self._of_empty.values(), self._empty)
            if not _all_hold(filled):
                return False
        return not self._checks or all(map(call, self._checks))

    def changes(self) -> list[Source]:
        return [source for guard in self._all for source in guard.changes()]


class ValueGuard(Guard):
    """Holds while the source has the same object, or an equal immutable one."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.value = source.read()

    def holds(self) -> bool:
        return is_same(self.source.read(), self.value)


class ClassGuard(Guard):
    """Holds while the source has any object of the same class."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._class = type(source.read())

    def holds(self) -> bool:
        return type(self.source.read()) is self._class


class NeverGuard(Guard):
    """Stands for a source that cannot be compared, so that each call is traced."""

    def holds(self) -> bool:
        return False


class NamespaceGuard(Guard):
    """Holds while the attributes in `keys` keep their values, or stay absent. None means all."""

    def __init__(
        self, source: Source, keys: Collection[Any] | None, ignored: Container[Any] = ()
    ) -> None:
        super().__init__(source)
        self.table = self._namespace = namespace_of(source.owner)
        self._keys, self._ignored = keys, ignored
        self.empty = None if self._namespace else self._namespace
        self._values = {key: self._namespace.get(key, MISSING) for key in self._present_keys()}

    def _present_keys(self) -> list[Any]:
        present = self._namespace.keys()
        keys = list(present) if self._keys is None else present & self._keys
        return [key for key in keys if key not in self._ignored]

    def holds(self) -> bool:
        return next(self.changes(), None) is None

    def changes(self) -> Iterator[Source]:
        for key in {*self._values, *self._present_keys()}:
            if not is_same(self._namespace.get(key, MISSING), self._values.get(key, MISSING)):
                yield Variable(f"{self.source.name}{key}", self.source.owner, key)


class ContentsGuard(Guard):
    """Holds while a container has the same items, in the same order."""

    def __init__(self, container: Collection[Any], name: str = "") -> None:
        super().__init__(Contents(name, container))
        self.items = self.source.read()
        self.empty = None if self.items else container
        # An `OrderedDict` can change its order without a new version.
        if isinstance(container, dict) and not isinstance(container, collections.OrderedDict):
            self.table = container

    def holds(self) -> bool:
        container, items = self.source.owner, self.items
        if len(container) != len(items):
            return False
        if type(items) is list and all(map(is_, container, items)):
            return True
        return has_same_items(self.source.read(), items)


class GlobalHooksGuard(ContentsGuard):
    """Holds while torch has the same hooks for all modules, but for those of a running trace."""

    def holds(self) -> bool:
        present = self.source.read().items()
        own = {k: f for k, f in present if not is_library_object(getattr(f, "__self__", None))}
        return has_same_items(own, self.items)


class TypeGuard(Guard):
    """Holds while a tensor keeps its dtype and its shape."""

    def __init__(self, source: Source, tensor: Tensor) -> None:
        super().__init__(source)
        self._tensor, self._signature = tensor, tensor_signature(tensor)

    def holds(self) -> bool:
        return self.accepts(self._tensor)

    def accepts(self, tensor: Tensor) -> bool:
        return tensor_signature(tensor) == self._signature


class ConstantGuard(TypeGuard):
    """Holds while a tensor that is a constant of the graph also keeps its elements.

    They are compared, since torch does not count a write through `.data` or NumPy.
    """

    def __init__(self, source: Source, tensor: Tensor) -> None:
        super().__init__(source, tensor)
        self._copy = tensor.detach().clone()

    def accepts(self, tensor: Tensor) -> bool:
        return super().accepts(tensor) and same_bytes(self._copy, tensor.detach())


class TreeGuard(Guard):
    """Holds while the source has an equal structure, with tensors that pass their checks.

    It serves where the objects are new on each call, such as those that `forward` assigns.
    """

    def __init__(
        self, source: Source, check_for: Callable[[Tensor], Callable[[Tensor], bool]]
    ) -> None:
        super().__init__(source)
        tensors: list[Tensor] = []
        self._spec = pytree.flatten(source.read(), tensors)
        self._checks = [check_for(tensor) for tensor in tensors]

    def holds(self) -> bool:
        tensors: list[Tensor] = []
        try:
            spec = pytree.flatten(self.source.read(), tensors)
        except Error:
            return False
        return spec == self._spec and all(map(call, self._checks, tensors))


class GradientHooksGuard(Guard):
    """Holds while the weights have the same hooks on their gradients."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__(Source("a hook on a parameter", object()))
        self._weights, self._hooks_made = weights, _torch.hooks_made()
        self._hooks = self._present_hooks()

    def _present_hooks(self) -> list[list[Any]]:
        with _torch.no_function_modes():
            tables = [_torch.gradient_hooks(weight) for weight in self._weights]
        return [[key for table in own for key in table] for own in tables]

    def holds(self) -> bool:
        """A hook that is removed shows in the guard of its table."""
        made = _torch.hooks_made()
        if made != self._hooks_made and self._present_hooks() != self._hooks:
            return False
        self._hooks_made = made
        return True


def _all_hold(groups: Iterable[Iterable[Guard]]) -> bool:
    return all(guard.holds() for group in groups for guard in group)


def tensor_signature(tensor: Tensor) -> tuple[Any, ...]:
    """All that a trace can learn of a tensor without its elements."""
    with _torch.no_function_modes():
        strides = tensor.stride() if tensor.layout == strided else None
        is_trainable = tensor.requires_grad and tensor.is_leaf
        return type(tensor), tensor.dtype, tensor.shape, strides, tensor.device, is_trainable
