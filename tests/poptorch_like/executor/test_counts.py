"""A call that is traced or run again for a size that depends on data still acts only once."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.twins import Holder, follows_eager


@pytest.fixture(autouse=True)
def _unfused(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")


def first(count):
    return torch.arange(7) < count


def smoothed(m, x, mask):
    """Only lowering finds that the convolution needs the count as a number."""
    rows = x[mask]
    m.calls += 1
    if len(rows) > 4:
        m.long_calls += 1
    return functional.conv1d(rows[None, None], torch.ones(1, 1, 2)).sum() * m.calls


@pytest.mark.parametrize("iterations", [1, 2])
def test_a_count_that_lowering_fixes_leaves_python_state_as_in_eager(iterations):
    model, x = Holder(smoothed, calls=0, long_calls=0), torch.randn(7)
    twin = copy.deepcopy(model)
    scorer = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(iterations))
    for mask in map(first, (4, 5)):
        expected = torch.stack([twin(x, mask) for _ in range(iterations)]).squeeze()
        assert_close(scorer(x.repeat(iterations), mask.repeat(iterations)), expected)
        assert (model.calls, model.long_calls) == (twin.calls, twin.long_calls)
