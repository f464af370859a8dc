"""The hand-written transpose, at each size where it changes its blocks."""

import math

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch

SIDES = (4, 5, 15, 16, 17, 40)
CASES = {
    "matrices": ((1, 0), [(rows, columns) for rows in SIDES for columns in SIDES]),
    "several strips": ((1, 0), [(n, side) for n in (128, 130, 143, 144, 275) for side in (5, 19)]),
    "filters": ((2, 1, 0), [(9, 40, 32), (2, 3, 17), (3, 47, 5), (49, 3, 64), (9, 300, 256)]),
}


@pytest.mark.parametrize(("order", "shapes"), CASES.values(), ids=list(CASES))
def test_each_element_goes_to_its_place(order, shapes):
    def permuted(tensors):
        return [x.permute(order).contiguous() for x in tensors]

    tensors = [torch.arange(float(math.prod(shape))).view(shape) for shape in shapes]
    assert_close(poptorch.inferenceModel(permuted)(tensors), permuted(tensors), rtol=0, atol=0)
