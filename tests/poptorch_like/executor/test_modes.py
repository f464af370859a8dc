"""An executor follows the modes of its model, but for a switch that is meant for another."""

import pytest
import torch
from torch import nn

import poptorch_like as poptorch
from tests.models import Reads


class Probe(nn.Module):
    """Returns 1 in training mode, and 0 otherwise."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x * self.training + 0 * self.weight


def mode_of(executor):
    return all(executor(torch.ones(())) == 1 for _ in range(3))


WRAPPERS = {True: poptorch.trainingModel, False: poptorch.inferenceModel}


@pytest.mark.parametrize("training", WRAPPERS)
def test_a_submodule_is_followed_at_any_time(training):
    model = nn.Sequential(Probe()).train(training)
    executor = WRAPPERS[training](model)
    for mode in (training, not training, training):
        model[0].train(mode)
        assert mode_of(executor) == mode


@pytest.mark.parametrize("training", WRAPPERS)
def test_the_model_is_followed_into_the_executors_own_mode_and_no_further(training):
    model = nn.Sequential(Probe()).train(not training)
    executor = WRAPPERS[training](model)
    assert mode_of(executor) != training
    for mode in (training, not training):
        model.train(mode)
        assert mode_of(executor) == executor.training == training


@pytest.mark.parametrize("with_loss", [lambda net: net, nn.Sequential], ids=["same", "inside"])
def test_one_model_serves_two_wrappers_in_turn(with_loss, traces):
    net = nn.Sequential(Probe())
    trainer = poptorch.trainingModel(with_loss(net))
    scorer = poptorch.inferenceModel(net.eval())
    for mode in (False, True, False):
        net.train(mode)
        assert (mode_of(trainer), mode_of(scorer)) == (True, False)
    assert len(traces) == 2


def test_a_frozen_submodule_stays_so_while_the_model_is_scored():
    model = nn.Sequential(Probe())
    model[0].eval()
    trainer = poptorch.trainingModel(model)
    model.eval()
    assert not mode_of(trainer)
    model.train()
    assert mode_of(trainer)


def test_the_model_of_an_inference_executor_may_be_held():
    scorer = poptorch.inferenceModel(nn.Sequential(Probe()).eval())
    held = scorer.model
    for mode in (False, True, False):
        held.train(mode)
        assert mode_of(scorer) == mode


@pytest.mark.parametrize("holder", [lambda e: e, lambda e: e.model], ids=["executor", "its model"])
def test_an_attribute_may_be_set_through_the_executor(holder):
    model = Reads(lambda m: m.k, k=1)
    scorer = poptorch.inferenceModel(model)
    assert mode_of(scorer)
    holder(scorer).k = 2
    assert scorer(torch.ones(())) == model.k == 2
    model.k = 3
    assert holder(scorer).k == 3
