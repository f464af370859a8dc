"""Layers trained through the public API, against eager PyTorch."""

import random

import pytest
import torch
from torch import nn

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


def test_repeated_indices_lose_no_update():
    batches = [(torch.randint(3, (8192,)), torch.randn(8192, 64) + 9) for _ in range(5)]
    assert_trains_as_eager(Loss(nn.Embedding(3, 64)), batches, rtol=1e-4, atol=1e-5)
