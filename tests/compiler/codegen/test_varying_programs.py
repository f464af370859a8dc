"""Random programs, compiled once with symbolic sizes and run at sizes that were not traced."""

import copy
import functools
import os

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.compiler.codegen.test_random_programs import CLOSE
from tests.compiler.codegen.varying_programs import SIZES, VaryingModel, varying_program
from tests.oracle import eager_step

SMALL_SIZES = ((2, 3), (1, 7), (0, 5), (3, 1), (4, 0))
"""These may compile again. A program that eager refuses at one of them is not run there."""


def seeds(quick):
    count = int(os.environ.get("POPTORCH_TEST_PROGRAMS", 40))
    return [pytest.param(i, marks=[pytest.mark.slow] * (i >= quick)) for i in range(count)]


def assert_follows_at_all_sizes(executor, eager, inputs, seed):
    for sizes in SIZES:
        batch = inputs(sizes)
        assert_close(executor(*batch), eager(*batch), **CLOSE)
    assert len(executor._traces.entries) == 1, executor.summary()
    for sizes in (*SMALL_SIZES[seed % 2 :: 2], SIZES[1]):
        batch = inputs(sizes)
        try:
            expected = eager(*batch)
        except (IndexError, RuntimeError, ZeroDivisionError):
            assert min(sizes) < 5
            continue
        assert_close(executor(*batch), expected, **CLOSE)


@pytest.mark.parametrize("seed", seeds(2))
def test_inference(seed, fusion):
    function, options, inputs = varying_program(seed)
    assert_follows_at_all_sizes(poptorch.inferenceModel(function, options), function, inputs, seed)


@pytest.mark.parametrize("seed", seeds(1))
def test_training(seed, fusion):
    model = VaryingModel(seed)
    reference = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, reference))
    trainer = poptorch.trainingModel(model, model.options(), ours)
    eager = functools.partial(eager_step, reference, theirs)
    assert_follows_at_all_sizes(trainer, eager, model.inputs, seed)
    assert_close(model.state_dict(), reference.state_dict(), **CLOSE)
