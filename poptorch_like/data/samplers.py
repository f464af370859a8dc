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


def private_generator() -> torch.Generator:
    """It goes on as torch's own would. A thread that shared that one would race the program."""
    generator = torch.Generator().set_state(torch.get_rng_state())
    _draw_seed(torch.default_generator)  # Or the next loader would shuffle alike.
    return generator


def _draw_seed(generator: torch.Generator) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


class PrivateShuffle(torch.utils.data.RandomSampler):
    """torch's shuffle, with each epoch's seed drawn from `seeds` and not from torch's generator."""

    def __init__(self, dataset: Sized, seeds: torch.Generator) -> None:
        super().__init__(dataset)
        self._seeds = seeds

    def __iter__(self) -> Iterator[int]:
        self.generator = torch.Generator().manual_seed(_draw_seed(self._seeds))
        yield from super().__iter__()


class ProcessShare(torch.utils.data.Sampler[int]):
    """One process's run of the samples, or with a `seed`, of a permutation that all agree on.

    With a `batch` size, every process gets the same number of whole batches.
    """

    def __init__(
        self, samples: int, process: int, processes: int, batch: int | None, seed: int | None
    ) -> None:
        self._samples = samples
        self._left_over = samples % (batch * processes) if batch else 0
        count, extra = divmod(samples - self._left_over, processes)
        self._start = process * count + min(process, extra)
        self._count = count + (process < extra)
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)
        self._shifts = False

    def __iter__(self) -> Iterator[int]:
        if self._generator is None:
            yield from range(self._start, self._start + self._count)
            return
        start = self._start + self._shifts * self._left_over
        self._shifts = not self._shifts
        order = torch.randperm(self._samples, generator=self._generator)
        yield from order[start : start + self._count].tolist()

    def __len__(self) -> int:
        return self._count
