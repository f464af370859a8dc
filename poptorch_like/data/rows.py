"""Fetches a batch of a `TensorDataset` by indexing, not sample by sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset


class TensorRows(Dataset[Any]):
    """Its `__getitems__` returns what the default collation would make of those samples."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @staticmethod
    def fits(dataset: Any) -> bool:
        """A subclass may fetch in its own way, so only torch's own classes qualify."""
        while type(dataset) is Subset:
            dataset = dataset.dataset
        return type(dataset) is TensorDataset and all(type(t) is Tensor for t in dataset.tensors)

    def __getitems__(self, indices: Sequence[int]) -> list[Tensor]:
        dataset = self._dataset
        while type(dataset) is Subset:
            indices = list(map(dataset.indices.__getitem__, indices))
            dataset = dataset.dataset
        rows = np.asarray(indices)
        return [_take(tensor, rows) for tensor in dataset.tensors]


def _take(tensor: Tensor, rows: np.ndarray) -> Tensor:
    """NumPy copies on this thread alone. torch's threads would go on spinning against the step."""
    if tensor.dtype == torch.bfloat16 and not tensor.requires_grad:
        return _take(tensor.view(torch.int16), rows).view(torch.bfloat16)
    try:
        array = tensor.numpy()
    except (TypeError, RuntimeError):
        return torch.stack([tensor[row] for row in rows.tolist()])
    return torch.from_numpy(np.ascontiguousarray(array[rows]))
