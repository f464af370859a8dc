"""Loads the batches of an epoch in a thread, ahead of the loop that takes them."""

import collections
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from poptorch_like.compiler.capture.tracer.rng_lock import fetching
from poptorch_like.options.errors import Error

_STOP_SECONDS = 2.0


class Prefetcher:
    """Serves one epoch at a time, and loads nothing of an epoch before its loop begins.

    Until then the program may still change the dataset or the sampler, as `set_epoch` does.
    """

    _stop: "weakref.finalize[Any, Any]"
    """Ends the latest epoch's thread once nobody holds the prefetcher."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._queue: _Queue | None = None

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """A copy has no epoch, since a thread cannot be copied."""
        return type(self), (self._depth,)

    @property
    def is_running(self) -> bool:
        return self._queue is not None and not self._queue.is_stopped

    def begin(self, source: Iterable[Any]) -> Iterator[Any]:
        """Start an epoch of `source`. One that is midway is given up."""
        if self._queue:
            # Persistent workers have one iterator, which the old thread must have left.
            self._queue.stop(None)
            self._stop.detach()
        # The caller fetches the first batch, so the shuffle draws its seed when torch's would.
        batches = iter(source)
        self._queue = _Queue(batches, next(batches, _End()), self._depth)
        self._stop = weakref.finalize(self, self._queue.stop, _STOP_SECONDS)
        return self.rest()

    def rest(self) -> Iterator[Any]:
        """The batches that are left of the latest epoch."""
        assert self._queue is not None
        return self._drain(self._queue)

    def stop(self) -> None:
        if self._queue:
            self._queue.stop(_STOP_SECONDS)

    def _drain(self, queue: "_Queue") -> Iterator[Any]:
        """As a method, this keeps the prefetcher alive for as long as the loop runs."""
        while not isinstance(batch := queue.take(), _End):
            yield batch
        queue.stop(_STOP_SECONDS)
        if batch.error:
            raise batch.error


class _End(NamedTuple):
    """Follows an epoch's last batch in the queue, or the last one before an `error`."""

    error: BaseException | None = None


class _Queue:
    """A bounded queue, and the thread that fills it with `first` and then the other `batches`."""

    def __init__(self, batches: Iterator[Any], first: Any, depth: int) -> None:
        self._batches, self._depth = batches, depth
        self._items = collections.deque([first])
        self._changed = threading.Condition()
        self.is_stopped = False
        # A daemon, so that a source that never answers cannot keep the process from exiting.
        self._thread = threading.Thread(target=self._load, name="poptorch-loader", daemon=True)
        self._thread.start()

    def take(self) -> Any:
        """The next batch, or an `_End`."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self.is_stopped)
            if self.is_stopped:
                raise Error(
                    "This loop's epoch was ended by terminate(), or by another loop over the same "
                    "loader.",
                    fix="An asynchronous loader serves one loop at a time: make one for each.",
                )
            self._changed.notify_all()
            return self._items.popleft()

    def stop(self, timeout: float | None) -> None:
        """Wait at most `timeout` seconds for the batch that is being fetched."""
        with self._changed:
            self.is_stopped = True
            self._items.clear()
            self._changed.notify_all()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _load(self) -> None:
        try:
            while self._has_room():
                with fetching():
                    self._put(next(self._batches))
        except StopIteration:
            self._put(_End())
        except BaseException as error:
            self._put(_End(error))
        finally:
            self._batches = iter(())  # Releases a loader's worker processes.

    def _has_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: len(self._items) < self._depth or self.is_stopped)
            return not self.is_stopped

    def _put(self, item: Any) -> None:
        with self._changed:
            if not self.is_stopped:
                self._items.append(item)
                self._changed.notify_all()
