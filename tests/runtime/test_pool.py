"""All programs on the CPU take their activations from one pool."""

import gc
import sys

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.test_endurance import footprint


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_add_up_over_sizes_and_executors_and_is_given_back(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    executors = [poptorch.inferenceModel(lambda x: (x @ x.T)[:, 0]) for _ in range(3)]
    for n in (2, 3):
        assert_close(executors[0](torch.ones(n, 2)), torch.full([n], 2.0))
    before = footprint()[0]
    for n in range(3000, 5001, 250):
        for executor in executors:
            assert_close(executor(torch.ones(n, 2)), torch.full([n], 2.0))
    largest = 5000**2 * 4 / 2**20
    assert footprint()[0] - before < 1.3 * largest
    del executor, executors
    gc.collect()
    assert footprint()[0] - before < 0.3 * largest
