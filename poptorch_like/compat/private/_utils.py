"""What PopTorch Geometric's collaters import."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def combine_batch_tensors_gen(tensors: Sequence[Sequence[Tensor]]) -> Iterator[Tensor]:
    """Given each batch's tensors, the first of all batches concatenated, then the second, ..."""
    return map(torch.cat, zip(*tensors, strict=True))
