"""Which samples go into a batch, and which to this process."""

import itertools
from collections.abc import Iterable, Iterator, Sized

import torch


class CombinedBatches:
    """Joins `count` of a batch sampler's micro-batches into each batch."""

    def __init__(self, sampler: Iterable[list[int]], count: int, drop_last: bool) -> None:
        self.sampler, self._count, self._drop_last = sampler, count, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self.sampler)
        while group := list(itertools.islice(batches, self._count)):
            if len(group) == self._count or not self._drop_last:
                yield [index for batch in group for index in batch]

    def __len__(self) -> int:
        whole, rest = divmod(len(self.sampler), self._count)  # type: ignore[arg-type]
        return whole + bool(rest and not self._drop_last)


class ProcessShare(torch.utils.data.Sampler[int]):
    """One process's run of the samples, or with a `seed`, of a permutation that all agree on.

    With a `batch` size, every process gets the same number of whole batches.
    """

    def __init__(
        self, dataset: Sized, process: int, processes: int, batch: int | None, seed: int | None
    ) -> None:
        self._dataset, self._process, self._processes = dataset, process, processes
        self._batch = batch
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)
        self._shifts = False
        """As in PopTorch, every second epoch drops the first samples instead of the last."""

    def __iter__(self) -> Iterator[int]:
        share = self._share()
        if self._generator is None:
            yield from share
            return
        start = share.start + self._shifts * self._left_over()
        self._shifts = not self._shifts
        order = torch.randperm(len(self._dataset), generator=self._generator)
        yield from order[start : start + len(share)].tolist()

    def __len__(self) -> int:
        return len(self._share())

    def _left_over(self) -> int:
        return len(self._dataset) % (self._batch * self._processes) if self._batch else 0

    def _share(self) -> range:
        count, extra = divmod(len(self._dataset) - self._left_over(), self._processes)
        start = self._process * count + min(self._process, extra)
        return range(start, start + count + (self._process < extra))
