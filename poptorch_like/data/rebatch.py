"""Regroups a source's batches into batches of another size."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from poptorch_like.compiler.capture.python import pytree
from poptorch_like.options.errors import Error


class Rebatched:
    """The batches of `source`, with `size` rows each. A size of None leaves them as they are."""

    def __init__(self, source: Any, size: int | None, drop_last: bool) -> None:
        self._source, self._size, self._drop_last = source, size, drop_last
        self._source_rows = 0
        """The rows in the source's first batch, once one has been seen."""

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._source)
        if getattr(self._source, "batch_sampler", None) is None:
            # A source that does not collate may write its next batch into the same tensors.
            batches = map(_copied, batches)
        return batches if self._size is None else self._regrouped(batches, self._size)

    def __len__(self) -> int:
        source = self._source
        if self._size is None:
            return len(source)
        if has_short_batch(source):
            streams = isinstance(source.dataset, torch.utils.data.IterableDataset)
            rows = len(source.dataset if streams else source.sampler)
        elif isinstance(source, list | tuple):
            rows = sum(map(_batch_rows, source))
        else:
            rows = len(source) * self._rows_per_batch()
        whole, rest = divmod(rows, self._size)
        return whole + bool(rest and not self._drop_last)

    def _rows_per_batch(self) -> int:
        if isinstance(self._source, torch.utils.data.DataLoader) and self._source.batch_size:
            return self._source.batch_size
        if not self._source_rows and len(self._source):
            self._source_rows = _batch_rows(next(iter(self._source)))
        return self._source_rows

    def _regrouped(self, batches: Iterator[Any], size: int) -> Iterator[Any]:
        held: list[list[Tensor]] = []
        count, form, self._source_rows = 0, None, 0
        for batch in batches:
            tensors: list[Tensor] = []
            structure, rows = pytree.flatten(batch, tensors), _rows(tensors)
            self._source_rows = self._source_rows or rows
            if rows == size and not count:
                yield batch
                continue
            if _has_constants(structure) or structure != (form or structure):
                raise Error(
                    "Only batches of tensors, in one structure, can be rebatched.",
                    fix="Leave strings and other objects out of the samples, or use Sync mode.",
                )
            form, count = structure, count + rows
            held.append(tensors)
            while count >= size:
                joined = _joined(held)
                yield form.build(tensor[:size] for tensor in joined)
                count -= size
                held = [[tensor[size:] for tensor in joined]] if count else []
        if form and count and not self._drop_last:
            yield form.build(iter(_joined(held)))


def has_short_batch(source: Any) -> bool:
    """Whether `source` is a loader that keeps its last, short batch."""
    is_loader = isinstance(source, torch.utils.data.DataLoader)
    return is_loader and source.batch_size is not None and not source.drop_last


def _batch_rows(batch: Any) -> int:
    tensors: list[Tensor] = []
    pytree.flatten(batch, tensors)
    return _rows(tensors)


def _copied(batch: Any) -> Any:
    tensors: list[Tensor] = []
    structure = pytree.flatten(list(batch) if type(batch) is tuple else batch, tensors)
    return structure.build(tensor.clone() for tensor in tensors)


def _rows(tensors: list[Tensor]) -> int:
    counts = {tensor.shape[:1] for tensor in tensors}
    if len(counts) != 1 or () in counts:
        shapes = [list(tensor.shape) for tensor in tensors]
        raise Error(
            f"To be rebatched, a batch's tensors must share their first dimension: got {shapes}.",
            fix="Put the batch dimension first, or use Sync mode.",
        )
    return len(tensors[0])


def _has_constants(structure: pytree.TreeSpec) -> bool:
    is_constant = structure.form == "constant" and structure.kind is not type(None)
    return is_constant or any(map(_has_constants, structure.children))


def _joined(held: list[list[Tensor]]) -> list[Tensor]:
    return held[0] if len(held) == 1 else [torch.cat(parts) for parts in zip(*held, strict=True)]
