"""`DataLoader`: batches of the size that one call of an executor takes."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch.utils.data

from poptorch_like.options import Options
from poptorch_like.options.enums import DataLoaderMode
from poptorch_like.options.errors import Error
from poptorch_like.options.group import checked
from poptorch_like.options.log import logger


class _CombinedBatches:
    """Joins `count` of a batch sampler's micro-batches into each batch."""

    def __init__(self, sampler: Iterable[list[int]], count: int, drop_last: bool) -> None:
        self._sampler, self._count, self._drop_last = sampler, count, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self._sampler)
        while group := list(itertools.islice(batches, self._count)):
            if len(group) == self._count or not self._drop_last:
                yield [index for batch in group for index in batch]

    def __len__(self) -> int:
        whole, rest = divmod(len(self._sampler), self._count)  # type: ignore[arg-type]
        return whole + bool(rest and not self._drop_last)


class DataLoader(torch.utils.data.DataLoader[Any]):
    """torch's loader, with `batch_size` counting one micro-batch and `drop_last` on by default."""

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[list[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = checked("DataLoader's first argument", options, Options)
        if mode != DataLoaderMode.Sync:
            raise Error(f"{mode!r} is not supported.", fix="Use DataLoaderMode.Sync.")
        pieces = (
            options.device_iterations
            * options.Training.gradient_accumulation
            * options.replication_factor
        )
        self._combined = None
        if batch_sampler is not None:
            if batch_size != 1 or shuffle:
                raise Error("batch_sampler is mutually exclusive with batch_size and shuffle.")
            kwargs["batch_sampler"] = _CombinedBatches(batch_sampler, pieces, drop_last)
        else:
            if batch_size is not None:
                self._combined = batch_size * pieces
            dropping = drop_last and batch_size is not None
            kwargs.update(batch_size=self._combined, shuffle=shuffle, drop_last=dropping)
        persistent = num_workers > 0 if persistent_workers is None else persistent_workers
        super().__init__(dataset, num_workers=num_workers, persistent_workers=persistent, **kwargs)
        options._mark_used()
        self._warn_of_surprises()

    def _warn_of_surprises(self) -> None:
        streams = isinstance(self.dataset, torch.utils.data.IterableDataset)
        if streams and self.num_workers > 1 and self.worker_init_fn is None:
            logger.warning(
                "Each worker reads all of an IterableDataset, so num_workers > 1 can yield "
                "duplicates: split it by get_worker_info(), in __iter__ or a worker_init_fn."
            )
        source = self.dataset if streams else self.sampler
        if self._combined is None or not isinstance(source, Sized):
            return
        if self.drop_last and len(source) < self._combined:
            logger.warning(
                "The dataset has %d elements, fewer than the %d processed per step, and "
                "drop_last=True: there will be no batches.",
                len(source),
                self._combined,
            )
        elif not self.drop_last and len(source) % self._combined:
            logger.warning(
                "The number of elements in the dataset (%d) is not divisible by the number of "
                "elements processed per step (%d) and drop_last=False: the last batch is short.",
                len(source),
                self._combined,
            )

    @property
    def combinedBatchSize(self) -> int | None:
        """The rows in each batch: micro-batch x device iterations x accumulation x replicas."""
        return self._combined

    @property
    def options(self) -> Options:
        return self._options

    def terminate(self) -> None:
        """Stop loading ahead. In `Sync` mode there is nothing to stop."""
