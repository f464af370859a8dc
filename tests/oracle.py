"""Comparisons with eager PyTorch, which is the oracle."""

import copy

import torch
from torch.testing import assert_close

import poptorch_like as poptorch


class Loss(torch.nn.Module):
    """`net`, then `criterion` against the last argument. Returns the scores and the loss."""

    def __init__(self, net, criterion=torch.nn.functional.mse_loss):
        super().__init__()
        self.net, self.criterion = net, criterion

    def forward(self, *inputs):
        scores = self.net(*inputs[:-1])
        return scores, self.criterion(scores, inputs[-1])


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def eager_step(model, optimizer, *batch):
    """One step of a model whose last output is its loss."""
    optimizer.zero_grad()
    result = model(*batch)
    (result[-1] if isinstance(result, tuple) else result).backward()
    optimizer.step()
    return result


def assert_infers_as_eager(model, *inputs, **tolerances):
    assert_close(poptorch.inferenceModel(model)(*inputs), model(*inputs), **tolerances)


def assert_trains_as_eager(model, batches, make_optimizer=sgd, options=None, **tolerances):
    """Outputs at every step, then weights and buffers, equal those of an eager loop."""
    reference = copy.deepcopy(model)
    optimizer = make_optimizer(reference.parameters())
    trainer = poptorch.trainingModel(model, options, make_optimizer(model.parameters()))
    for batch in batches:
        assert_close(trainer(*batch), eager_step(reference, optimizer, *batch), **tolerances)
    assert_close(model.state_dict(), reference.state_dict(), **tolerances)
    return trainer
