"""`AsynchronousDataAccessor`: any iterable of batches, loaded while the step runs."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from poptorch_like.data.prefetch import End, Prefetcher
from poptorch_like.data.rebatch import Rebatched, has_short_batch
from poptorch_like.options.enums import SharingStrategy
from poptorch_like.options.errors import Error
from poptorch_like.options.group import checked, positive, require

_STOP_SECONDS = 2.0


class AsynchronousDataAccessor:
    """Keeps up to `buffer_size` batches of `dataset` ready, in a thread. A `for` loop is an epoch.

    `load_indefinitely` goes on into the next epoch, and `early_preload` starts before the first
    loop. `rebatched_size` regroups the rows. The sleep time and the sharing strategy are hints.
    """

    def __init__(
        self,
        dataset: Iterable[Any],
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        checked("miss_sleep_time_in_ms", miss_sleep_time_in_ms, float, int)
        checked("sharing_strategy", sharing_strategy, SharingStrategy)
        self._source = _source_of(dataset, rebatched_size)
        self._depth, self._repeats = positive("buffer_size", buffer_size), load_indefinitely
        self._epoch: object = None
        """Tells the loop that is running from earlier ones."""
        self._is_midway = False
        try:
            batches = iter(self._source)
            first = next(batches, End())
        except Exception as error:
            raise Error(
                "The AsynchronousDataAccessor's worker thread failed to start: "
                f"{type(error).__name__}: {error}"
            ) from error
        if isinstance(first, End):
            raise Error(
                "The dataset is empty: it gave no batch.",
                fix="Check its length against the combined batch size, if drop_last is set.",
            )
        self._hire(batches, first)
        if early_preload:
            self._worker.start()

    def __iter__(self) -> Iterator[Any]:
        """Start an epoch. One that is midway is given up."""
        if not self._stop.alive or (self._is_midway and not self._worker.skip_epoch()):
            self._restart()
        self._epoch, self._is_midway = object(), False
        self._worker.start()
        return self._batches(self._epoch)

    def __next__(self) -> Any:
        if self._epoch is None:
            iter(self)
        return next(self._batches(self._epoch))

    def __len__(self) -> int:
        return len(self._source)

    def terminate(self) -> None:
        """Stop loading. A later loop starts it again."""
        self._epoch = None
        self._stop()

    def _hire(self, batches: Iterator[Any], first: Any) -> None:
        repeats = self._repeats and not isinstance(first, End)
        self._worker = Prefetcher(self._source, batches, first, self._depth, repeats)
        self._stop = weakref.finalize(self, self._worker.stop, _STOP_SECONDS)

    def _restart(self) -> None:
        # Persistent workers have one iterator, which the old thread must have left.
        self._worker.stop(None)
        self.terminate()
        batches = iter(self._source)
        self._hire(batches, next(batches, End()))

    def _batches(self, epoch: object) -> Iterator[Any]:
        while self._epoch is epoch:
            self._is_midway = True
            batch = self._worker.take()
            if not isinstance(batch, End):
                yield batch
                continue
            self._epoch, self._is_midway = None, False
            if batch.error or not self._worker.repeats:
                self.terminate()
            if batch.error:
                raise batch.error
            return
        raise Error(
            "This loop's epoch was ended by terminate(), or by another loop over the same loader.",
            fix="An asynchronous loader serves one loop at a time: make one for each.",
        )


def _source_of(dataset: Any, size: int | None) -> Rebatched:
    if (
        isinstance(dataset, AsynchronousDataAccessor)
        or getattr(dataset, "_accessor", None) is not None
    ):
        raise Error(
            "The loader is already asynchronous.",
            fix="Use it as it is, or give it mode=DataLoaderMode.Sync.",
        )
    if size is not None:
        require(checked("rebatched_size", size, int) > 1, "rebatched_size must be greater than 1")
        return Rebatched(dataset, size, drop_last=not has_short_batch(dataset))
    require(
        not has_short_batch(dataset),
        "A loader with drop_last=False needs rebatched_size: set it to the combined batch size",
    )
    return dataset if isinstance(dataset, Rebatched) else Rebatched(dataset, None, False)
