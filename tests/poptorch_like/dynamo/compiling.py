"""What the tests of the backend share."""

import contextlib
import copy
import re

import torch
from torch import nn
from torch.testing import assert_close


class Wrapped(nn.Module):
    """Dynamo skips the forward of torch's own modules, unless it is given them directly."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)


def compiled(function, **keywords):
    return torch.compile(function, backend="poptorch_like", **keywords)


def twins(model, **keywords):
    """The model compiled in place, and an eager copy."""
    eager = copy.deepcopy(model)
    model.compile(backend="poptorch_like", **keywords)
    return model, eager


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_gradients(model, eager, **tolerances):
    """A gradient that is None must be None in both."""
    assert_close(gradients(model), gradients(eager), **tolerances)


@contextlib.contextmanager
def torch_operators():
    """Yields a list that afterwards has the name of each operator that torch has run inside."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names += [x.name.removeprefix("aten::") for x in profile.events() if "aten::" in x.name]


def products(operators):
    pattern = r"(add|b|badd|_foreach_)?b?mm|matmul|linear|.*conv(olution|\dd).*|.*attention.*"
    return {name for name in operators if re.fullmatch(pattern, name)}
