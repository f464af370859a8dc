"""Tracepoints in host code, written at exit as a Chrome trace.

`PVTI_OPTIONS='{"enable": "true", "directory": "traces"}'` turns them on.
"""

import atexit
import contextlib
import functools
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from poptorch_like.options.debugging import is_on, json_variable

T = TypeVar("T")


@functools.cache
def _events_for(folder: Path) -> list[dict[str, Any]]:
    events: list[dict[str, Any]] = []

    @atexit.register
    def write() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        trace = json.dumps({"traceEvents": events})
        (folder / f"tracepoints-{os.getpid()}.json").write_text(trace)

    return events


class Channel:
    """A named group of tracepoints. They do nothing unless tracing is on when it is made."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.is_enabled = True
        options = json_variable("PVTI_OPTIONS")
        folder = Path(options.get("directory", ".")).absolute()
        self._events = _events_for(folder) if is_on(options.get("enable")) else None

    @contextlib.contextmanager
    def tracepoint(self, name: str) -> Iterator[None]:
        """Record the time spent inside the `with` block."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.record(name, "X", ts=1e6 * start, dur=1e6 * (time.perf_counter() - start))

    def record(self, name: str, phase: str, **fields: Any) -> None:
        """Add an event of the Chrome trace format. Its time is now, unless `fields` has `ts`."""
        if self._events is not None and self.is_enabled:
            label = {"name": f"{self._name}.{name}", "cat": self._name, "ph": phase}
            where = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self._events.append(label | where | {"ts": 1e6 * time.perf_counter()} | fields)

    def instrument(self, obj: T, *methods: str) -> T:
        """Put a tracepoint around each of these methods of `obj`, and return `obj`."""
        if self._events is not None:
            for name in methods:
                setattr(obj, name, self.tracepoint(name)(getattr(obj, name)))
        return obj
