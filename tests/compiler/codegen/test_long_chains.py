"""Chains of operations that are too deep for one expression, and so are split."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss, assert_infers_as_eager, assert_trains_as_eager


@pytest.mark.parametrize("tail", range(2))
def test_a_chain_can_be_split_at_a_reshape(tail):
    """With one of the two tails, the limit on depth falls on a Reshape."""

    def chain(x):
        for _ in range(40):
            x = (x + 1).reshape(x.shape[::-1])
        return -x * 2 if tail else -x

    assert_infers_as_eager(chain, torch.randn(3, 5))


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(32, 64)

    def forward(self, x):
        state, out = None, x.new_zeros(8, x.shape[1], 64)
        for t in range(x.shape[1]):
            out[:, t] = state = self.cell(x[:, t], state)
        return out


@pytest.mark.slow
def test_a_long_recurrent_loop_that_fills_its_output():
    assert_trains_as_eager(Loss(Loop()), [(torch.randn(8, 100, 32), torch.randn(8, 100, 64))])


class ManyWeights(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = [(16, 16), (16,), (16, 16), (16,), (16, 1, 15), (32, 16, 1)] * 14
        self.weights = nn.ParameterList(torch.zeros(s) for s in shapes + [(4233, 16)] * 3)

    def forward(self, x):
        return poptorch.identity_loss(sum((w * x).sum() for w in self.weights), "sum")


def test_clipping_over_many_half_weights():
    reference, options = ManyWeights(), poptorch.Options()
    model = copy.deepcopy(reference).half()
    options.Training.gradientAccumulation(2)
    optimizer = poptorch.optim.Adam(
        model.parameters(), max_grad_norm=5, loss_scaling=16, accum_type=torch.half
    )
    poptorch.trainingModel(model, options, optimizer)(torch.ones(2, dtype=torch.half))
    reference(torch.ones(1)).backward()
    nn.utils.clip_grad_norm_(reference.parameters(), 5)
    torch.optim.Adam(reference.parameters()).step()
    assert_close(model.state_dict(), reference.half().state_dict(), rtol=2e-3, atol=0)


def test_a_softmax_after_many_forks_compiles(monkeypatch):
    """A search that takes each path to it would never end."""

    def model(x):
        for _ in range(60):
            x = x / 2 + x.sin()
        return x.softmax(-1)

    monkeypatch.setenv("POPTORCH_FUSION", "always")
    assert_infers_as_eager(model, torch.rand(2, 3, 4))
