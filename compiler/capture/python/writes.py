"""What `forward` does to Python's state, in a form that each call can do again without a trace."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from poptorch_like.compiler.capture.python.pytree import TENSOR, TreeSpec
from poptorch_like.compiler.capture.python.sources import Source
from poptorch_like.compiler.capture.python.state import Path
from poptorch_like.ops.ir.size import value_of


class Computed(NamedTuple):
    """What one call gives its writes."""

    tensors: Sequence[Tensor]
    """Those that the programs compute."""
    variables: Sequence[int] = ()
    """The values of the variables in symbolic sizes."""


class Stored(NamedTuple):
    """A value that `forward` has stored."""

    spec: TreeSpec
    tensors: Sequence[Tensor | int]
    """Each is a real tensor, or the index of one that the programs compute."""

    def build(self, computed: Computed) -> Any:
        spec = self.spec
        tensors = [computed.tensors[x] if isinstance(x, int) else x for x in self.tensors]
        if spec is TENSOR:
            return tensors[0]
        if computed.variables:
            spec = spec.map_integers(lambda size: value_of(size, computed.variables))
        return spec.build(iter(tensors))


class Evaluated(NamedTuple):
    """A number that `forward` has computed from symbols, and stored."""

    evaluate: Callable[[], Any]
    tensors: Sequence[Tensor | int] = ()

    def build(self, computed: Computed) -> Any:
        return self.evaluate()


@dataclasses.dataclass(frozen=True)
class Write:
    source: Source
    path: Path | None
    """Set if the source belongs to the arguments, which are other objects on each call."""

    def apply(self, source: Source, computed: Computed, undo: ExitStack | None) -> None:
        before = source.read()
        if undo:
            undo.callback(source.write, before)
        source.write(self.new_value(before, computed))

    def new_value(self, before: Any, computed: Computed) -> Any:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Assign(Write):
    value: Stored | Evaluated

    def new_value(self, before: Any, computed: Computed) -> Any:
        return self.value.build(computed)


@dataclasses.dataclass(frozen=True)
class Increment(Write):
    """Counts up an integer that nothing else reads."""

    step: int

    def new_value(self, before: Any, computed: Computed) -> Any:
        return before + self.step


@dataclasses.dataclass(frozen=True)
class Append(Write):
    """Extends a list that nothing else reads."""

    items: Stored | Evaluated

    def apply(self, source: Source, computed: Computed, undo: ExitStack | None) -> None:
        log = source.owner
        for item in self.items.build(computed):
            if undo:
                if len(log) == getattr(log, "maxlen", None):  # A full deque drops its first item.
                    undo.callback(log.appendleft, log[0])
                undo.callback(log.pop)
            log.append(item)


@dataclasses.dataclass(frozen=True)
class Refill(Write):
    """Gives a container new contents."""

    items: Mapping[Any, Any]
    """By key or index: a new value, or the key or index that the item had before."""

    def new_value(self, before: Any, computed: Computed) -> Any:
        items = {
            key: item.build(computed) if isinstance(item, Stored | Evaluated) else before[item]
            for key, item in self.items.items()
        }
        return items if isinstance(before, dict) else list(items.values())


def apply_to_state(writes: Sequence[Write], tensors: Sequence[Tensor], undo: ExitStack) -> None:
    for write in writes:
        write.apply(write.source, Computed(tensors), undo)


def apply_to_arguments(
    writes: Sequence[Write], computed: Computed, arguments: Mapping[str, Any]
) -> None:
    sources = []
    for write in writes:
        owner, source = arguments, write.source
        for step in write.path or ():
            owner = step(owner)
        sources.append(type(source)(source.name, owner, source.key))
    for write, source in zip(writes, sources, strict=True):
        write.apply(source, computed, None)
