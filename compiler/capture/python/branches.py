"""Refuses a branch of `cond` that changes Python's state.

The Python code of both branches runs in the trace, so a change would happen whichever is taken.
That does no harm only where torch or Python would compute the value before any use of it anyway.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.distributions.utils import lazy_property

from poptorch_like import _torch
from poptorch_like.compiler.capture.python.monitor import Monitor, unmonitored
from poptorch_like.compiler.capture.python.parameters import Weights
from poptorch_like.compiler.capture.python.sources import (
    MISSING,
    Contents,
    GeneratorState,
    Source,
    Variable,
    is_same,
    items_of,
    namespace_of,
)
from poptorch_like.compiler.capture.python.state import PythonState, Record
from poptorch_like.ops.poptorch.arguments import misuse


def call_without_changes(body: Callable[[], list[Tensor]], weights: Weights) -> list[Tensor]:
    """`body()`. It has a walk of its own, since the objects that forward has made count too."""
    state = PythonState()
    unmonitored(state.add)(body, "body")
    with Monitor(state).running():
        results = body()
    if source := _harmful_change(state, weights):
        raise misuse(
            f"A branch of cond changes {source.name}. The Python code of both branches runs, so "
            "this would happen even when the branch is not taken.",
            "Return the value from the branches and store it after the cond, or keep it in a "
            "buffer whose shape stays the same. Fill a cache before the cond.",
        )
    return results


@unmonitored
def _harmful_change(state: PythonState, weights: Weights) -> Source | None:
    changes = (*state.changes(), *_replaced_buffers(state))
    harmful = (record.source for record in changes if not _is_harmless(record, weights))
    iterators = (source for source in state.incomparable if isinstance(source.owner, Iterator))
    return next(harmful, None) or next(iterators, None)


def _replaced_buffers(state: PythonState) -> Iterator[Record]:
    """`cond` selects between a buffer's two values, which it cannot if their shapes differ."""
    for _, registry in state.registries:
        prefix, table = registry.source.name, registry.source.owner
        for key, old in registry.before.items():
            new = table.get(key)
            if new is not old and (old is None or new is None or new.shape != old.shape):
                yield Record(Variable(prefix + key, table, key), old)


def _is_harmless(record: Record, weights: Weights) -> bool:
    source, before, now = record.source, record.before, record.source.read()
    # Later draws are just as random after a few more.
    if isinstance(source, GeneratorState) or _is_recomputed(source):
        return True

    def is_kept(old: Any, new: Any) -> bool:
        """`x += 1` writes in place, which `cond` undoes, and then assigns the traced `x`."""
        return is_same(new, old) or (isinstance(old, Tensor) and weights.to_fake(old) is new)

    if not isinstance(source, Contents):
        return is_kept(before, now) or (before is MISSING and _is_import(source, now))
    old, new = items_of(before), items_of(now)
    return old.keys() == new.keys() and all(is_kept(item, new[key]) for key, item in old.items())


def _is_import(source: Source, value: Any) -> bool:
    """Whether a module has gained a function, a class or a submodule, as by a lazy import."""
    is_global = isinstance(source, Variable) and "__spec__" in namespace_of(source.owner)
    return is_global and (inspect.isroutine(value) or isinstance(value, type | ModuleType))


def _is_recomputed(source: Source) -> bool:
    """Whether torch or Python computes this value itself, before any code uses it."""
    owner, key = source.owner, source.key
    if not isinstance(source, Variable):
        return owner is _torch.parametrization_cache()
    if isinstance(getattr(type(owner), key, None), functools.cached_property | lazy_property):
        return True
    return isinstance(owner, nn.Module) and key in _torch.recomputed_weights(owner)
