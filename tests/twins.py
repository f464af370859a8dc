"""Comparisons with an eager twin, for models whose tensors a deep copy would separate."""

import torch
from torch import nn
from torch.testing import assert_close

import poptorch_like as poptorch
from tests.oracle import eager_step, sgd


class Holder(nn.Module):
    """Computes `body(self, *inputs)`. Of its parts, the plain tensors are buffers."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)

    def forward(self, *inputs):
        return self.body(self, *inputs)


def follows_eager(make, *calls, training=False):
    """Compare two models from `make`. Each of `calls` gives the arguments for a model."""
    model, twin = make(), make()
    if training:
        executor = poptorch.trainingModel(model, optimizer=sgd(model.parameters()))
        optimizer = sgd(twin.parameters())
    else:
        executor = poptorch.inferenceModel(model)
    for call in calls:
        ours, theirs = call(model), call(twin)
        expected = eager_step(twin, optimizer, *theirs) if training else twin(*theirs)
        assert_close(executor(*ours), expected)
        if not training:
            assert_close(ours, theirs)
    assert_close(model.state_dict(), twin.state_dict())
