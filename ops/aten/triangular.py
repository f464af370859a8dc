"""Triangular systems, solved with a number of matmuls that grows with the log of their size."""

import torch
from torch import Tensor

from poptorch_like.ops.registry import aten, decomposes


def _inverse_of_lower(a: Tensor, unit: bool) -> Tensor:
    """Each round joins pairs of inverted blocks: below them lies -lower @ corner @ upper."""
    size = a.shape[-1]
    rows, columns = torch.arange(size)[:, None], torch.arange(size)
    inverse = torch.where(rows == columns, torch.ones_like(a) if unit else 1 / a, 0)
    for block in (2**level for level in range((size - 1).bit_length())):
        corners = (rows // block % 2 == 1) & (columns // block == rows // block - 1)
        inverse = torch.where(corners, -inverse @ a.where(corners, 0) @ inverse, inverse)
    return inverse


@decomposes(aten.linalg_solve_triangular.default)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    inverse = _inverse_of_lower(a.mT if upper else a, unitriangular)
    inverse = inverse.mT if upper else inverse
    return inverse @ b if left else b @ inverse
