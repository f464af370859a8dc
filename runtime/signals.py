"""Holds back signals, such as Ctrl-C, while an exception from their handlers would do harm."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's signal handlers run on leaving. Only the main thread ever runs them."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    installed = {int(number): signal.getsignal(number) for number in signal.valid_signals()}
    handlers = {number: handler for number, handler in installed.items() if callable(handler)}
    received: dict[int, Any] = {}
    try:
        for number in handlers:
            signal.signal(number, received.__setitem__)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in received.items():
            handlers[number](number, frame)
