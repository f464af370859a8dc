"""`DataLoader`: batches of the size that one call of an executor takes."""

import copy
from collections.abc import Iterable, Sized
from typing import Any

import torch.utils.data
from torch.utils.data import BatchSampler, IterableDataset, default_collate

from poptorch_like.data.accessor import AsynchronousDataAccessor
from poptorch_like.data.rebatch import Rebatched
from poptorch_like.data.rows import TensorRows
from poptorch_like.data.samplers import CombinedBatches, ProcessShare
from poptorch_like.options import Options
from poptorch_like.options.enums import DataLoaderMode
from poptorch_like.options.errors import Error
from poptorch_like.options.group import checked, positive, require
from poptorch_like.options.log import logger

_PARTITION_YOURSELF = "partition the data yourself, and pass auto_distributed_partitioning=False"
_ASSIGNABLE = (
    *("collate_fn", "generator", "in_order", "num_workers"),
    *("pin_memory", "prefetch_factor", "timeout", "worker_init_fn"),
)
"""The attributes that torch lets a program change between epochs."""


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
        checked("DataLoader's mode", mode, DataLoaderMode)
        self._accessor: AsynchronousDataAccessor | None = None
        micro_batches = (
            options.device_iterations
            * options.Training.gradient_accumulation
            * options._input_replicas
        )
        is_partitioned = auto_distributed_partitioning and options.Distributed.numProcesses > 1
        self._combined = None
        if batch_sampler is not None:
            if batch_size != 1 or shuffle:
                raise Error("batch_sampler is mutually exclusive with batch_size and shuffle.")
            if is_partitioned:
                raise Error(
                    "batch_sampler is mutually exclusive with auto_distributed_partitioning.",
                    fix=f"With several processes, {_PARTITION_YOURSELF}.",
                )
            kwargs["batch_sampler"] = CombinedBatches(batch_sampler, micro_batches, drop_last)
        else:
            if batch_size is not None:
                self._combined = batch_size * micro_batches
            if is_partitioned:
                share = self._share_of(dataset, kwargs.get("sampler"), shuffle, drop_last)
                kwargs["sampler"], shuffle = share, False
            dropping = drop_last and batch_size is not None
            kwargs.update(batch_size=self._combined, shuffle=shuffle, drop_last=dropping)
        # Workers that persist keep their first copy of the dataset, so they must be asked for.
        kwargs.update(num_workers=num_workers, persistent_workers=bool(persistent_workers))
        super().__init__(dataset, **kwargs)
        options._mark_used()
        self._warn_about_batches()
        if mode != DataLoaderMode.Sync:
            asked = async_options or {}
            is_resized = asked.get("rebatched_size") is not None
            self._background = self._copy_with()
            """What the accessor's thread reads. It must not hold this loader, which owns it."""
            source = self._background_source(mode, rebatched_worker_size, is_resized)
            self._accessor = AsynchronousDataAccessor(source, **asked)

    def __iter__(self) -> Any:
        if self._accessor is not None:
            vars(self._background).update({name: getattr(self, name) for name in _ASSIGNABLE})
            return iter(self._accessor)
        is_plain = self.collate_fn is default_collate and self.batch_sampler is not None
        if not (is_plain and self.num_workers == 0 and TensorRows.fits(self.dataset)):
            return super().__iter__()
        by_index = self._copy_with(dataset=TensorRows(self.dataset), collate_fn=list)
        return super(DataLoader, by_index).__iter__()

    def __len__(self) -> int:
        return super().__len__() if self._accessor is None else len(self._accessor)

    def _copy_with(self, **changes: Any) -> "DataLoader":
        """A loader that shares the sampler and the generator. torch forbids these assignments."""
        copied = copy.copy(self)
        vars(copied).update(changes)
        return copied

    def _share_of(self, dataset: Any, sampler: Any, shuffle: bool, drop_last: bool) -> ProcessShare:
        options, group = self._options, self._options.Distributed
        for obstacle, is_met in {
            "an IterableDataset": isinstance(dataset, IterableDataset),
            "batch_size=None": self._combined is None,
            "a sampler": sampler is not None,
        }.items():
            require(not is_met, f"With several processes and {obstacle}, {_PARTITION_YOURSELF}")
        require(
            not shuffle or options.exists("random_seed"),
            "To shuffle with auto_distributed_partitioning, set the same Options.randomSeed in "
            "every process, so that their shares do not overlap",
        )
        batch = self._combined if drop_last else None
        seed = options.random_seed if shuffle else None
        return ProcessShare(dataset, group.processId, group.numProcesses, batch, seed)

    def _background_source(self, mode: DataLoaderMode, rows: int | None, is_resized: bool) -> Any:
        """The background loader, rebatched if `mode` or the workers' remainders call for it."""
        size, drop_last = self._combined, self.drop_last
        if mode == DataLoaderMode.AsyncRebatched:
            require(not is_resized, "AsyncRebatched takes no rebatched_size in async_options")
            require(
                rows is None or positive("rebatched_worker_size", rows) <= (size or 0),
                f"The rebatched_worker_size ({rows}) must be <= the combined batch size ({size})",
            )
        elif is_resized:
            return self._background
        rows = rows if mode == DataLoaderMode.AsyncRebatched and rows else size
        # Only the workers of a stream can each leave a remainder.
        has_remainders = isinstance(self.dataset, IterableDataset) and self.num_workers > 1
        keeps_them = mode == DataLoaderMode.AsyncRebatched or not drop_last
        if rows is None or (rows == size and not (has_remainders and keeps_them)):
            return Rebatched(self._background, None, drop_last)
        batches = BatchSampler(self.sampler, rows, drop_last=False)
        vars(self._background).update(batch_sampler=batches, batch_size=rows, drop_last=False)
        return Rebatched(self._background, size, drop_last)

    def _warn_about_batches(self) -> None:
        streams = isinstance(self.dataset, IterableDataset)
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
        if self._accessor is not None:
            self._accessor.terminate()
