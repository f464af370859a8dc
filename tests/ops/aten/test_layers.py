"""Layers trained through the public API, against eager PyTorch."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import Loss, assert_trains_as_eager
from tests.sweep.compare import Status
from tests.sweep.modules import MODULES, run_module


@pytest.mark.parametrize("name", random.Random(0).sample(sorted(MODULES), 30))
def test_a_seeded_part_of_module_db_trains(name):
    outcome = run_module(name, "train", limit=1)
    assert outcome.status == Status.PASS, outcome.detail


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    "options", [{"max_norm": 1.0}, {"sparse": True}, {"padding_idx": 1}], ids=str
)
def test_embedding_options(layer, options):
    model = Loss(layer(7, 3, **options))
    shape = (4, 2, 3) if layer is nn.Embedding else (4, 3)
    batches = [(torch.randint(7, (4, 2)), torch.randn(shape)) for _ in range(3)]
    assert_trains_as_eager(model, batches)


def test_a_bag_scales_gradients_by_frequency_as_an_embedding_does():
    """torch's own CPU kernel is no oracle here: it gives row 1 the count of row 0."""
    model = Loss(nn.EmbeddingBag(2, 1, mode="sum", scale_grad_by_freq=True), nn.L1Loss())
    nn.init.ones_(model.net.weight)
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))
    trainer(torch.tensor([[0, 0, 0, 1]]), torch.zeros(1, 1))
    assert_close(model.net.weight.detach(), torch.zeros(2, 1))


def test_repeated_indices_lose_no_update():
    batches = [(torch.randint(3, (8192,)), torch.randn(8192, 64) + 9) for _ in range(5)]
    assert_trains_as_eager(Loss(nn.Embedding(3, 64)), batches, rtol=1e-4, atol=1e-5)
