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


def test_a_number_that_a_scatter_also_reads_is_not_taken_for_a_scalar_in_memory():
    def function(x, y, scalar, index):
        def body(counts, a, b):
            choices = torch.where(a > 0, 1.0, scalar), torch.where(b > 0, scalar, 1.0)
            return [counts.index_add(0, index, torch.ones(2, 512)), *(c.cumsum(0) for c in choices)]

        return poptorch.for_loop(3, body, [torch.zeros(512, 512), x, y])

    inputs = *torch.randn(2, 700, 500), torch.tensor(-3.0), torch.tensor([1, 3])
    assert_close(poptorch.inferenceModel(function)(*inputs), function(*inputs))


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
