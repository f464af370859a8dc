"""Repeats a call with as little Python as can be, for models that take microseconds.

A fast path may give up as long as it has changed no state. The executor then starts again the usual
way, which also reports what is wrong.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter, call
from time import perf_counter
from typing import Any

from torch import Tensor

from poptorch_like._torch import address, tensor_guard
from poptorch_like.compiler.capture.python.guards import Guards
from poptorch_like.compiler.capture.python.pytree import public_attributes
from poptorch_like.executor.arguments import shares_memory
from poptorch_like.executor.compilation import TracedCall
from poptorch_like.executor.state import LiveState, StateSnapshot
from poptorch_like.runtime.devices.transfer import contiguous_address

FastPath = Callable[[Sequence[Tensor]], list[Tensor] | None]
"""From a call's positional arguments to its outputs, or to None."""
_is_nested = attrgetter("is_nested")


def fast_path(
    traced: TracedCall, state: LiveState, snapshot: StateSnapshot, sample: Sequence[Any]
) -> FastPath | None:
    """For calls like the one that `traced` has just served on `sample`, if that was a plain one.

    It must be dropped when the executor's mode or its latest executable changes.
    """
    if not traced.is_plain or traced.entry.may_repeat or traced.python.compares_tensors:
        return None
    if not all(type(x) is Tensor and not public_attributes(x) for x in sample):
        return None
    direct = None if state.optimizer else _on_sessions(traced, state, snapshot, sample)
    return direct or _on_entry(traced, state, snapshot, sample)


def _on_entry(
    traced: TracedCall, state: LiveState, snapshot: StateSnapshot, sample: Sequence[Tensor]
) -> FastPath | None:
    """Spares a call the flattening of its arguments and the search for its trace."""
    if traced.shape.aliases or any(x.requires_grad for x in sample):
        return None
    entry, guards_hold = traced.entry, traced.python.guards.holds
    classes, are_alike = [Tensor] * len(sample), tensor_guard(sample)

    def run(args: Sequence[Tensor]) -> list[Tensor] | None:
        is_alike = (
            [*map(type, args)] == classes
            and not any(map(_is_nested, args))
            and are_alike(*args)
            and not (any(map(vars, args)) and any(map(public_attributes, args)))
            and state.snapshot() is snapshot
            and not shares_memory(args, snapshot.storages)
            and guards_hold()
        )
        return entry.run(state, snapshot, args) if is_alike else None

    return run if are_alike(*sample) else None


def _on_sessions(
    traced: TracedCall, state: LiveState, snapshot: StateSnapshot, sample: Sequence[Tensor]
) -> FastPath | None:
    """Inference that writes no state calls its sessions itself, and may give up at any point."""
    entry = traced.entry
    steps = entry.runner.fast_path_steps() if entry.runner and entry.is_plain else None
    if steps is None or not all(map(contiguous_address, sample)):
        return None
    feeders, runs, failed, collectors = steps
    feeds = [*enumerate(feeders)]
    weights = tuple(snapshot.weights.values())
    guards_hold = Guards([*state.model.guards(), *traced.python.guards]).holds
    classes, address_of = [Tensor] * len(sample), address
    addresses = [*map(address_of, weights)]
    are_alike = tensor_guard((*sample, *weights))

    def run(args: Sequence[Tensor]) -> list[Tensor] | None:
        if not (
            [*map(type, args)] == classes
            and not any(map(_is_nested, args))
            and are_alike(*args, *weights)
            and [*map(address_of, weights)] == addresses
            and not (any(map(vars, args)) and any(map(public_attributes, args)))
            and guards_hold()
        ):
            return None
        start = perf_counter()
        for i, feed in feeds:
            feed(address_of(args[i]))
        fed = perf_counter()
        try:
            for step in runs:
                step()
        except RuntimeError:
            return None
        if failed and failed():
            return None
        ran = perf_counter()
        outputs = [*map(call, collectors)]
        entry.times = (start, fed, ran, perf_counter())
        return outputs

    return run if are_alike(*sample, *weights) else None
