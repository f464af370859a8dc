"""Keeps a loader's thread off torch's generator while a trace uses it.

A trace seeds the generator and numbers its random ops from it. A draw from another thread would
give a checkpointed dropout another mask in the backward pass than in the forward one.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

_FETCH_TIMEOUT = 10.0
"""Seconds after which a fetch is taken to be waiting for its source, and no longer drawing."""

_changed = threading.Condition()
_fetches: dict[int, float] = {}
_tracers: list[int] = []


@contextlib.contextmanager
def fetching() -> Iterator[None]:
    """Wait for a trace to end, and hold the next one back. Fetches may overlap each other."""
    with _changed:
        _changed.wait_for(lambda: not _tracers)
        _fetches[threading.get_ident()] = time.monotonic() + _FETCH_TIMEOUT
    try:
        yield
    finally:
        with _changed:
            del _fetches[threading.get_ident()]
            _changed.notify_all()


@contextlib.contextmanager
def no_fetching() -> Iterator[None]:
    """Wait for other threads' fetches to end, and hold new ones back."""
    own = threading.get_ident()

    def seconds_left() -> float:
        ends = (end for thread, end in _fetches.items() if thread != own)
        return max(ends, default=0.0) - time.monotonic()

    with _changed:
        while (left := seconds_left()) > 0:
            _changed.wait(left)
        _tracers.append(own)
    try:
        yield
    finally:
        with _changed:
            _tracers.remove(own)
            _changed.notify_all()
