"""PopVision's trace instrumentation, on the channels of `poptorch.profiling`."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

from poptorch_like.profiling import Channel

T = TypeVar("T")

createTraceChannel = Channel


def enableTraceChannel(channel: Channel) -> None:
    channel.is_enabled = True


def disableTraceChannel(channel: Channel) -> None:
    channel.is_enabled = False


def checkTraceChannel(channel: Channel) -> bool:
    return channel.is_enabled


class Tracepoint(contextlib.ContextDecorator):
    """Records the time within a `with` block, or between `begin` and `end`."""

    def __init__(self, channel: Channel, label: str) -> None:
        self._channel, self._label = channel, label

    def __enter__(self) -> Self:
        self.begin(self._channel, self._label)
        return self

    def __exit__(self, *exception: object) -> None:
        self.end(self._channel, self._label)

    @staticmethod
    def begin(channel: Channel, label: str) -> None:
        channel.record(label, "B")

    @staticmethod
    def end(channel: Channel, label: str) -> None:
        channel.record(label, "E")

    @staticmethod
    def event(channel: Channel, label: str) -> None:
        """Record an instant."""
        channel.record(label, "i")


def instrument_fn(channel: Channel) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """A decorator that puts a tracepoint around a function."""
    return lambda function: channel.tracepoint(function.__name__)(function)


def instrument(obj: T, methods: Iterable[str], channel: Channel) -> T:
    """Put a tracepoint around each of these methods of `obj`, and return `obj`."""
    return channel.instrument(obj, *methods)


class Graph:
    """Numbers over time, which the trace has as counters."""

    def __init__(self, name: str, unit: str = "") -> None:
        self._channel, self._unit = Channel(name), unit

    def addSeries(self, name: str) -> "Series":
        return Series(self._channel, name, self._unit or "value")


class Series:
    """One line of a `Graph`."""

    def __init__(self, channel: Channel, name: str, unit: str) -> None:
        self._channel, self._name, self._unit = channel, name, unit

    def add(self, value: Any) -> None:
        self._channel.record(self._name, "C", args={self._unit: float(value)})
