"""`AsynchronousDataAccessor`: any iterable of batches, loaded while the step runs."""

from collections.abc import Iterable, Iterator
from typing import Any

from poptorch_like.data.prefetch import Prefetcher
from poptorch_like.data.rebatch import Rebatched, has_short_batch
from poptorch_like.options.enums import SharingStrategy
from poptorch_like.options.errors import Error
from poptorch_like.options.group import checked, positive, require


class AsynchronousDataAccessor:
    """Keeps up to `buffer_size` batches of `dataset` ready, in a thread. A `for` loop is an epoch.

    `rebatched_size` regroups the rows. The other arguments are hints: an epoch is loaded only once
    its loop has begun, so it sees every change to the dataset that was made before.
    """

    def __init__(
        self,
        dataset: Iterable[Any],
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy | str = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        checked("miss_sleep_time_in_ms", miss_sleep_time_in_ms, float, int)
        require(
            checked("sharing_strategy", sharing_strategy, SharingStrategy, str)
            in (*SharingStrategy, *SharingStrategy.__members__),
            f"sharing_strategy must be one of {', '.join(SharingStrategy.__members__)}, "
            f"got {sharing_strategy!r}",
        )
        self._source = _source_of(dataset, rebatched_size)
        self._prefetcher = Prefetcher(positive("buffer_size", buffer_size))
        if _is_empty(dataset):
            raise Error(
                "The dataset is empty: it has no batch.",
                fix="Check its length against the combined batch size, if drop_last is set.",
            )

    def __iter__(self) -> Iterator[Any]:
        """Start an epoch. One that is midway is given up."""
        return self._prefetcher.begin(self._source)

    def __next__(self) -> Any:
        return next(self._prefetcher.rest() if self._prefetcher.is_running else iter(self))

    def __len__(self) -> int:
        return len(self._source)

    def terminate(self) -> None:
        """Stop loading. A later loop starts it again."""
        self._prefetcher.stop()


def _is_empty(dataset: Any) -> bool:
    """A `Rebatched` comes from a `DataLoader`, which only warns: its dataset may yet be filled."""
    try:
        return not isinstance(dataset, Rebatched) and len(dataset) == 0
    except TypeError:  # A stream has no length.
        return False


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
