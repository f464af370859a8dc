"""Dropout in place, which eager's autograd refuses after some activations."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch


class Net(nn.Module):
    def __init__(self, activation, dropout):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.activation, self.dropout = nn.Linear(4, 8), activation, dropout

    def forward(self, x):
        hidden = self.activation(self.layer(x))
        view = hidden[0]
        dropped = self.dropout(hidden)
        seen = view if self.dropout.inplace else dropped[0]
        return seen, poptorch.identity_loss(dropped.square(), "sum")


@pytest.mark.parametrize(
    ("activation", "dropout", "shape"),
    [
        (nn.ReLU(), nn.Dropout, (2, 4)),
        (nn.ReLU(inplace=True), nn.Dropout, (2, 4)),
        (nn.ReLU(inplace=True), nn.Dropout, (2, 3, 4)),
        (nn.Tanh(), nn.Dropout1d, (2, 3, 4)),
    ],
    ids=["relu", "relu-in-place", "relu-in-a-view", "tanh"],
)
def test_it_trains_as_dropout_that_makes_a_copy(activation, dropout, shape):
    nets = [Net(activation, dropout(0.5, inplace)) for inplace in (False, True)]
    x = torch.randn(shape)
    copied, in_place = (
        poptorch.trainingModel(n, poptorch.Options().randomSeed(1))(x) for n in nets
    )
    assert_close(in_place, copied)
    assert_close(nets[1].state_dict(), nets[0].state_dict())
