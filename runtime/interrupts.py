"""Holds Ctrl-C back while Python writes an update, which cannot be undone once it has begun."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class DeferredInterrupt:
    """Inside, a first Ctrl-C waits for `deliver` or the end. A second one acts at once."""

    def __init__(self) -> None:
        self._handler: Any = None
        """The program's own, while ours is in its place."""
        self._is_pending = False

    def __enter__(self) -> Self:
        # Only the main thread is ever interrupted, and only by a handler written in Python.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and callable(handler := signal.getsignal(signal.SIGINT)):
            self._handler = handler
            signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._handler:
            signal.signal(signal.SIGINT, self._handler)
            try:
                self.deliver()
            finally:
                self._handler = None

    def deliver(self) -> None:
        """Act on a Ctrl-C that has been waiting. The update must be whole."""
        if self._is_pending:
            self._is_pending = False
            self._handler(signal.SIGINT, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._is_pending = not self._is_pending
        if not self._is_pending:
            self._handler(number, frame)
