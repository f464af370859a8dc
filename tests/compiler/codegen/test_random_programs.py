import os

import pytest
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.compiler.codegen.random_programs import random_program

SEEDS = range(int(os.environ.get("POPTORCH_TEST_PROGRAMS", 40)))
# A chain of twenty float32 operations, summed in another order than torch's.
CLOSE = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": True}


@pytest.mark.parametrize("seed", SEEDS)
def test_fused_unfused_and_eager_agree(seed, monkeypatch):
    function, inputs = random_program(seed)
    expected = function(*inputs)
    assert_close(poptorch.inferenceModel(function)(*inputs), expected, **CLOSE)
    monkeypatch.setenv("POPTORCH_FUSION", "never")
    assert_close(poptorch.inferenceModel(function)(*inputs), expected, **CLOSE)
