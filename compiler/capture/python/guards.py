"""Guards: checks, made on every call, that what a trace has read is still as it was."""

import itertools
import operator
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch_like import _torch
from poptorch_like.compiler.capture.python import pytree
from poptorch_like.compiler.capture.python.sources import (
    MISSING,
    Contents,
    Source,
    Variable,
    has_same_items,
    is_same,
    is_tracers,
    namespace_of,
)
from poptorch_like.options.errors import Error


class Guard:
    """A check of one source. It expects what the source holds when the guard is made."""

    table: dict[Any, Any] | None = None
    """If it is set, the guard can only fail after a write to this dict."""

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
        self._of_empty: list[Guard] = []
        self._versioned: list[Guard] = []
        self._values: list[ValueGuard] = []
        self._checks: list[Callable[[], bool]] = []
        for guard in self._all:
            if isinstance(guard, ContentsGuard) and not guard.items:
                self._of_empty.append(guard)
            elif guard.table is not None:
                self._versioned.append(guard)
            elif isinstance(guard, ValueGuard):
                self._values.append(guard)
            else:
                self._checks.append(guard.holds)
        self._empty = [guard.source.owner for guard in self._of_empty]
        self._tables: list[Any] = [guard.table for guard in self._versioned]
        self._versions: list[int] = [-1] * len(self._tables)
        self._readers = [guard.source.reader() for guard in self._values]
        self._expected = [guard.value for guard in self._values]

    def __iter__(self) -> Iterator[Guard]:
        return iter(self._all)

    def holds(self) -> bool:
        versions = [*map(_torch.dict_version, self._tables)]
        if versions != self._versions:
            written = itertools.compress(
                self._versioned, map(operator.ne, versions, self._versions)
            )
            if not all(guard.holds() for guard in written):
                return False
            self._versions = versions
        if not all(map(operator.is_, map(operator.call, self._readers), self._expected)):
            if not all(guard.holds() for guard in self._values):
                return False
            self._expected = [*map(operator.call, self._readers)]
        if any(self._empty) and not all(guard.holds() for guard in self._of_empty):
            return False
        return all(map(operator.call, self._checks))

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
        # An `OrderedDict` can change its order without a new version.
        if isinstance(container, dict) and not hasattr(container, "move_to_end"):
            self.table = container

    def holds(self) -> bool:
        container, items = self.source.owner, self.items
        if len(container) != len(items):
            return False
        if type(items) is list and all(map(operator.is_, container, items)):
            return True
        return has_same_items(self.source.read(), items)


class GlobalHooksGuard(ContentsGuard):
    """Holds while torch has the same hooks for all modules, but for those of a running trace."""

    def holds(self) -> bool:
        present = self.source.read().items()
        own = {k: hook for k, hook in present if not is_tracers(getattr(hook, "__self__", None))}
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
        self._bytes = bytearray(bytes_of(tensor))

    def accepts(self, tensor: Tensor) -> bool:
        return super().accepts(tensor) and self._bytes == bytes_of(tensor)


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
        return spec == self._spec and all(map(operator.call, self._checks, tensors))


class GradientHooksGuard(Guard):
    """Holds while the weights have the same hooks on their gradients."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__(Source("a hook on a parameter", self))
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


def tensor_signature(tensor: Tensor) -> tuple[Any, ...]:
    """All that a trace can learn of a tensor without its elements."""
    with _torch.no_function_modes():
        return tensor.dtype, tensor.shape, tensor.layout, tensor.device


def bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided((len(flat),), (1,)).view(torch.uint8).numpy().data
