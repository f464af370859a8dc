import copy
import os

import pytest
import torch
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.compiler.codegen.random_programs import RandomModel, random_program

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


def _assert_trains_as_eager(seed, length):
    """A whole step: two micro-batches, clipping by the norm of all gradients, and momentum."""
    torch.manual_seed(seed)
    model, options = RandomModel(seed, length), poptorch.Options()
    options.Training.gradientAccumulation(2)
    reference, batch = copy.deepcopy(model), torch.cat([model.input, model.input.flip(-1)])
    ours = poptorch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9, max_grad_norm=0.1)
    theirs = torch.optim.SGD(reference.parameters(), lr=0.5, momentum=0.9)
    trainer = poptorch.trainingModel(model, options, ours)
    for _ in range(2):
        theirs.zero_grad()
        losses = [reference(x) for x in batch.chunk(2)]
        (sum(losses) / 2).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        theirs.step()
        assert_close(trainer(batch), losses[-1])
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("seed", range(2))
def test_a_random_model_trains_as_eager(seed):
    _assert_trains_as_eager(seed, 40)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 5])
def test_a_random_model_of_thousands_of_nodes_trains_as_eager(seed):
    _assert_trains_as_eager(seed, 600)
