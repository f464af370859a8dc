"""A thread that keeps a bounded queue of batches filled."""

import collections
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from poptorch_like.compiler.capture.tracer.rng_lock import fetching


class End(NamedTuple):
    """Follows an epoch's last batch in the queue, or the last one before an `error`."""

    error: BaseException | None = None


class Prefetcher:
    """Loads the rest of `batches` after `first`; then, if it `repeats`, `source` over and over."""

    def __init__(
        self, source: Iterable[Any], batches: Iterator[Any], first: Any, depth: int, repeats: bool
    ) -> None:
        self._source, self._batches, self._depth, self.repeats = source, batches, depth, repeats
        self._queue = collections.deque([first])
        self._changed = threading.Condition()
        self._stopped = False
        # A daemon, so that a source that never answers cannot keep the process from exiting.
        self._thread = threading.Thread(target=self._load, name="poptorch-loader", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def take(self) -> Any:
        """The next batch, or an `End`."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._stopped)
            self._changed.notify_all()
            return End() if self._stopped else self._queue.popleft()

    def skip_epoch(self) -> bool:
        """Drop the rest of the epoch if the next one is under way; else stop, and return False."""
        with self._changed:
            while self._queue and self.repeats:
                if isinstance(item := self._queue.popleft(), End) and item.error is None:
                    self._changed.notify_all()
                    return True
            self._stopped = True
            return False

    def stop(self, timeout: float | None) -> None:
        """Wait at most `timeout` seconds for the batch that is being fetched."""
        with self._changed:
            self._stopped = True
            self._queue.clear()
            self._changed.notify_all()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _load(self) -> None:
        try:
            while self._has_room():
                with fetching():
                    batch = next(self._batches, End())
                if not self._put(batch) or (isinstance(batch, End) and not self.repeats):
                    break
                if isinstance(batch, End):
                    with fetching():
                        self._batches = iter(self._source)
        except BaseException as error:
            self._put(End(error))
        finally:
            self._batches = iter(())  # Releases a loader's worker processes.

    def _has_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: len(self._queue) < self._depth or self._stopped)
            return not self._stopped

    def _put(self, item: Any) -> bool:
        with self._changed:
            if not self._stopped:
                self._queue.append(item)
                self._changed.notify_all()
            return not self._stopped
