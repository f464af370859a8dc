"""Statements that are alike share their code, and some call a routine."""

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch


def test_loop_nests_that_differ_in_a_number_or_in_a_repeated_operand_keep_their_own_code():
    def function(a, b, c):
        return [(x * y + k).sum(1) for x, y, k in ((a, b, 1), (b, c, 2), (c, c, 1), (c, a, 1))]

    inputs = torch.randn(3, 500, 300).unbind()
    assert_close(
        poptorch.inferenceModel(function)(*inputs), function(*inputs), rtol=1e-5, atol=1e-4
    )


@pytest.mark.parametrize("start", [0.0, -0.0, 1.0])
def test_a_large_scatter_starts_afresh_in_each_call(start):
    def function(index, rows, like):
        tables = (torch.full((len(like), 33), number) for number in (0.0, start))
        return [table.index_add(0, index, rows) for table in tables]

    scorer = poptorch.inferenceModel(function)
    for length in (10_001, 10_001, 12_345, 7, 20_000):
        inputs = torch.randint(length, (50,)), torch.ones(50, 33), torch.empty(length)
        for ours, theirs in zip(scorer(*inputs), function(*inputs), strict=True):
            assert torch.equal(ours.view(torch.int32), theirs.view(torch.int32))
